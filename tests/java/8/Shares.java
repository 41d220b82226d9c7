/** Known shares of CPU time, for a sampler to find. */
public class Shares {
    static long sink = 3;

    // Small enough to be inlined. Loops on a long keep their safepoints under every collector.
    static long sixty(long x, long rounds) { for (long i = 6 * rounds; i != 0; i--) x = x * x + i; return x; }
    static long thirty(long x, long rounds) { for (long i = 3 * rounds; i != 0; i--) x = x * x + i; return x; }
    static long ten(long x, long rounds) { for (long i = rounds; i != 0; i--) x = x * x + i; return x; }
    static void batch(long rounds) { sink = ten(thirty(sixty(sink, rounds), rounds), rounds); }

    static void until(long time) { while (System.nanoTime() < time) sink++; }
    static void early(long time) { until(time); }
    static void late(long time) { until(time); }

    public static void main(String[] args) throws Exception {
        boolean isPeriodic = args.length > 0;
        Stage.play(() -> {
            for (long end = Stage.cpu() + 3_000_000_000L; Stage.cpu() < end; ) {
                if (isPeriodic) {
                    // In step with the clock, at the mean period of the test's sampler.
                    long start = System.nanoTime() / 1_000_000 * 1_000_000;
                    early(start + 500_000);
                    late(start + 1_000_000);
                } else {
                    for (int i = 0; i < 100; i++) batch(500);
                }
            }
        });
    }
}
