import java.lang.instrument.ClassFileTransformer;
import java.lang.instrument.Instrumentation;
import java.nio.charset.StandardCharsets;
import java.security.ProtectionDomain;

/** Another agent. It changes a constant of one class, and retransforms that class in each round. */
public class Rival implements ClassFileTransformer {
    static class Subject {
        static String mark() { return "plain"; }
    }

    static Instrumentation instrumentation;

    public static void premain(String options, Instrumentation given) {
        instrumentation = given;
        given.addTransformer(new Rival(), true);
    }

    @Override public byte[] transform(ClassLoader loader, String name, Class<?> old, ProtectionDomain domain, byte[] bytes) {
        if (!"Rival$Subject".equals(name)) return null;
        return new String(bytes, StandardCharsets.ISO_8859_1).replace("plain", "rival").getBytes(StandardCharsets.ISO_8859_1);
    }

    public static void main(String[] args) throws Exception {
        Subject.mark();
        Stage.play(() -> {
            String before = Subject.mark();
            instrumentation.retransformClasses(Subject.class);
            Stage.fact("marks", before.concat(Subject.mark()));
        });
    }
}
