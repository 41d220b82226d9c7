import java.io.*;
import java.util.*;
import javax.tools.*;

/** Has javac compile the sources in a folder, over and over. Prints the nanoseconds per compilation once a second. */
public class Compile {
    public static void main(String[] args) throws IOException {
        JavaCompiler javac = ToolProvider.getSystemJavaCompiler();
        StandardJavaFileManager files = javac.getStandardFileManager(null, null, java.nio.charset.StandardCharsets.UTF_8);
        Iterable<? extends JavaFileObject> sources = files.getJavaFileObjects(new File(args[0]).listFiles());
        JavaFileManager discarding = new ForwardingJavaFileManager<JavaFileManager>(files) {
            @Override public JavaFileObject getJavaFileForOutput(Location location, String name, JavaFileObject.Kind kind, FileObject sibling) {
                return new SimpleJavaFileObject(new File("class").toURI(), kind) {
                    @Override public OutputStream openOutputStream() { return new ByteArrayOutputStream(); }
                };
            }
        };
        for (int second = Integer.parseInt(args[1]); second > 0; second--) {
            long start = System.nanoTime(), elapsed, compilations = 0;
            do {
                if (!javac.getTask(new StringWriter(), discarding, null, Arrays.asList("-proc:none"), null, sources).call()) {
                    throw new AssertionError("the sources do not compile");
                }
                compilations++;
                elapsed = System.nanoTime() - start;
            } while (elapsed < 1_000_000_000L);
            System.out.println((double) elapsed / compilations);
        }
    }
}
