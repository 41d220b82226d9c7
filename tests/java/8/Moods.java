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

    /** Adds up the time asleep while other threads get ready. */
    static void prepare(Runnable work) {
        long before = System.nanoTime() - Stage.cpu() - queued();
        work.run();
        preparing = System.nanoTime() - Stage.cpu() - queued() - before;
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
        long start = System.nanoTime(), cpu = Stage.cpu(), queued = queued();
        String cause = CAUSES[turn % CAUSES.length];
        preparing = 0;
        switch (cause) {
            case "compute": compute(); break;
            case "sleep": Waits.sleep(SPELL / 1_000_000); break;
            case "lock": lock(); break;
            case "collect": System.gc(); break;
            default: compete();
        }
        queued = queued() - queued;
        cpu = Stage.cpu() - cpu;
        Stage.fact("slow" + (1000 + turn), cause + " " + (System.nanoTime() - start) + " " + cpu + " " + queued + " " + preparing);
    }

    static void handle(int number) { if (number % 1000 == 0) suffer(number / 1000); else sink++; }
    static void fail() { Waits.sleep(100); throw new IllegalStateException(); }
    static void hang() { Waits.sleep(1_000_000); }

    public static void main(String[] args) throws Exception {
        for (int i = 0; i < CAUSES.length; i++) suffer(i);
        Stage.play(() -> {
            Waits.start("hanging", Moods::hang);
            for (int i = 0; i < 5000; i++) handle(i);
            try { fail(); } catch (IllegalStateException e) { sink++; }
            Waits.sleep(20);
        });
    }
}
