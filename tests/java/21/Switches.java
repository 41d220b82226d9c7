/** Prints, once a second, the CPU nanoseconds that a virtual thread takes to leave its carrier and come back. */
public class Switches {
    public static void main(String[] args) throws Exception {
        Thread.startVirtualThread(() -> {
            var system = (com.sun.management.OperatingSystemMXBean) java.lang.management.ManagementFactory.getOperatingSystemMXBean();
            while (true) {
                long start = System.nanoTime(), cpu = system.getProcessCpuTime(), switches = 0;
                for (; System.nanoTime() - start < 1_000_000_000L; switches += 100) {
                    for (int i = 0; i < 100; i++) Thread.yield();
                }
                System.out.println((double) (system.getProcessCpuTime() - cpu) / switches);
            }
        }).join();
    }
}
