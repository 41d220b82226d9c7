import jakarta.servlet.Servlet;
import java.lang.management.ManagementFactory;
import java.util.logging.Level;
import java.util.logging.Logger;
import org.apache.catalina.Context;
import org.apache.catalina.Lifecycle;
import org.apache.catalina.connector.Connector;
import org.apache.catalina.core.StandardContext;
import org.apache.catalina.startup.Tomcat;
import org.apache.tomcat.SimpleInstanceManager;

/** Tomcat on a free loopback port. The argument is its folder. Each line of input asks for its memory use. */
public class Web {
    static void addServlets(Context context) {
        serve(context, "/catalog", new CatalogServlet());
        serve(context, "/moody", new MoodyServlet());
    }

    @SuppressWarnings("deprecation")
    static void serve(Context context, String path, Servlet servlet) {
        Tomcat.addServlet(context, path, servlet).setLoadOnStartup(1);
        context.addServletMappingDecoded(path, path);
    }

    static void reportMemory() {
        System.gc();
        ManagementFactory.getMemoryPoolMXBeans().stream()
            .filter(pool -> pool.getName().equals("Metaspace"))
            .forEach(pool -> Stage.fact("metaspace", pool.getUsage().getUsed()));
    }

    /** Returns the port. */
    static int start(String folder, int threads) throws Exception {
        Logger.getLogger("").setLevel(Level.SEVERE);
        Connector connector = new Connector();
        connector.setPort(0);
        connector.setProperty("address", "127.0.0.1");
        connector.setProperty("maxKeepAliveRequests", "-1");
        connector.setProperty("minSpareThreads", "16");
        connector.setProperty("acceptCount", "1000");
        connector.setProperty("maxThreads", String.valueOf(threads));

        Tomcat tomcat = new Tomcat();
        tomcat.setBaseDir(folder);
        tomcat.setConnector(connector);
        // Debian's embedded Tomcat lacks the annotation classes, which `addContext` needs.
        Context context = new StandardContext();
        context.setPath("");
        context.addLifecycleListener(event -> {
            if (event.getType().equals(Lifecycle.CONFIGURE_START_EVENT)) context.setConfigured(true);
        });
        tomcat.getHost().addChild(context);
        context.setIgnoreAnnotations(true);
        context.setInstanceManager(new SimpleInstanceManager());
        addServlets(context);
        tomcat.start();
        return connector.getLocalPort();
    }

    public static void main(String[] args) throws Exception {
        Stage.fact("port", start(args[0], 16));
        Stage.play(Web::reportMemory);
        System.exit(0);
    }
}
