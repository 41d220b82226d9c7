import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.concurrent.CountDownLatch;
import java.util.stream.IntStream;

/** Calls that are slow for five causes. Each prints its wall time, and its CPU and run-queue time by the kernel's count. */
public class Moods {
    static final String[] CAUSES = { "compute", "sleep", "lock", "collect", "compete" };
    static final long SPELL = 150_000_000L;
    static final class Vault { }
    static final Vault vault = new Vault();
    static final Object[] kept = new Object[3 << 20];
    static volatile long sink, preparing;
    static volatile boolean isCompeting;
    static volatile long wall, cpu, queued;

    static {
        for (int i = 0; i < kept.length; i++) kept[i] = new int[2];
        queued();
    }

    static long queued() {
        try {
            return Long.parseLong(new String(Files.readAllBytes(Paths.get("/proc/thread-self/schedstat"))).split(" ")[1]);
        } catch (IOException e) { throw new UncheckedIOException(e); }
    }

    static void spin(long nanoseconds) {
        for (long end = Stage.cpu() + nanoseconds; Stage.cpu() < end; ) for (int i = 0; i < 100_000; i++) sink++;
    }

    /** The time asleep so far, plus a constant. */
    static long asleep() {
        while (true) {
            long queued = queued(), away = System.nanoTime() - Stage.cpu();
            if (queued() == queued) return away - queued;
        }
    }

    /** Adds up the time asleep while other threads get ready. */
    static void prepare(Runnable work) {
        long before = asleep();
        work.run();
        preparing = asleep() - before;
    }

    static void compute() { IntStream.range(0, 1).forEach(step -> spin(SPELL)); }
    static void hoard(CountDownLatch held) { synchronized (vault) { held.countDown(); Waits.sleep(SPELL / 1_000_000); } }

    static void lock() {
        CountDownLatch held = new CountDownLatch(1);
        prepare(() -> {
            Waits.start("hoarder", () -> hoard(held));
            try { held.await(); } catch (InterruptedException e) { throw new AssertionError(e); }
        });
        synchronized (vault) { sink++; }
    }

    static void compete() {
        isCompeting = true;
        prepare(() -> {
            for (int i = 0; i < 6 * Runtime.getRuntime().availableProcessors(); i++) Waits.start("rival", () -> { while (isCompeting) { } });
        });
        spin(SPELL / 4);
        isCompeting = false;
    }

    static void suffer(int turn) {
        long queuedBefore = queued(), cpuBefore = Stage.cpu(), start = System.nanoTime();
        preparing = 0;
        switch (CAUSES[turn % CAUSES.length]) {
            case "compute": compute(); break;
            case "sleep": Waits.sleep(SPELL / 1_000_000); break;
            case "lock": lock(); break;
            case "collect": System.gc(); break;
            default: compete();
        }
        wall = System.nanoTime() - start;
        cpu = Stage.cpu() - cpuBefore;
        queued = queued() - queuedBefore;
    }

    /** For the caller of the traced call. The last figure is the time at the call's edges, which it cannot measure itself. */
    static void tell(int turn, long start) {
        long edges = System.nanoTime() - start - wall;
        Stage.fact("slow" + (1000 + turn), CAUSES[turn % CAUSES.length] + " " + wall + " " + cpu + " " + queued + " " + preparing + " " + edges);
    }

    static void handle(int number) { if (number % 1000 == 0) suffer(number / 1000); else sink++; }
    static void fail() { Waits.sleep(100); throw new IllegalStateException(); }
    static void hang() { Waits.sleep(1_000_000); }

    public static void main(String[] args) throws Exception {
        for (int i = 0; i < CAUSES.length; i++) suffer(i);
        Stage.play(() -> {
            Waits.start("hanging", Moods::hang);
            for (int i = 0; i < 5000; i++) {
                long start = System.nanoTime();
                handle(i);
                if (i % 1000 == 0) tell(i / 1000, start);
            }
            try { fail(); } catch (IllegalStateException e) { sink++; }
            Waits.sleep(20);
        });
    }
}
