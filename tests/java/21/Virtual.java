import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;

/** Virtual threads that change carriers in mid-call: 20,000 of them, 200 at a time. */
public class Virtual {
    static void before() { Thread.yield(); }
    static void after() { Thread.yield(); }
    static void pause() throws InterruptedException { Thread.sleep(5); }

    static Void task() throws InterruptedException {
        before();
        pause();
        after();
        return null;
    }

    public static void main(String[] args) throws Exception {
        Stage.play(() -> {
            var room = new Semaphore(200);
            try (var executor = Executors.newVirtualThreadPerTaskExecutor()) {
                for (int i = 0; i < 20_000; i++) {
                    room.acquire();
                    executor.submit(() -> { try { return task(); } finally { room.release(); } });
                }
            }
        });
    }
}
