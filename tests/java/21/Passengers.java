/** Many virtual threads, of which one in a hundred is slow, half asleep and half at work. One never returns. */
public class Passengers {
    static final long[][] times = new long[5][];

    static void handle(int number) {
        if (number < 0) Waits.sleep(1_000_000);
        if (number % 100 != 0) return;
        long start = System.nanoTime();
        Waits.sleep(100);
        long woken = System.nanoTime(), now;
        do now = System.nanoTime(); while (now - woken < 100_000_000);
        times[number / 100] = new long[] { now - start, now - woken };
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            Thread.ofVirtual().start(() -> handle(-1));
            for (int i = 100; i < 500; i++) {
                int number = i;
                Thread.ofVirtual().start(() -> handle(number)).join();
            }
            for (int i = 1; i < times.length; i++) Stage.fact("call" + i, times[i][0] + " " + times[i][1]);
        });
    }
}
