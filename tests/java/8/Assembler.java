import java.io.ByteArrayOutputStream;
import java.io.DataOutputStream;
import java.io.IOException;

/** Writes classes that javac would not. They have version 49, which needs no stack map frames. */
final class Assembler extends ClassLoader {
    private final ByteArrayOutputStream poolBytes = new ByteArrayOutputStream(), methodBytes = new ByteArrayOutputStream();
    private final DataOutputStream pool = new DataOutputStream(poolBytes), methods = new DataOutputStream(methodBytes);
    private int constants, methodCount;
    private final int self, parent, code, intToInt;

    Assembler(String name) throws IOException {
        self = type(name);
        parent = type("java/lang/Object");
        code = text("Code");
        intToInt = text("(I)I");
    }

    private int text(String text) throws IOException {
        pool.writeByte(1);
        pool.writeUTF(text);
        return ++constants;
    }

    private int type(String name) throws IOException {
        int text = text(name);
        pool.writeByte(7);
        pool.writeShort(text);
        return ++constants;
    }

    private static void words(DataOutputStream out, int... words) throws IOException {
        for (int word : words) out.writeShort(word);
    }

    /** Adds `public static int name(int)`: `start`, nops, and a return of the argument, `length` bytes in all. */
    Assembler method(String name, int length, int... start) throws IOException {
        words(methods, 0x9, text(name), intToInt, 1, code);
        methods.writeInt(12 + length);
        words(methods, 2, 2, 0, length);
        for (int at = 0; at < length - 2; at++) methods.writeByte(at < start.length ? start[at] : 0);
        words(methods, 0x1aac, 0, 0);
        methodCount++;
        return this;
    }

    Assembler fillPool() throws IOException {
        while (constants < 65_532) text(Integer.toString(constants));
        return this;
    }

    Class<?> define() throws IOException {
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        DataOutputStream out = new DataOutputStream(bytes);
        words(out, 0xcafe, 0xbabe, 0, 49, constants + 1);
        poolBytes.writeTo(out);
        words(out, 0x21, self, parent, 0, 0, methodCount);
        methodBytes.writeTo(out);
        words(out, 0);
        return defineClass(null, bytes.toByteArray(), 0, bytes.size());
    }
}
