/** Methods that compute and sleep, timed by the JVM's own clocks. */
public class Times {
    static long sink = 1;

    static void heavy() { long x = sink; for (int i = 0; i < 300_000_000; i++) x = x * x + i; sink = x; }
    static void light() { long x = sink; for (int i = 0; i < 100_000_000; i++) x = x * x + i; sink = x; }
    static void nap() throws InterruptedException { Thread.sleep(400); }
    static void tiny() { sink++; }
    static void chatty() { for (int i = 0; i < 200_000; i++) tiny(); }

    static class Measured extends Thread {
        Measured() { super("measured"); }

        @Override public void run() {
            long start = Stage.cpu();
            heavy();
            long middle = Stage.cpu();
            light();
            Stage.fact("light", Stage.cpu() - middle);
            Stage.fact("heavy", middle - start);
            chatty();
            long asleep = System.nanoTime();
            try { nap(); } catch (InterruptedException e) { throw new AssertionError(e); }
            Stage.fact("nap", System.nanoTime() - asleep);
            Stage.fact("thread", Stage.cpu());
        }
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            Thread thread = new Measured();
            thread.start();
            thread.join();
        });
    }
}
