import java.io.DataInputStream;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;

/** Works without end in a thread and a class whose names hold markup, escapes and line breaks. */
public class Awkward extends ClassLoader {
    static final String THREAD = "</script><img src=x onerror=alert(1)>&amp;\"\\;\u001b[2J\n# 7";
    static final String CLASS = "<b>\"&\u001bc\n{}=";
    static volatile long sink;
    static volatile byte[] garbage;

    public static void step() { for (int i = 0; i < 200_000; i++) sink += i; }

    /** A copy of `Placeholder`, whose name is as long as the new one. */
    Runnable renamed() throws Exception {
        try (InputStream input = Awkward.class.getResourceAsStream("Placeholder.class")) {
            byte[] bytes = new byte[input.available()];
            new DataInputStream(input).readFully(bytes);
            bytes = new String(bytes, StandardCharsets.ISO_8859_1).replace("Placeholder", CLASS).getBytes(StandardCharsets.ISO_8859_1);
            java.lang.reflect.Constructor<?> constructor = defineClass(CLASS, bytes, 0, bytes.length).getDeclaredConstructor();
            constructor.setAccessible(true);
            return (Runnable) constructor.newInstance();
        }
    }

    public static void main(String[] args) throws Exception {
        Runnable work = new Awkward().renamed();
        Thread thread = new Thread(() -> {
            while (true) {
                work.run();
                java.util.concurrent.locks.LockSupport.parkNanos(5_000_000);
            }
        }, THREAD);
        thread.setDaemon(true);
        thread.start();
        Stage.play(() -> {
            Thread holder = new Thread(Awkward::hold, "holder");
            holder.start();
            hold();
            holder.join();
            for (int i = 0; i < 200; i++) garbage = new byte[100_000];
            System.gc();
        });
    }

    static synchronized void hold() {
        try {
            Thread.sleep(200);
        } catch (InterruptedException e) {
            throw new AssertionError(e);
        }
    }
}

class Placeholder implements Runnable {
    @Override public void run() { Awkward.step(); }
}
