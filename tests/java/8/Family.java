import java.util.concurrent.CountDownLatch;

/** Starts threads: the arguments say how many are leaked, and how many end at once. */
public class Family {
    static final CountDownLatch never = new CountDownLatch(1);
    static volatile long sink;

    static void leak(int number) {
        Thread thread = new Thread(null, () -> { try { never.await(); } catch (InterruptedException e) { } }, "leaked thread number " + number, 1 << 17);
        thread.setDaemon(true);
        thread.start();
    }

    static void errand(ThreadGroup group, int number) throws InterruptedException {
        Thread thread = new Thread(group, () -> sink++, "a short errand, number " + number);
        thread.start();
        thread.join();
    }

    static void foreman(int leaks) {
        long start = System.nanoTime();
        for (int i = 0; i < leaks; i++) leak(i);
        for (long end = Stage.cpu() + 1_000_000_000L; Stage.cpu() < end; ) for (int i = 0; i < 100_000; i++) sink++;
        long asleep = System.nanoTime();
        Waits.sleep(300);
        Stage.fact("slept", System.nanoTime() - asleep);
        Stage.fact("lived", System.nanoTime() - start);
        Stage.fact("cpu", Stage.cpu());
    }

    public static void main(String[] args) throws Exception {
        ThreadGroup errands = new ThreadGroup("errands");
        Stage.fact("loaded", Waits.ROUNDS + Waits.round);
        Stage.play(() -> {
            Thread foreman = new Thread(() -> foreman(Integer.parseInt(args[0])), "foreman");
            foreman.start();
            foreman.join();
            for (int i = 0; i < Integer.parseInt(args[1]); i++) errand(errands, i);
            Waits.sleep(100);
        });
    }
}
