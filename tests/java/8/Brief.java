/** A little of everything, in few enough calls for an emulated CPU. */
public class Brief {
    static byte[] kept;
    static long spins;

    static void litter() { kept = new byte[100_000]; }

    static void spin() {
        for (long end = Stage.cpu() + 100_000_000; Stage.cpu() < end; ) {
            for (int i = 0; i < 200_000; i++) spins++;
        }
    }

    static void work() throws InterruptedException {
        for (int i = 0; i < 300; i++) litter();
        spin();
        Thread.sleep(20);
    }

    public static void main(String[] args) throws Exception { Stage.play(Brief::work); }
}
