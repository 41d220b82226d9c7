//! Methods and classes, as `oops/constMethod.hpp` and `oops/fieldInfo.hpp` lay them out.

use super::Jvm;
use ristretto_classfile::BaseType;
use rustc_hash::FxHashMap;

const HAS_LINE_NUMBERS: u8 = 1;
const MAX_FIELD_BYTES: u32 = 1 << 16;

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

pub struct MethodInfo {
    pub name: MethodName,
    pub source_file: Option<String>,
    pub lines: Lines,
    /// The same for all classes of one loader, and 0 for the boot loader.
    pub loader: u64,
}

/// Bytecode indices with their lines, sorted.
#[derive(Default)]
pub struct Lines(Vec<(u32, u32)>);

impl Lines {
    pub fn first(&self) -> Option<u32> {
        self.0.first().map(|&(_, line)| line)
    }

    pub fn at(&self, bytecode_index: u32) -> Option<u32> {
        self.0[..self.0.partition_point(|&(start, _)| start <= bytecode_index)].last().map(|&(_, line)| line)
    }
}

impl Jvm {
    pub fn method_at(&self, method: u64) -> Option<MethodInfo> {
        let constant = self.pointer(method, &["Method::_constMethod"])?;
        let pool = self.pointer(constant, &["ConstMethod::_constants"])?;
        let class = self.pointer(pool, &["ConstantPool::_pool_holder"])?;
        let pooled = |owner, index| self.pooled(pool, self.field::<u16>(owner, &[index])?.into());
        let source_file = pooled(pool, "ConstantPool::_source_file_name_index")
            .or_else(|| pooled(class, "InstanceKlass::_source_file_name_index"));
        let loader =
            self.pointer(class, &["Klass::_class_loader_data", "InstanceKlass::_class_loader_data"])?;
        Some(MethodInfo {
            name: MethodName::from_symbols(
                &self.symbol(self.pointer(class, &["Klass::_name"])?)?,
                &pooled(constant, "ConstMethod::_name_index")?,
                &pooled(constant, "ConstMethod::_signature_index")?,
            ),
            source_file: source_file.as_deref().map(decode),
            lines: self.lines(constant).unwrap_or_default(),
            loader: self.pointer(loader, &["ClassLoaderData::_class_loader"]).map_or(0, |_| loader),
        })
    }

    /// The table follows the bytecode. Most entries are one byte: five bits of index and three of line.
    fn lines(&self, constant: u64) -> Option<Lines> {
        self.field::<u8>(constant, &["ConstMethod::_flags", "ConstMethod::_flags._flags"])
            .filter(|flags| flags & HAS_LINE_NUMBERS != 0)?;
        let start = self
            .structs
            .size("ConstMethod")?
            .checked_add_signed(self.integer(constant, "ConstMethod::_code_size")?)?;
        let size = u64::from(self.field::<u32>(constant, &["ConstMethod::_constMethod_size"])?) * 8;
        let bytes = self
            .memory
            .bytes(constant.wrapping_add(start), size.checked_sub(start)?.min(1 << 16) as usize)?;
        let (mut stream, mut entries, mut last) = (self.stream(&bytes), Vec::new(), (0u32, 0u32));
        loop {
            let (index, line) = match stream.byte()? {
                0 => break,
                0xff => (stream.signed()?, stream.signed()?),
                packed => ((packed >> 3).into(), (packed & 7).into()),
            };
            last = (last.0.wrapping_add_signed(index), last.1.wrapping_add_signed(line));
            entries.push(last);
        }
        entries.sort_by_key(|&(index, _)| index);
        Some(Lines(entries))
    }

    /// The offsets of a class's own fields, by name.
    pub(super) fn fields_of(&self, class: u64) -> Option<FxHashMap<String, u64>> {
        let pool = self.pointer(class, &["InstanceKlass::_constants"])?;
        let named = |name: u32, offset: u32| Some((decode(&self.pooled(pool, name)?), offset.into()));
        // An array is its length, then its elements.
        if let Some(array) = self.pointer(class, &["InstanceKlass::_fields"]) {
            let count: u16 = self.field(class, &["InstanceKlass::_java_fields_count"])?;
            let field = |index: u64| {
                let [_, name, _, _, low, high] =
                    self.memory.read::<[u16; 6]>(array.wrapping_add(4 + 12 * index))?.map(u32::from);
                named(name, (high << 16 | low) >> 2)
            };
            return (0..count.into()).map(field).collect();
        }
        let array = self.pointer(class, &["InstanceKlass::_fieldinfo_stream"])?;
        let bytes = self
            .memory
            .bytes(array.wrapping_add(4), self.memory.read::<u32>(array)?.min(MAX_FIELD_BYTES) as usize)?;
        let mut stream = self.stream(&bytes);
        let (count, _injected) = (stream.unsigned()?, stream.unsigned()?);
        let field = |_| {
            let [name, _, offset, _, flags] = std::array::from_fn(|_| stream.unsigned());
            // An initial value, a generic signature and a contention group each add a number.
            for _ in 0..(flags? & 0b10101).count_ones() {
                stream.unsigned()?;
            }
            named(name?, offset?)
        };
        (0..count).map(field).collect()
    }

    fn pooled(&self, pool: u64, index: u32) -> Option<Vec<u8>> {
        let entry = pool.wrapping_add(self.structs.size("ConstantPool")?).wrapping_add(u64::from(index) * 8);
        self.symbol(self.memory.pointer(entry).filter(|_| index != 0)?)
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

/// A class as Java source would write it, from its internal name or its signature: `[[I` is `int[][]`.
pub fn class_label(internal: &[u8]) -> String {
    let name = decode(internal).replace('/', ".");
    let element = name.trim_start_matches('[');
    let dimensions = name.len() - element.len();
    let primitive =
        element.parse().ok().and_then(|letter| BaseType::parse(letter).ok()).filter(|_| dimensions > 0);
    let class = element.strip_suffix(';').and_then(|element| element.strip_prefix('L')).unwrap_or(element);
    primitive.map_or(class.to_owned(), |base| base.class_name().into()) + &"[]".repeat(dimensions)
}

#[cfg(test)]
mod tests {
    #[test]
    fn classes_are_written_as_in_source() {
        let labels = ["a/B", "La/B;", "[[I", "[La/B;", "I"].map(|name| super::class_label(name.as_bytes()));
        assert_eq!(labels, ["a.B", "a.B", "int[][]", "a.B[]", "I"]);
    }
}
