import java.util.function.IntUnaryOperator;

/** Every call here can be counted by arithmetic. The argument is the length of the hot loop. */
public class Counts {
    static int total;

    static int leaf(int x) { return x * 31 + 1; }
    static int leaf(long x) { return (int) (x >> 3); }
    static int pair(int x) { return leaf(x) + leaf(x + 1); }

    static int loop(int count) {
        int sum = 0;
        for (int i = 0; i < count; i++) sum += i % 4 == 0 ? pair(i) : leaf((long) i);
        return sum;
    }

    static int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
    static boolean even(int n) { return n == 0 || odd(n - 1); }
    static boolean odd(int n) { return n != 0 && even(n - 1); }
    static int deep(int n) { return n == 0 ? 0 : 1 + deep(n - 1); }

    static int divide(int x) { return 100 / (x % 5); }
    static int relay(int x) { try { return divide(x); } finally { tidy(); } }
    static void tidy() { total++; }
    static void recover() { total--; }

    static void failing(int count) {
        for (int i = 0; i < count; i++) {
            try { total += relay(i); } catch (ArithmeticException e) { recover(); }
        }
    }

    static synchronized void locked() { synchronized (Counts.class) { total += leaf(total); } }
    static void 𝒳() { total++; }

    static void lambdas() {
        IntUnaryOperator step = x -> leaf(x);
        for (int i = 0; i < 100; i++) total += step.applyAsInt(i);
    }

    static class Worker extends Thread {
        Worker(int number) { super("a worker with a long name, number ".concat(Integer.toString(number))); }
        @Override public void run() { for (int i = 0; i < 1000; i++) locked(); }
    }

    static void work(int count) throws InterruptedException {
        Thread[] workers = { new Worker(1), new Worker(2), new Worker(3) };
        for (Thread worker : workers) worker.start();
        for (Thread worker : workers) worker.join();
        total += loop(count) + fibonacci(15) + (even(100) ? 1 : 0) + deep(5000);
        failing(20_000);
        lambdas();
        𝒳();
    }

    public static void main(String[] args) throws Exception {
        int count = Integer.parseInt(args[0]);
        Stage.play(new Script(count));
    }
}

class Script implements Stage.Work {
    final int count;
    Script(int count) { this.count = count; }

    @Override public void run() throws Exception {
        Counts.total = 0;
        Counts.work(count);
        Stage.fact("total", Counts.total);
    }
}
