import java.lang.ref.WeakReference;

/** Objects that call each other a known number of times, and that must not be asked for anything. */
public class Receivers {
    static class Base { Base() { } }

    static class Account extends Base {
        Account partner;
        int balance;
        void pay() { note(); partner.receive(); }
        void receive() { balance++; }
        void note() { balance--; }
        @Override public int hashCode() { throw new AssertionError(); }
        @Override public boolean equals(Object other) { throw new AssertionError(); }
        @Override public String toString() { throw new AssertionError(); }
    }

    static WeakReference<Object> trade() {
        Account first = new Account(), second = new Account();
        first.partner = second;
        second.partner = first;
        for (int i = 0; i < 30_000; i++) {
            first.pay();
            if (i % 3 == 0) second.pay();
            if (i % 10_000 == 0) System.gc();
        }
        return new WeakReference<>(first);
    }

    static void swarm(int count) { for (int i = 0; i < count; i++) new Account().note(); }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            WeakReference<Object> account = trade();
            System.gc();
            Stage.fact("collected", account.get() == null);
            swarm(Integer.parseInt(args[0]));
        });
    }
}
