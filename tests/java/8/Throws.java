import java.util.ArrayList;
import java.util.Collections;
import java.util.HashSet;

/** Exits that are hard to see. Only the nested classes are traced, so nothing traced catches. */
public class Throws {
    static class Base {
        Base(int x) { if (x == 1) throw new IllegalStateException(); }
    }

    static class Derived extends Base {
        Derived(int x) { super(Calls.argument(x)); if (x == 2) throw new IllegalStateException(); }
        Derived(long x) { this(x < 0 ? new Integer(0) : (int) x); }
    }

    static class Sized extends ArrayList<Object> {
        Sized(int capacity) { super(capacity); }
    }

    static class Filled extends HashSet<Object> {
        Filled(Object item) { super(Collections.singleton(item)); }
    }

    static class Calls {
        static int argument(int x) { if (x == 0) throw new IllegalStateException(); return x; }
        static void after() { Thread.yield(); }
        static void overflow() { overflow(); }
        static void outer(int rounds) { untraced(rounds); }
        @Override public int hashCode() { return 1; }
    }

    static void untraced(int rounds) {
        Object item = new Calls();
        for (int i = 0; i < rounds; i++) {
            try { new Derived((long) (i % 4)); } catch (IllegalStateException expected) { }
            new Base(0);
            try { new Sized(i % 4 == 3 ? 1 : -1); } catch (IllegalArgumentException expected) { }
            if (i % 2 == 0) new Filled(item);
            if (i % 4 != 1) Calls.after();
        }
        try { Calls.overflow(); } catch (StackOverflowError expected) { }
        Calls.after();
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> Calls.outer(40_000));
    }
}
