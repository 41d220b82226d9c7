//! The code cache: which compiled method holds a pc, and which methods were inlined there.
//!
//! The formats are those of `memory/heap.cpp`, `code/nmethod.hpp`, `code/scopeDesc.cpp` and
//! `utilities/unsigned5.hpp` in HotSpot.

use super::Jvm;
use std::ops::Range;
use zerocopy::FromBytes;

const FREE_SEGMENT: u8 = 0xff;
/// The segment map steps back up to 254 segments at a time, but is allowed to fragment.
const MAX_HOPS: usize = 4096;
const MAX_HEAPS: i32 = 8;
const MAX_INLINING: usize = 256;

pub struct CodeHeap {
    pub addresses: Range<u64>,
    segment_map: u64,
    segment_shift: u32,
}

/// The debug information of one compiled method.
pub struct Compiled {
    code: u64,
    /// Where each run of instructions ends, and its innermost scope.
    runs: Vec<(i32, u32)>,
    scopes: Vec<u8>,
    /// 1 from JDK 20, whose encoding of integers leaves out the zero byte.
    excluded_bytes: u8,
    metadata: u64,
}

impl Jvm {
    pub fn code_heaps(&self) -> Option<Vec<CodeHeap>> {
        let heap = |heap: u64| {
            let space = |name| Some(heap.wrapping_add(self.structs.offset(&[name])?));
            let start = |space| self.pointer(space, &["VirtualSpace::_low_boundary"]);
            let memory = space("CodeHeap::_memory")?;
            Some(CodeHeap {
                addresses: start(memory)?..self.pointer(memory, &["VirtualSpace::_high_boundary"])?,
                segment_map: start(space("CodeHeap::_segmap")?)?,
                segment_shift: self
                    .field::<u32>(heap, &["CodeHeap::_log2_segment_size"])
                    .filter(|&shift| shift < 16)?,
            })
        };
        if let Some(only) = self.structs.address("CodeCache::_heap") {
            return Some(vec![heap(self.memory.pointer(only)?)?]);
        }
        let list = self.memory.pointer(self.structs.address("CodeCache::_heaps")?)?;
        let count: i32 = self.field(list, &["GrowableArrayBase::_len", "GenericGrowableArray::_len"])?;
        let heaps = self.pointer(list, &["GrowableArray<int>::_data"])?;
        (0..count.clamp(0, MAX_HEAPS) as u64)
            .map(|index| heap(self.memory.pointer(heaps.wrapping_add(index * 8))?))
            .collect()
    }

    /// The address and compile id of the compiled Java method that holds `pc`.
    pub fn nmethod_at(&self, heaps: &[CodeHeap], pc: u64) -> Option<(u64, i32)> {
        let heap = heaps.iter().find(|heap| heap.addresses.contains(&pc))?;
        let mut segment = (pc - heap.addresses.start) >> heap.segment_shift;
        for _ in 0..MAX_HOPS {
            match self.memory.read::<u8>(heap.segment_map.wrapping_add(segment))? {
                FREE_SEGMENT => return None,
                0 => break,
                step => segment = segment.checked_sub(step.into())?,
            }
        }
        let block = heap.addresses.start + (segment << heap.segment_shift);
        let blob = block.wrapping_add(self.structs.size("HeapBlock")?);
        let is_used = self.field::<u8>(block, &["HeapBlock::Header::_used"])? != 0;
        let name = self.memory.string_at(blob.wrapping_add(self.structs.offset(&["CodeBlob::_name"])?))?;
        (is_used && name == "nmethod").then_some((blob, self.field(blob, &["nmethod::_compile_id"])?))
    }

    pub fn compiled(&self, nmethod: u64) -> Option<Compiled> {
        let from = |base: u64, offset| Some(base.wrapping_add_signed(self.integer(nmethod, offset)?));
        let inside = |offset| from(nmethod, offset);
        let code =
            self.pointer(nmethod, &["CodeBlob::_code_begin"]).or_else(|| inside("CodeBlob::_code_offset"))?;

        let (pcs, scopes, metadata);
        if let Some(immutable) = self.pointer(nmethod, &["nmethod::_immutable_data"]) {
            // From JDK 23 the debug information lies outside the code cache, and from 25 the metadata too.
            let middle = from(immutable, "nmethod::_scopes_data_offset")?;
            pcs = from(immutable, "nmethod::_scopes_pcs_offset")?..middle;
            scopes = middle..from(immutable, "nmethod::_immutable_data_size")?;
            metadata = match self.pointer(nmethod, &["CodeBlob::_mutable_data"]) {
                Some(mutable) => from(mutable, "CodeBlob::_relocation_size")?,
                None => from(inside("CodeBlob::_data_offset")?, "nmethod::_metadata_offset")?,
            };
        } else {
            pcs = inside("nmethod::_scopes_pcs_offset")?..inside("nmethod::_dependencies_offset")?;
            let start = self.pointer(nmethod, &["CompiledMethod::_scopes_data_begin"]);
            scopes = start.or_else(|| inside("nmethod::_scopes_data_offset"))?..pcs.start;
            metadata = inside("nmethod::_metadata_offset")?;
        }

        let read =
            |range: Range<u64>| self.memory.bytes(range.start, range.end.checked_sub(range.start)? as usize);
        let [end, scope] =
            ["PcDesc::_pc_offset", "PcDesc::_scope_decode_offset"].map(|name| self.structs.offset(&[name]));
        let word =
            |bytes: &[u8], at: Option<u64>| Some(i32::read_from_prefix(bytes.get(at? as usize..)?).ok()?.0);
        let runs: Vec<_> = read(pcs)?
            .chunks_exact(self.structs.size("PcDesc").filter(|&size| size > 0)? as usize)
            .filter_map(|entry| {
                Some((word(entry, end)?, word(entry, scope).filter(|&scope| scope > 0)? as u32))
            })
            .collect();
        let scopes = read(scopes)?;
        // The first scope is an outermost one, so it starts with the integer 0, whose byte tells the encoding.
        let first = runs.iter().map(|&(_, scope)| scope as usize).min();
        let excluded_bytes = first.map_or(Some(0), |first| scopes.get(first).copied())?;
        Some(Compiled { code, runs, scopes, excluded_bytes, metadata })
    }

    /// The `Method*` of a scope and of those it is inlined in, outermost first.
    pub fn inlined_methods(&self, compiled: &Compiled, mut scope: u32) -> Option<Vec<u64>> {
        let mut methods = Vec::new();
        while scope != 0 {
            let mut bytes = compiled.scopes.get(scope as usize..).filter(|_| methods.len() < MAX_INLINING)?;
            scope = unsigned5(&mut bytes, compiled.excluded_bytes)?;
            let index = unsigned5(&mut bytes, compiled.excluded_bytes)?.checked_sub(1)?;
            methods.push(self.memory.pointer(compiled.metadata.wrapping_add(u64::from(index) * 8))?);
        }
        methods.reverse();
        Some(methods)
    }
}

impl Compiled {
    pub fn scopes(&self) -> impl Iterator<Item = u32> {
        self.runs.iter().map(|&(_, scope)| scope)
    }

    /// The scope of the instruction before `pc`, which is the one that a timer caught.
    pub fn scope_at(&self, pc: u64) -> Option<u32> {
        let offset = i32::try_from(pc.checked_sub(self.code)?).ok()?;
        self.runs.get(self.runs.partition_point(|&(end, _)| end < offset)).map(|&(_, scope)| scope)
    }
}

fn unsigned5(bytes: &mut &[u8], excluded: u8) -> Option<u32> {
    let mut sum = 0u32;
    for position in 0..5 {
        let byte = *bytes.split_off_first()?;
        sum = sum.wrapping_add(u32::from(byte.checked_sub(excluded)?) << (6 * position));
        if byte < 192 {
            break;
        }
    }
    Some(sum)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// The encoder as the Pack200 specification gives it, with H = 64.
    fn encode(mut value: u32, excluded: u32) -> Vec<u8> {
        let low = 192 - excluded;
        let mut bytes = vec![];
        while value >= low && bytes.len() < 4 {
            bytes.push((excluded + low + (value - low) % 64) as u8);
            value = (value - low) / 64;
        }
        bytes.push((excluded + value) as u8);
        bytes
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn integers_come_back(value: u32, shift in 0..32, excluded in 0..2u8) {
            let bytes = [encode(value >> shift, excluded.into()), vec![7]].concat();
            let mut rest = &bytes[..];
            prop_assert_eq!(unsigned5(&mut rest, excluded), Some(value >> shift));
            prop_assert_eq!(rest, [7]);
        }
    }
}
