/** A virtual thread waits five times for a monitor. */
public class Pinned {
    public static void main(String[] args) throws Exception {
        Thread.ofVirtual().start(Waits::wantMonitor).join();
        Stage.play(() -> {
            for (int i = 0; i < 5; i++) {
                Thread waiter;
                synchronized (Waits.vault) {
                    waiter = Thread.ofVirtual().start(Waits::wantMonitor);
                    while (waiter.getState() != Thread.State.BLOCKED) Waits.sleep(5);
                    Waits.sleep(40);
                }
                waiter.join();
            }
        });
    }
}
