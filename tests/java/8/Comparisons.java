/** Spends its time in an intrinsic that pushes a word onto its compiled frame. */
public class Comparisons {
    static final String[] WORDS = new String[64];
    static long sink;

    static int compare(int index) { return WORDS[index % 64].compareTo(WORDS[index * 7 % 64]); }
    static void batch() { for (int i = 0; i < 10_000; i++) sink += compare(i); }
    static void spell() { for (long end = Stage.cpu() + 700_000_000L; Stage.cpu() < end; ) batch(); }

    public static void main(String[] args) throws Exception {
        for (int i = 0; i < WORDS.length; i++) WORDS[i] = String.format("%200d", i);
        spell();
        Stage.play(Comparisons::spell);
    }
}
