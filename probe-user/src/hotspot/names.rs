//! From a `Method*` to its names.

use super::Jvm;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MethodName {
    /// Dotted.
    pub class: String,
    pub name: String,
    pub descriptor: String,
}

impl MethodName {
    /// From modified UTF-8, with slashes in the class name.
    pub fn from_symbols(class: &[u8], name: &[u8], descriptor: &[u8]) -> Self {
        Self { class: decode(class).replace('/', "."), name: decode(name), descriptor: decode(descriptor) }
    }
}

/// Modified UTF-8, the JVM's encoding of names.
pub fn decode(bytes: &[u8]) -> String {
    simd_cesu8::mutf8::decode_lossy(bytes).into_owned()
}

impl Jvm {
    pub fn method_name(&self, method: u64) -> Option<MethodName> {
        let constant = self.pointer(method, &["Method::_constMethod"])?;
        let pool = self.pointer(constant, &["ConstMethod::_constants"])?;
        let entries = pool.wrapping_add(self.structs.size("ConstantPool")?);
        let pooled = |index| {
            let index: u16 = self.field(constant, &[index])?;
            self.symbol(self.memory.pointer(entries.wrapping_add(u64::from(index) * 8))?)
        };
        let holder = self.pointer(pool, &["ConstantPool::_pool_holder"])?;
        Some(MethodName::from_symbols(
            &self.symbol(self.pointer(holder, &["Klass::_name"])?)?,
            &pooled("ConstMethod::_name_index")?,
            &pooled("ConstMethod::_signature_index")?,
        ))
    }

    /// Whether the JVM may run its own code in place of this method, and skip the probes.
    pub fn is_intrinsic(&self, jmethod_id: u64) -> bool {
        let id =
            self.memory.pointer(jmethod_id).and_then(|method| self.integer(method, "Method::_intrinsic_id"));
        id.is_some_and(|id| id != 0)
    }

    fn symbol(&self, symbol: u64) -> Option<Vec<u8>> {
        let length: u16 = self.field(symbol, &["Symbol::_length"])?;
        self.memory.bytes(symbol.wrapping_add(self.structs.offset(&["Symbol::_body"])?), length.into())
    }
}
