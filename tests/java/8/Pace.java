import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.util.concurrent.atomic.LongAdder;

/**
 * Repeats some work, and prints the CPU nanoseconds of all Java threads for each unit of it once a second. Unlike wall
 * time, that does not depend on what else the machine does. -Dsize scales the work, and each line of input the threads.
 */
public final class Pace {
    public interface Step { void run() throws Exception; }

    public static final int SIZE = Integer.getInteger("size", 1);
    private static final int[] THREADS = { 1, 2, 200 };
    private static final ThreadMXBean CLOCK = ManagementFactory.getThreadMXBean();
    private static final LongAdder steps = new LongAdder();

    private static void second(Step step) throws Exception {
        long start = System.nanoTime();
        do {
            step.run();
            steps.increment();
        } while (System.nanoTime() - start < 1_000_000_000L);
    }

    private static long cpu() {
        long sum = 0;
        for (long thread : CLOCK.getAllThreadIds()) sum += Math.max(0, CLOCK.getThreadCpuTime(thread));
        return sum;
    }

    private static void addThread(Step step) {
        Thread other = new Thread(() -> {
            try { while (true) second(step); } catch (Exception e) { e.printStackTrace(); System.exit(1); }
        });
        other.setDaemon(true);
        other.start();
    }

    public static void keep(String seconds, int unitsPerStep, Step step) throws Exception {
        long spent = cpu(), done = 0;
        for (int left = Integer.parseInt(seconds), stage = 0; left > 0; left--) {
            second(step);
            long spentNow = cpu(), doneNow = steps.sum();
            System.out.println((double) (spentNow - spent) / (doneNow - done) / unitsPerStep);
            spent = spentNow;
            done = doneNow;
            while (System.in.available() > 0) {
                if (System.in.read() != '\n' || stage + 1 == THREADS.length) continue;
                for (int i = THREADS[stage++]; i < THREADS[stage]; i++) addThread(step);
                System.out.println("threads=" + THREADS[stage]);
            }
        }
    }
}
