import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;

/** Searches, sorts and renders a small catalog. A wrong result is a failed request. */
public class CatalogServlet extends HttpServlet {
    static final int ITEMS = 500 * Pace.SIZE, COLORS = 10;

    static final class Item {
        final String name;
        final int color, cents;

        Item(int number) {
            name = "item-" + number;
            color = number % COLORS;
            cents = number * 7919 % 10_000;
        }
    }

    private final List<Item> items = new ArrayList<>();

    CatalogServlet() {
        for (int number = 0; number < ITEMS; number++) items.add(new Item(number));
    }

    List<Item> search(int color) {
        List<Item> found = new ArrayList<>();
        for (Item item : items) if (item.color == color) found.add(item);
        found.sort(Comparator.comparingInt(item -> item.cents));
        return found;
    }

    static String render(List<Item> found) {
        StringBuilder text = new StringBuilder();
        for (Item item : found) text.append(item.name).append(' ').append(item.cents).append('\n');
        return text.toString();
    }

    @Override protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
        String color = request.getParameter("color");
        List<Item> found = search(color == null ? 3 : Integer.parseInt(color));
        response.setStatus(found.size() == ITEMS / COLORS ? 200 : 500);
        response.setContentType("text/plain");
        String text = render(found);
        response.setContentLength(text.length());
        response.getWriter().write(text);
    }
}
