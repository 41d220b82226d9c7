//! The JVM's `-XX` flags, as they are in its memory.

use super::Jvm;

const MAX_FLAGS: u64 = 10_000;

#[derive(Clone, Copy)]
pub struct Flag {
    pub address: u64,
    /// Meaningful for a `bool` flag.
    pub is_on: bool,
}

impl Jvm {
    /// `None` if this JVM has no such flag.
    pub fn flag(&self, name: &str) -> Option<Flag> {
        let class = ["JVMFlag", "Flag"].into_iter().find(|class| self.structs.size(class).is_some())?;
        let table = self.memory.pointer(self.structs.address(&format!("{class}::flags"))?)?;
        let count: u64 = self.memory.read(self.structs.address(&format!("{class}::numFlags"))?)?;
        let (size, name_offset) =
            (self.structs.size(class)?, self.structs.offset(&[&format!("{class}::_name")])?);
        let entry = (0..count.min(MAX_FLAGS))
            .map(|index| table.wrapping_add(index.wrapping_mul(size)))
            .find(|entry| {
                self.memory.string_at(entry.wrapping_add(name_offset)).is_some_and(|found| found == name)
            })?;
        let address = self.pointer(entry, &[&format!("{class}::_addr")])?;
        Some(Flag { address, is_on: self.memory.read::<u8>(address)? != 0 })
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.flag(name).is_some_and(|flag| flag.is_on)
    }
}
