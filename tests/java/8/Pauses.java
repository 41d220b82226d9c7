/** Collects garbage, while a thread is in a counted loop that has no safepoint poll. */
public class Pauses {
    static volatile long sink;
    static volatile boolean isBusy;
    static volatile int length = 10;
    static Object[] kept = new Object[1 << 19];

    static long counted(int length) {
        long x = 1;
        for (int i = 0; i < length; i++) x = x * x + i;
        return x;
    }

    static void grind() { while (isBusy) sink += counted(length); }
    static void collect() { System.gc(); }

    public static void main(String[] args) throws Exception {
        for (int i = 0; i < kept.length; i++) kept[i] = new int[2];
        for (int i = 0; i < 50_000; i++) sink += counted(200);
        Stage.play(() -> {
            isBusy = true;
            length = 200_000_000;
            Thread grinder = new Thread(Pauses::grind, "grinder");
            grinder.start();
            for (int i = 0; i < 4; i++) { Thread.sleep(30); collect(); }
            isBusy = false;
            grinder.join();
            for (int i = 0; i < 4; i++) collect();
        });
    }
}
