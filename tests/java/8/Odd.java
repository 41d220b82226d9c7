import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import java.util.Arrays;
import java.util.Collections;
import java.util.function.IntSupplier;

/** Calls each method of some unusual classes ten times. */
public class Odd {
    static final int JSR = 0xa8, RET = 0xa9, GOTO = 0xa7, IFNE = 0x9a, IINC = 0x84, ILOAD_0 = 0x1a, ASTORE_1 = 0x4c, IRETURN = 0xac, POP = 0x57;
    static Class<?> unverifiable;

    public static void main(String[] args) throws Exception {
        Class<?> shapes = new Assembler("odd/Shapes")
            .method("subroutine", 17, JSR, 0, 9, JSR, 0, 6, GOTO, 0, 9, ASTORE_1, IINC, 0, 1, RET, 1)
            .method("nearTheCompileLimit", 7999)
            .method("pastTheCompileLimit", 9000)
            .method("nearTheSizeLimit", 65_533)
            .method("farBranch", 33_000, ILOAD_0, IFNE, 0x7f, 0xfe, ILOAD_0, IRETURN)
            .method(String.join("", Collections.nCopies(15_000, "long")), 2)
            .define();
        Class<?> full = new Assembler("odd/Full").method("crowded", 2).fillPool().define();
        unverifiable = new Assembler("odd/Unverifiable").method("underflow", 3, POP).define();
        IntSupplier proxy = (IntSupplier) Proxy.newProxyInstance(
            Odd.class.getClassLoader(), new Class<?>[] { IntSupplier.class }, (self, method, arguments) -> 5);

        Stage.play(() -> {
            int sum = 0;
            for (int i = 0; i < 10; i++) {
                for (Class<?> type : Arrays.asList(shapes, full)) {
                    for (Method method : type.getDeclaredMethods()) sum += (Integer) method.invoke(null, 1);
                }
                sum += proxy.getAsInt();
            }
            Stage.fact("sum", sum);
        });
    }
}
