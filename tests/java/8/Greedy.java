/** A hot small method between two that are called seldom. */
public class Greedy {
    static long sink;

    static long step(long x, int i) { return i == 0 ? rare(x) : x * 31 + i; }
    static long rare(long x) { return x + 1; }
    static void tidy() { sink++; }

    static void batch() {
        for (int i = 0; i < 100_000; i++) sink = step(sink, i);
        tidy();
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            long batches = 0;
            for (long end = Stage.cpu() + 3_000_000_000L; Stage.cpu() < end; batches++) batch();
            Stage.fact("batches", batches);
        });
    }
}
