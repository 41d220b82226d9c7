/** Tiny methods in a tight loop. Prints the nanoseconds per call once a second, for the given number of seconds. */
public class Calls {
    static final int BATCH = 2000;
    static final int CALLS_PER_TOP = 4;
    static long sink;

    static long leaf(long x) { return x * 6364136223846793005L + 1442695040888963407L; }
    static long mid(long x) { return leaf(x) ^ (leaf(x + 1) >>> 7); }
    static long top(long x) { return mid(x) + 1; }

    static long batch(long x, int count) {
        for (int i = 0; i < count; i++) x = top(x);
        return x;
    }

    public static void main(String[] args) {
        for (int second = Integer.parseInt(args[0]); second > 0; second--) {
            long start = System.nanoTime(), elapsed, calls = 0;
            do {
                sink = batch(sink, BATCH);
                calls += BATCH * CALLS_PER_TOP;
                elapsed = System.nanoTime() - start;
            } while (elapsed < 1_000_000_000L);
            System.out.println((double) elapsed / calls);
        }
    }
}
