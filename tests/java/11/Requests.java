import java.io.BufferedInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.InetAddress;
import java.net.Socket;
import java.nio.charset.StandardCharsets;

/** Tomcat with its clients in the same JVM, a connection for each. Prints the nanoseconds per request once a second. */
public class Requests {
    static final byte[] REQUEST = "GET /catalog HTTP/1.1\r\nHost: localhost\r\n\r\n".getBytes(StandardCharsets.US_ASCII);
    static final String LENGTH = "Content-Length: ";
    final InputStream input;
    final OutputStream output;

    Requests(int port) throws IOException {
        Socket socket = new Socket(InetAddress.getLoopbackAddress(), port);
        socket.setTcpNoDelay(true);
        input = new BufferedInputStream(socket.getInputStream());
        output = socket.getOutputStream();
    }

    String line() throws IOException {
        StringBuilder line = new StringBuilder();
        for (int letter; (letter = input.read()) != '\n'; line.append((char) letter)) {
            if (letter < 0) throw new IOException("Tomcat closed the connection");
        }
        return line.toString().trim();
    }

    void get() throws IOException {
        output.write(REQUEST);
        if (!line().startsWith("HTTP/1.1 200")) throw new IOException("a request failed");
        int length = 0;
        for (String header; !(header = line()).isEmpty(); ) {
            if (header.startsWith(LENGTH)) length = Integer.parseInt(header.substring(LENGTH.length()));
        }
        input.readNBytes(length);
    }

    public static void main(String[] args) throws Exception {
        int port = Web.start(".", 200);
        ThreadLocal<Requests> connections = new ThreadLocal<>();
        Pace.keep(args[0], 1, () -> {
            if (connections.get() == null) connections.set(new Requests(port));
            connections.get().get();
        });
        System.exit(0);
    }
}
