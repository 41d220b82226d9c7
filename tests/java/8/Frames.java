import java.io.FileOutputStream;
import java.util.zip.Deflater;

/** Spends its time under each kind of frame in turn. */
public class Frames {
    static volatile long sink = 1;
    static final long SPELL = 400_000_000L;

    static void spin(long nanoseconds) {
        for (long end = Stage.cpu() + nanoseconds; Stage.cpu() < end; ) {
            for (int i = 0; i < 1_000_000; i++) sink = sink * 31 + i;
        }
    }

    static void whole(int depth) { if (depth == 0) spin(SPELL); else whole(depth - 1); }
    static void cut(int depth) { if (depth == 0) spin(SPELL); else cut(depth - 1); }

    /** The JVM's own code calls a class's initializer. */
    static class Initialized { static { spin(SPELL); } static void touch() { } }
    static void initialize() { Initialized.touch(); }

    static void compress() {
        byte[] input = new byte[1 << 20], output = new byte[1 << 21];
        new java.util.Random(1).nextBytes(input);
        for (long end = Stage.cpu() + SPELL; Stage.cpu() < end; ) {
            Deflater deflater = new Deflater();
            deflater.setInput(input);
            deflater.finish();
            deflater.deflate(output);
            deflater.end();
        }
    }

    static void write() throws Exception {
        try (FileOutputStream out = new FileOutputStream("/dev/null")) {
            for (long end = Stage.cpu() + SPELL; Stage.cpu() < end; ) for (int i = 0; i < 1000; i++) out.write(1);
        }
    }

    static void collect() {
        Object[] kept = new Object[1 << 20];
        for (int i = 0; i < kept.length; i++) kept[i] = new int[4];
        for (int i = 0; i < 3; i++) System.gc();
        sink += kept.length;
    }

    /** Loading a second subclass deoptimizes this frame while it waits for its callee. */
    static class Shape { int sides() { return 3; } }
    static class Square extends Shape { @Override int sides() { return 4; } }
    static Shape shape = new Shape();

    static int deoptimized(boolean isLast) throws Exception { return shape.sides() + below(isLast) + shape.sides(); }

    static int below(boolean isLast) throws Exception {
        if (isLast) {
            Class.forName("Frames$Square");
            spin(SPELL);
        }
        return 1;
    }

    static void all() throws Exception {
        whole(1000);
        cut(3000);
        initialize();
        compress();
        write();
        collect();
        for (int i = 100_000; i >= 0; i--) sink += deoptimized(i == 0);
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            Thread thread = new Thread(new ThreadGroup("frames"), null, "a thread with a long name, in Ελληνικά", 16 << 20) {
                @Override public void run() {
                    try { all(); } catch (Exception e) { throw new AssertionError(e); }
                }
            };
            thread.setDaemon(true);
            thread.start();
            thread.join();
            // A joined thread has yet to leave the kernel.
            Thread.sleep(100);
        });
    }
}
