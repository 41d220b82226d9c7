import java.util.Arrays;

/** Calls whose times are spread out, measured from inside. */
public class Spread {
    static final int CALLS = 200;
    static final long[] wall = new long[CALLS], cpu = new long[CALLS];
    static volatile long sink;

    static void step(int number) {
        long start = System.nanoTime(), used = Stage.cpu();
        while (Stage.cpu() - used < 1_000_000 + 20_000 * number) for (int i = 0; i < 2000; i++) sink++;
        if (number % 5 == 0) Waits.sleep(20 + number / 10);
        cpu[number] = Stage.cpu() - used;
        wall[number] = System.nanoTime() - start;
        if (number % 2 == 0) throw PROBLEM;
    }

    static final RuntimeException PROBLEM = new RuntimeException();
    static int tiny(int x) { return x + 1; }

    public static void main(String[] args) throws Exception {
        Waits.sleep(Stage.cpu() > 0 ? 1 : 0);
        Stage.play(() -> {
            for (int i = 0; i < CALLS; i++) try { step(i); } catch (RuntimeException e) { sink++; }
            for (int i = 0; i < 10_000; i++) sink += tiny(i);
            Arrays.sort(wall);
            Arrays.sort(cpu);
            for (int percent : new int[] { 50, 90, 99, 100 }) {
                Stage.fact("wall" + percent, wall[CALLS * percent / 100 - 1]);
                Stage.fact("cpu" + percent, cpu[CALLS * percent / 100 - 1]);
            }
        });
    }
}
