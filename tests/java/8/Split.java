/** Three methods that C2 inlines into one loop. They are links of one chain of multiplications: 48, 24 and 8. */
public class Split {
    static long sink = 3;

    static long sixty(long x) {
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        return x;
    }

    static long thirty(long x) {
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        return x;
    }

    static long ten(long x) {
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        x = x * x + 1; x = x * x + 1; x = x * x + 1; x = x * x + 1;
        return x;
    }

    static void batch() {
        long x = sink;
        for (int i = 0; i < 1000; i++) x = ten(thirty(sixty(x)));
        sink = x;
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            for (long end = Stage.cpu() + 2_500_000_000L; Stage.cpu() < end; ) {
                for (int i = 0; i < 100; i++) batch();
            }
        });
    }
}
