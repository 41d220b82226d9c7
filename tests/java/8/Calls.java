/** Tiny methods in a tight loop. Prints the nanoseconds per call once a second, for the given number of seconds. */
public class Calls {
    static final int BATCH = 4000;
    static final int CALLS_PER_TOP = 4;
    static long sink;

    static long leaf(long x) { return x * 6364136223846793005L + 1442695040888963407L; }
    static long mid(long x) { return leaf(x) ^ (leaf(x + 1) >>> 7); }
    static long top(long x) { return mid(x) + 1; }

    static long batch(long x, int count) {
        for (int i = 0; i < count; i++) x = top(x);
        return x;
    }

    public static void main(String[] args) throws Exception {
        // Threads share nothing that they write.
        Pace.keep(args[0], BATCH * CALLS_PER_TOP, () -> { if (batch(System.nanoTime(), BATCH) == 0) sink++; });
    }
}
