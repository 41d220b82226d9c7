import java.lang.ref.WeakReference;
import java.net.URL;
import java.net.URLClassLoader;

/** Runs one class in loaders that see nothing but the JDK, and has them unloaded. */
public class Loaders {
    public static class Plugin implements Runnable {
        static int steps;
        static void step() { steps++; }
        @Override public void run() { step(); }
    }

    static WeakReference<ClassLoader> run(int times) throws Exception {
        URL[] path = { Loaders.class.getProtectionDomain().getCodeSource().getLocation() };
        try (URLClassLoader loader = new URLClassLoader(path, null)) {
            Runnable plugin = (Runnable) loader.loadClass("Loaders$Plugin").getConstructor().newInstance();
            for (int i = 0; i < times; i++) plugin.run();
            return new WeakReference<>(loader);
        }
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            for (int times = 10; times <= 30; times += 10) {
                WeakReference<ClassLoader> loader = run(times);
                for (int tries = 0; tries < 100 && loader.get() != null; tries++) System.gc();
                Stage.fact("collected".concat(Integer.toString(times)), loader.get() == null);
            }
        });
    }
}
