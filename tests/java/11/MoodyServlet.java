import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.util.concurrent.atomic.AtomicLong;

/** Slow once in 10,000 requests, for each of the causes of {@link Moods} in turn. */
public class MoodyServlet extends HttpServlet {
    private final AtomicLong requests = new AtomicLong();

    @Override
    protected void service(HttpServletRequest request, HttpServletResponse response) throws IOException {
        long number = requests.incrementAndGet(), start = System.nanoTime();
        request.setAttribute("number", number);
        doGet(request, response);
        if (number % 10_000 == 0) Moods.tell((int) (number / 10_000), start);
    }

    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
        long number = (Long) request.getAttribute("number");
        if (number % 10_000 == 0) Moods.suffer((int) (number / 10_000));
        response.getWriter().print(number);
    }
}
