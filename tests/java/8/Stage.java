import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;

/** Runs a program's work once for each line of input, so that a test decides what is traced. */
public final class Stage {
    public interface Work { void run() throws Exception; }

    private static final ThreadMXBean THREADS = ManagementFactory.getThreadMXBean();

    public static long cpu() { return THREADS.getCurrentThreadCpuTime(); }

    public static void fact(String name, Object value) { System.out.println(name.concat("=").concat(String.valueOf(value))); }

    public static void play(Work work) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        System.out.println("ready");
        while (input.readLine() != null) {
            work.run();
            System.out.println("done");
        }
    }
}
