import java.net.URI;
import java.nio.file.*;
import java.util.*;
import java.util.stream.Stream;

/** Links, and so verifies, every class of java.base and of the given jar. Then it runs some SQL.
 * Debian compiles H2 for JDK 11, so JDK 8 does only the first part. */
public class Everything {
    static List<String> classes(Path root) throws Exception {
        List<String> names = new ArrayList<>();
        try (Stream<Path> files = Files.walk(root)) {
            files.map(file -> root.relativize(file).toString())
                .filter(name -> name.endsWith(".class") && !name.contains("-"))
                .forEach(name -> names.add(name.substring(0, name.length() - 6).replace('/', '.')));
        }
        return names;
    }

    static Path jar(Path file) throws Exception {
        return FileSystems.newFileSystem(file, (ClassLoader) null).getPath("/");
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            Path runtime = Paths.get(System.getProperty("java.home"), "lib", "rt.jar");
            List<String> names = classes(Files.exists(runtime) ? jar(runtime) : FileSystems.getFileSystem(URI.create("jrt:/")).getPath("/modules/java.base"));
            // JDK 8 has no modules; these packages are its nearest equivalent.
            if (Files.exists(runtime)) names.removeIf(name -> !name.matches("(java\\.(io|lang|math|net|nio|security|text|time|util)|sun\\.(nio|security|util))\\..*"));
            boolean hasH2 = !Files.exists(runtime);
            if (hasH2) names.addAll(classes(jar(Paths.get(args[0]))));
            int linked = 0;
            Set<String> rejected = new TreeSet<>();
            for (String name : names) {
                try {
                    Class.forName(name, false, Everything.class.getClassLoader()).getDeclaredMethods();
                    linked++;
                } catch (VerifyError | ClassFormatError e) {
                    rejected.add(name + " " + e.toString().replace('\n', ' '));
                } catch (NoClassDefFoundError optionalDependency) {
                    continue;
                }
            }
            Stage.fact("linked", linked);
            Stage.fact("rejected", rejected);
            if (!hasH2) return;
            Sql database = new Sql();
            long sum = 0;
            for (int i = 0; i < 200; i++) sum += database.transaction();
            Stage.fact("sum", sum);
        });
    }
}
