//! JDK methods whose bytecode must stay as it is.

use super::MethodName;

const INTRINSIC: &str = "the JIT replaces it with its own code, so calls would be missed";
const SWITCHES_THREADS: &str = "it switches between virtual threads";

/// JDK 8 has no annotation for intrinsics. These are the ones with bytecode in its `vmSymbols.hpp`.
const JDK_8_INTRINSICS: &[(&str, &str)] = &[
    ("java.lang.Object", "<init>"),
    (
        "java.lang.Math",
        "abs sin cos tan atan2 sqrt log log10 pow exp min max addExact decrementExact incrementExact \
         multiplyExact negateExact subtractExact",
    ),
    ("java.lang.Boolean", "valueOf booleanValue"),
    ("java.lang.Byte", "valueOf byteValue"),
    ("java.lang.Character", "valueOf charValue reverseBytes"),
    ("java.lang.Short", "valueOf shortValue reverseBytes"),
    (
        "java.lang.Integer",
        "valueOf intValue toString numberOfLeadingZeros numberOfTrailingZeros bitCount reverseBytes",
    ),
    ("java.lang.Long", "valueOf longValue numberOfLeadingZeros numberOfTrailingZeros bitCount reverseBytes"),
    ("java.lang.Float", "valueOf floatValue floatToIntBits"),
    ("java.lang.Double", "valueOf doubleValue doubleToLongBits"),
    ("java.lang.String", "<init> compareTo indexOf equals"),
    ("java.lang.StringBuilder", "<init> append toString"),
    ("java.lang.StringBuffer", "<init> append toString"),
    ("java.lang.ref.Reference", "get"),
    ("java.lang.reflect.Method", "invoke"),
    ("java.lang.invoke.MethodHandleImpl", "profileBoolean"),
    (
        "java.math.BigInteger",
        "multiplyToLen implSquareToLen implMulAdd implMontgomeryMultiply implMontgomerySquare",
    ),
    ("java.nio.Buffer", "checkIndex"),
    ("java.util.Arrays", "copyOf copyOfRange equals"),
    ("sun.misc.Unsafe", "getAndAddInt getAndAddLong getAndSetInt getAndSetLong getAndSetObject"),
    ("sun.nio.cs.ISO_8859_1$Encoder", "encodeISOArray"),
    ("com.sun.crypto.provider.AESCrypt", "implEncryptBlock implDecryptBlock"),
    ("com.sun.crypto.provider.CipherBlockChaining", "implEncrypt implDecrypt"),
    ("com.sun.crypto.provider.GHASH", "processBlocks"),
    ("sun.security.provider.DigestBase", "implCompressMultiBlock0"),
    ("sun.security.provider.SHA", "implCompress0"),
    ("sun.security.provider.SHA2", "implCompress0"),
    ("sun.security.provider.SHA5", "implCompress0"),
];

/// Whether the JVM made this class for a lambda or a method handle. JDK 8 offers to change such classes,
/// but cannot do so safely.
pub fn is_generated(class: &str) -> bool {
    class.contains("$$Lambda")
        || class.contains('/')
        || class.contains("+0x")
        || class.starts_with("java.lang.invoke.LambdaForm$")
}

/// `annotations` are descriptors, and `class_version` is the class file's major version.
pub fn untouchable_method(
    method: &MethodName,
    annotations: &[String],
    class_version: u16,
) -> Option<&'static str> {
    let has =
        |suffix| annotations.iter().any(|name| name.starts_with("Ljdk/internal/") && name.ends_with(suffix));
    let is_listed = |&(class, names): &(&str, &str)| {
        class == method.class && names.split_whitespace().any(|name| name == method.name)
    };
    if has("IntrinsicCandidate;") || (class_version <= 52 && JDK_8_INTRINSICS.iter().any(is_listed)) {
        Some(INTRINSIC)
    } else if has("/ChangesCurrentThread;")
        || has("/JvmtiMountTransition;")
        || ["java.lang.VirtualThread", "jdk.internal.vm.Continuation"]
            .iter()
            .any(|name| method.class.starts_with(name))
    {
        Some(SWITCHES_THREADS)
    } else {
        None
    }
}
