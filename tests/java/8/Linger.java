import java.util.concurrent.Semaphore;

/** Calls that begin in one round and end in the next, by return and by exception, and a loop that never ends. */
public class Linger {
    static final Semaphore arrived = new Semaphore(0), released = new Semaphore(0);
    static volatile boolean spinning;
    static volatile long spins;

    static void step() {}
    static void after() { step(); }

    static void hold(boolean fails) {
        arrived.release();
        released.acquireUninterruptibly();
        for (int i = 0; i < 1000; i++) step();
        if (fails) throw new IllegalStateException();
    }

    static void visit(boolean fails) {
        try { hold(fails); } catch (IllegalStateException expected) {}
    }

    static void forever() {
        while (true) {
            if (spinning) spins++;
            else java.util.concurrent.locks.LockSupport.parkNanos(1_000_000);
        }
    }

    static Thread start(Runnable work) {
        Thread thread = new Thread(work);
        thread.setDaemon(true);
        thread.start();
        return thread;
    }

    public static void main(String[] args) throws Exception {
        Thread looping = start(Linger::forever);
        Thread[] held = new Thread[2];
        Stage.play(() -> {
            if (held[0] == null) {
                held[0] = start(() -> { visit(false); after(); });
                held[1] = start(() -> { visit(true); after(); });
                arrived.acquire(2);
                return;
            }
            released.release(2);
            for (Thread thread : held) thread.join();
            spinning = true;
            while (java.lang.management.ManagementFactory.getThreadMXBean().getThreadCpuTime(looping.getId()) < 400_000_000) Thread.sleep(10);
            spinning = false;
        });
    }
}
