import java.util.Random;

/** Allocates known amounts. The argument is the number of rounds. */
public class Garbage {
    /** 40 bytes with a header of 12 or of 16. */
    static final class Crate { long a, b, c; }
    static volatile Object sink;

    static void crates(int count) { for (int i = 0; i < count; i++) sink = new Crate(); }
    /** 16 bytes of header and 1,000 of content, with the padding. */
    static void bytes() { sink = new byte[997]; }
    static void longs() { sink = new long[12_498]; }

    public static void main(String[] args) throws Exception {
        int rounds = Integer.parseInt(args[0]);
        Random random = new Random(1);
        crates(1);
        Stage.play(() -> {
            Thread thread = new Thread(() -> {
                for (int i = 0, left = rounds / 100, ahead = 0; i < rounds; i++) {
                    // Fifty on average, and in no rhythm.
                    int next = i == rounds - 1 ? 0 : random.nextInt(51);
                    crates(50 - ahead + next);
                    ahead = next;
                    bytes();
                    // Exactly one for each hundred rounds, anywhere among them all.
                    if (random.nextInt(rounds - i) < left) { longs(); left--; }
                }
            }, "litterer");
            thread.start();
            thread.join();
        });
    }
}
