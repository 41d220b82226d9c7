import java.sql.*;
import java.util.Random;

/** Updates and queries an in-memory H2, one for each thread. Prints the nanoseconds per transaction once a second. */
public class Sql {
    static final int ROWS = 2000 * Pace.SIZE;
    final Random random = new Random(1);
    final PreparedStatement update, query;

    Sql() throws SQLException {
        Connection connection = DriverManager.getConnection("jdbc:h2:mem:");
        Statement statement = connection.createStatement();
        statement.execute("create table acct(id int primary key, branch int, bal bigint, note varchar(40))");
        statement.execute("create index on acct(branch)");
        statement.execute("insert into acct select x, mod(x, 100), 1000, 'n' || x from system_range(1, " + ROWS + ")");
        update = connection.prepareStatement("update acct set bal = bal + ? where id = ?");
        query = connection.prepareStatement("select sum(bal), max(note) from acct where branch = ?");
    }

    long transaction() throws SQLException {
        update.setInt(1, 1);
        update.setInt(2, 1 + random.nextInt(ROWS));
        update.executeUpdate();
        query.setInt(1, random.nextInt(100));
        try (ResultSet rows = query.executeQuery()) {
            rows.next();
            return rows.getLong(1);
        }
    }

    public static void main(String[] args) throws Exception {
        ThreadLocal<Sql> databases = new ThreadLocal<>();
        Pace.keep(args[0], 1, () -> {
            if (databases.get() == null) databases.set(new Sql());
            databases.get().transaction();
        });
    }
}
