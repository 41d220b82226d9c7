import java.util.concurrent.CyclicBarrier;

/** A pool whose threads each take 4,094 distinct paths. */
public class Crowd {
    static final int THREADS = 100, DEPTH = 10;

    static void left(int depth) { if (depth > 0) { left(depth - 1); right(depth - 1); } }
    static void right(int depth) { if (depth > 0) { left(depth - 1); right(depth - 1); } }

    public static void main(String[] args) throws Exception {
        CyclicBarrier gate = new CyclicBarrier(THREADS + 1);
        for (int i = 0; i < THREADS; i++) {
            Waits.start("member", () -> {
                try {
                    gate.await();
                    left(DEPTH);
                    right(DEPTH);
                    gate.await();
                } catch (Exception e) { throw new AssertionError(e); }
            });
        }
        Stage.play(() -> {
            gate.await();
            gate.await();
        });
    }
}
