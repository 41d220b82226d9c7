import java.util.concurrent.*;
import java.util.concurrent.locks.*;

/** Each kind of wait, timed by the program's own clock. The argument names the scene. */
public class Waits {
    static final int ROUNDS = 20;
    static final class Vault { }
    static final class Left { }
    static final class Right { }
    static final Vault vault = new Vault();
    static final ReentrantLock lock = new ReentrantLock();
    static volatile int round, finished;
    static long waited, longest, shared;

    static void sleep(long milliseconds) {
        try { Thread.sleep(milliseconds); } catch (InterruptedException e) { throw new AssertionError(e); }
    }

    static Thread start(String name, Runnable work) {
        Thread thread = new Thread(work, name);
        thread.setDaemon(true);
        thread.start();
        return thread;
    }

    static void hog(boolean isReal) { if (isReal) { round++; sleep(40); } }
    static void holdMonitor(boolean isReal) { synchronized (vault) { hog(isReal); } }
    static void wantMonitor() { synchronized (vault) { shared++; } }
    static void holdLock(boolean isReal) { lock.lock(); try { hog(isReal); } finally { lock.unlock(); } }
    static void wantLock() { lock.lock(); try { shared++; } finally { lock.unlock(); } }

    static void contend(boolean isMonitor, boolean isReal) { if (isMonitor) holdMonitor(isReal); else holdLock(isReal); }
    static void want(boolean isMonitor) { if (isMonitor) wantMonitor(); else wantLock(); }

    static void slowHolder(boolean isMonitor) throws Exception {
        round = finished = 0;
        waited = longest = 0;
        Thread waiter = start("waiter", () -> {
            for (int i = 1; i <= ROUNDS; i++) {
                while (round < i) sleep(1);
                long start = System.nanoTime();
                want(isMonitor);
                long time = System.nanoTime() - start;
                waited += time;
                longest = Math.max(longest, time);
                finished = i;
            }
        });
        for (int i = 1; i <= ROUNDS; i++) {
            contend(isMonitor, true);
            while (finished < i) sleep(1);
        }
        waiter.join();
        // The collector must be able to walk all threads with the probes in place.
        System.gc();
        Stage.fact("waited", waited);
        Stage.fact("longest", longest);
    }

    static void idle() throws Exception {
        ExecutorService pool = Executors.newFixedThreadPool(2);
        CountDownLatch latch = new CountDownLatch(1);
        Thread latched = start("latched", () -> { try { latch.await(); } catch (InterruptedException e) { } });
        // Seldom enough that every wait is kept, and none is an estimate.
        for (int i = 0; i < 4; i++) {
            pool.submit(() -> sleep(60)).get();
            synchronized (vault) { vault.wait(60); }
        }
        latch.countDown();
        latched.join();
        pool.shutdown();
    }

    static void cross(Object first, Object second) { synchronized (first) { sleep(200); synchronized (second) { shared++; } } }
    static void lockThenEnter(Object monitor) { lock.lock(); sleep(200); synchronized (monitor) { shared++; } }
    static void enterThenLock(Object monitor) { synchronized (monitor) { sleep(200); lock.lock(); } }

    static void deadlock() {
        Object left = new Left(), right = new Right();
        start("left first", () -> cross(left, right));
        start("right first", () -> cross(right, left));
        start("lock first", () -> lockThenEnter(vault));
        start("vault first", () -> enterThenLock(vault));
        start("bystander", () -> { sleep(100); wantLock(); });
        sleep(600);
    }

    /** Four threads on a critical section of about 100 ns. Prints the nanoseconds per pass once a second. */
    static void crowd(boolean isMonitor, int seconds) {
        for (int i = 0; i < 4; i++) start("crowd " + i, () -> {
            while (true) {
                if (isMonitor) synchronized (vault) { section(); }
                else { lock.lock(); try { section(); } finally { lock.unlock(); } }
            }
        });
        for (; seconds > 0; seconds--) {
            long start = System.nanoTime(), before = passes;
            sleep(1000);
            System.out.println((double) (System.nanoTime() - start) / (passes - before));
        }
    }

    static volatile long passes;
    static void section() { long x = shared; for (int i = 0; i < 60; i++) x = x * x + i; shared = x; passes++; }

    /** Thousands of waits a second, each long enough to sleep for. */
    static void busy() throws Exception {
        ReentrantLock fair = new ReentrantLock(true);
        long[] times = new long[4];
        Thread[] threads = new Thread[times.length];
        for (int i = 0; i < times.length; i++) {
            int own = i;
            threads[i] = start("busy " + i, () -> {
                for (int pass = 0; pass < 2500; pass++) {
                    long start = System.nanoTime();
                    fair.lock();
                    times[own] += System.nanoTime() - start;
                    LockSupport.parkNanos(100_000);
                    fair.unlock();
                }
            });
        }
        for (Thread thread : threads) thread.join();
        Stage.fact("waited", times[0] + times[1] + times[2] + times[3]);
    }

    public static void main(String[] args) throws Exception {
        boolean isMonitor = args[0].endsWith("monitor");
        if (args[0].startsWith("crowd")) { crowd(isMonitor, Integer.parseInt(args[1])); return; }
        if (args[0].startsWith("hot")) for (int i = 0; i < 200_000; i++) { contend(isMonitor, i == 1000 || i == 50_000); want(isMonitor); }
        Stage.play(() -> {
            switch (args[0]) {
                case "idle": idle(); break;
                case "deadlock": deadlock(); break;
                case "busy": busy(); break;
                default: slowHolder(isMonitor);
            }
        });
    }
}
