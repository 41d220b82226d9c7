import java.lang.ref.WeakReference;

/** Class `gone.N` is called N times and then unloaded, so that the next can reuse its memory. */
public class Unloading {
    static WeakReference<Class<?>> use(int number) throws Exception {
        String suffix = Integer.toString(number);
        Class<?> type = new Assembler("gone/N".concat(suffix)).method("m".concat(suffix), 2).define();
        java.lang.reflect.Method method = type.getDeclaredMethods()[0];
        for (int i = 0; i < number; i++) method.invoke(null, i);
        return new WeakReference<>(type);
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            int collected = 0;
            for (int number = 1; number <= 9; number++) {
                WeakReference<Class<?>> type = use(number);
                for (int tries = 0; tries < 100 && type.get() != null; tries++) System.gc();
                if (type.get() == null) collected++;
            }
            Stage.fact("collected", collected);
        });
    }
}
