import java.io.*;
import java.net.URI;
import java.nio.file.Files;
import java.util.*;
import javax.tools.*;

/** Has javac compile some of the sources in a folder, over and over. Prints the nanoseconds per compilation once a second. */
public class Compile {
    static final String[] SOURCES = { "Calls", "Compile", "Counts", "Frames", "Loaders", "Pace", "Shares", "Split", "Sql", "Stage", "Throws", "Times" };

    static JavaFileManager discarding(JavaCompiler javac) {
        return new ForwardingJavaFileManager<JavaFileManager>(javac.getStandardFileManager(null, null, null)) {
            @Override public JavaFileObject getJavaFileForOutput(Location location, String name, JavaFileObject.Kind kind, FileObject sibling) {
                return new SimpleJavaFileObject(new File("class").toURI(), kind) {
                    @Override public OutputStream openOutputStream() { return new ByteArrayOutputStream(); }
                };
            }
        };
    }

    public static void main(String[] args) throws Exception {
        JavaCompiler javac = ToolProvider.getSystemJavaCompiler();
        List<JavaFileObject> sources = new ArrayList<>();
        for (int copy = 0; copy < Pace.SIZE; copy++) {
            for (String name : SOURCES) {
                String text = "package copy" + copy + ";" + new String(Files.readAllBytes(new File(args[0], name + ".java").toPath()), "UTF-8");
                sources.add(new SimpleJavaFileObject(URI.create("string:///copy" + copy + "/" + name + ".java"), JavaFileObject.Kind.SOURCE) {
                    @Override public CharSequence getCharContent(boolean ignoresErrors) { return text; }
                });
            }
        }
        // A file manager is not safe for several threads.
        ThreadLocal<JavaFileManager> managers = ThreadLocal.withInitial(() -> discarding(javac));
        Pace.keep(args[1], 1, () -> {
            if (!javac.getTask(new StringWriter(), managers.get(), null, Arrays.asList("-proc:none"), null, sources).call()) {
                throw new AssertionError("the sources do not compile");
            }
        });
    }
}
