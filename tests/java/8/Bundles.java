import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Set;
import java.util.TreeSet;
import java.util.function.Predicate;

/** Loaders as in OSGi: each owns one class, imports from a sibling, and asks the JDK only for what it allows. */
public class Bundles {
    public static class Absent extends Service {}

    public static class Service {
        public static int serve(int x) { return x + 1; }
    }

    public static class Client implements Runnable {
        static Object optional(boolean wanted) { return wanted ? new Absent() : new Service(); }
        @Override public void run() { for (int i = 0; i < 100; i++) Service.serve(optional(false).hashCode()); }
    }

    public static class Sandboxed implements Runnable {
        static int steps;
        @Override public void run() { steps++; }
    }

    static final Set<String> asked = new TreeSet<>();

    static class Bundle extends ClassLoader {
        final String own;
        final Bundle sibling;
        final Predicate<String> allowed;

        Bundle(String own, Bundle sibling, Predicate<String> allowed) {
            super(null);
            this.own = own;
            this.sibling = sibling;
            this.allowed = allowed;
        }

        @Override protected synchronized Class<?> loadClass(String name, boolean resolve) throws ClassNotFoundException {
            if (allowed.test(name)) return super.loadClass(name, resolve);
            if (name.startsWith("Bundles")) asked.add(name);
            if (sibling != null && name.equals(sibling.own)) return sibling.loadClass(name);
            if (!name.equals(own)) throw new ClassNotFoundException(name);
            Class<?> loaded = findLoadedClass(name);
            return loaded != null ? loaded : define();
        }

        Class<?> define() throws ClassNotFoundException {
            try {
                String folder = Bundles.class.getProtectionDomain().getCodeSource().getLocation().getPath();
                byte[] bytes = Files.readAllBytes(Paths.get(folder, own.concat(".class")));
                return defineClass(own, bytes, 0, bytes.length);
            } catch (IOException e) {
                throw new ClassNotFoundException(own, e);
            }
        }

        Runnable instance() throws Exception { return (Runnable) loadClass(own).getConstructor().newInstance(); }
    }

    static Runnable[] install() throws Exception {
        Predicate<String> java = name -> name.startsWith("java.");
        Predicate<String> few = name -> name.equals("java.lang.Object") || name.equals("java.lang.Runnable");
        return new Runnable[] {
            new Bundle("Bundles$Client", new Bundle("Bundles$Service", null, java), java).instance(),
            new Bundle("Bundles$Sandboxed", null, few).instance(),
        };
    }

    public static void main(String[] args) throws Exception {
        Runnable[] early = install();
        for (Runnable bundle : early) bundle.run();
        Stage.play(() -> {
            for (Runnable bundle : early) bundle.run();
            for (Runnable bundle : install()) bundle.run();
            Stage.fact("asked", String.join(",", asked));
        });
    }
}
