package shop;

/** A named module that reads nothing but java.base, and exports nothing. */
public class Main {
    static int price(int item) { return item * 3; }

    public static void main(String[] args) throws Exception {
        System.out.println("ready");
        for (int letter; (letter = System.in.read()) >= 0; ) {
            if (letter != '\n') continue;
            for (int item = 0; item < 100; item++) price(item);
            System.out.println("done");
        }
    }
}
