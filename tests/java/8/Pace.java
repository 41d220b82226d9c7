import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;

/**
 * Repeats some work, and prints the nanoseconds of CPU time for each unit of it once a second. Unlike wall time,
 * that does not depend on what else the machine does. -Dsize and -Dthreads scale the work.
 */
public final class Pace {
    public interface Step { void run() throws Exception; }

    public static final int SIZE = Integer.getInteger("size", 1);
    private static final int THREADS = Integer.getInteger("threads", 1);
    private static final ThreadMXBean CLOCK = ManagementFactory.getThreadMXBean();
    private static long spent, steps;

    private static void second(Step step) throws Exception {
        long start = System.nanoTime(), used = CLOCK.getCurrentThreadCpuTime(), count = 0;
        do {
            step.run();
            count++;
        } while (System.nanoTime() - start < 1_000_000_000L);
        synchronized (Pace.class) {
            spent += CLOCK.getCurrentThreadCpuTime() - used;
            steps += count;
        }
    }

    public static void keep(String seconds, int unitsPerStep, Step step) throws Exception {
        for (int i = 1; i < THREADS; i++) {
            Thread other = new Thread(() -> {
                try { while (true) second(step); } catch (Exception e) { throw new AssertionError(e); }
            });
            other.setDaemon(true);
            other.start();
        }
        for (int left = Integer.parseInt(seconds); left > 0; left--) {
            second(step);
            synchronized (Pace.class) {
                System.out.println((double) spent / steps / unitsPerStep);
                spent = steps = 0;
            }
        }
    }
}
