//! Which methods were inlined at a pc of compiled code.
//!
//! The formats are those of `code/nmethod.hpp`, `code/pcDesc.hpp` and `code/scopeDesc.cpp` in HotSpot.

use super::{Jvm, stream::Stream};
use probe_common::walk::Memory;
use std::ops::Range;

const MAX_INLINING: usize = 256;
/// Six integers of up to five bytes.
const SCOPE_BYTES: usize = 30;
const MAX_RECORDS: usize = 20_000;

/// A method that is running at a pc.
#[derive(Clone, Copy, PartialEq)]
pub struct Scope {
    pub method: u64,
    /// `None` before its first bytecode.
    pub bytecode_index: Option<u32>,
    has_monitors: bool,
}

struct DebugInfo {
    code: u64,
    pcs: Range<u64>,
    scopes: u64,
    metadata: u64,
}

impl Jvm {
    /// Outermost first. Means nothing unless [`Self::holds`] is true afterwards.
    ///
    /// The pc is taken to follow the instruction that is meant, as both a return address and a sample do.
    /// Where the JIT recorded nothing, the next pc that has a record stands in.
    pub fn scopes_at(&self, nmethod: u64, offset: u32) -> Option<Vec<Scope>> {
        let method = self.pointer(nmethod, &["nmethod::_method", "CompiledMethod::_method"])?;
        let scopes = match self.debug_info(nmethod) {
            Some(info) => {
                self.chain(&info, self.record_after(&info, nmethod.wrapping_add(offset.into()))?.0)?
            }
            None => Vec::new(),
        };
        Some(if scopes.is_empty() {
            vec![Scope { method, bytecode_index: None, has_monitors: false }]
        } else {
            scopes
        })
    }

    /// C2 unlocks in a call that has no record, far from the rest of its method. The scopes that lock must tell
    /// which that is, or as much of it as they agree on.
    pub fn scopes_at_unlock(&self, nmethod: u64, offset: u32) -> Option<Vec<Scope>> {
        let nearest = self.scopes_at(nmethod, offset)?;
        let is_recorded = |info| {
            self.record_after(&info, nmethod.wrapping_add(offset.into()))
                .is_some_and(|(_, is_exact)| is_exact)
        };
        if self.debug_info(nmethod).is_none_or(is_recorded) {
            return Some(nearest);
        }
        let locking = self.all_scopes(nmethod).filter_map(|mut chain| {
            chain.truncate(chain.iter().rposition(|scope| scope.has_monitors)? + 1);
            Some(chain)
        });
        let agreed = locking.reduce(|mut agreed, chain| {
            agreed.truncate(agreed.iter().zip(&chain).take_while(|(a, b)| a.method == b.method).count());
            agreed
        });
        Some(agreed.unwrap_or(nearest))
    }

    /// The scopes of each record.
    pub fn all_scopes(&self, nmethod: u64) -> impl Iterator<Item = Vec<Scope>> {
        let size = self.structs.size("PcDesc").unwrap_or(0).max(1) as usize;
        self.debug_info(nmethod).into_iter().flat_map(move |info| {
            let records = info.pcs.clone().step_by(size).take(MAX_RECORDS);
            records.filter_map(move |record| {
                self.chain(&info, self.field(record, &["PcDesc::_scope_decode_offset"])?)
            })
        })
    }

    /// Outermost first, from the offset of the innermost.
    fn chain(&self, info: &DebugInfo, mut next: u32) -> Option<Vec<Scope>> {
        let mut scopes = Vec::new();
        while next != 0 {
            let bytes = self.memory.bytes(info.scopes.wrapping_add(next.into()), SCOPE_BYTES)?;
            let mut stream = self.stream(&bytes);
            let [caller, method, index, _locals, _operands, monitors] =
                std::array::from_fn(|_| stream.unsigned());
            next = caller.filter(|_| scopes.len() < MAX_INLINING)?;
            let method =
                self.memory.pointer(info.metadata.wrapping_add(u64::from(method?.checked_sub(1)?) * 8))?;
            scopes.push(Scope {
                method,
                bytecode_index: index?.checked_sub(1),
                has_monitors: monitors? != 0,
            });
        }
        scopes.reverse();
        Some(scopes)
    }

    /// Whether the compilation is there at this very moment. If so, all that was read of it before is valid.
    pub fn holds(&self, nmethod: u64, compile_id: u32) -> bool {
        let field = |base: u64, names: &[&str]| {
            self.memory.uncached().read::<[u32; 2]>(base.wrapping_add(self.structs.offset(names)?))
        };
        let block = nmethod.wrapping_sub(self.structs.size("HeapBlock").unwrap_or(0));
        field(block, &["HeapBlock::Header::_used"]).is_some_and(|[used, _]| used as u8 == 1)
            && field(nmethod, &["nmethod::_compile_id"]).is_some_and(|[id, _]| id == compile_id)
            // Cleared when its classes are unloaded.
            && field(nmethod, &["nmethod::_method", "CompiledMethod::_method"]).is_some_and(|method| method != [0; 2])
    }

    /// The name of a blob that is not compiled Java code, if that is still the one at `name_check`.
    pub fn stub_name(&self, blob: u64, name_check: u32) -> Option<String> {
        let name = blob.wrapping_add(self.structs.offset(&["CodeBlob::_name"])?);
        self.memory.string_at(name).filter(|_| self.memory.read(name) == Some(name_check))
    }

    /// Whether a frame that returns to `pc` is the last of a virtual thread's that is on the stack.
    pub fn is_return_barrier(&self, pc: u64) -> bool {
        // `mov rsp, [r15 + n]`, with which `generate_cont_thaw` begins. No table lists this stub.
        self.memory.read(pc) == Some([0x49u8, 0x8b, 0xa7])
    }

    /// `None` for the wrapper of a native method.
    fn debug_info(&self, nmethod: u64) -> Option<DebugInfo> {
        let from = |base: u64, offset| Some(base.wrapping_add_signed(self.integer(nmethod, offset)?));
        let inside = |offset| from(nmethod, offset);
        let code =
            self.pointer(nmethod, &["CodeBlob::_code_begin"]).or_else(|| inside("CodeBlob::_code_offset"))?;
        if self.structs.offset(&["nmethod::_immutable_data"]).is_none() {
            let pcs = inside("nmethod::_scopes_pcs_offset")?..inside("nmethod::_dependencies_offset")?;
            let scopes = self
                .pointer(nmethod, &["CompiledMethod::_scopes_data_begin"])
                .or_else(|| inside("nmethod::_scopes_data_offset"))?;
            return Some(DebugInfo { code, pcs, scopes, metadata: inside("nmethod::_metadata_offset")? });
        }
        // From JDK 23 the debug information lies outside the code cache, and from 25 the metadata too.
        let immutable = self.pointer(nmethod, &["nmethod::_immutable_data"])?;
        let scopes = from(immutable, "nmethod::_scopes_data_offset")?;
        let metadata = match self.pointer(nmethod, &["CodeBlob::_mutable_data"]) {
            Some(mutable) => from(mutable, "CodeBlob::_relocation_size")?,
            None => from(inside("CodeBlob::_data_offset")?, "nmethod::_metadata_offset")?,
        };
        Some(DebugInfo {
            code,
            pcs: from(immutable, "nmethod::_scopes_pcs_offset")?..scopes,
            scopes,
            metadata,
        })
    }

    /// The innermost scope of the first record at or after `pc`; 0 if there is none. And whether it is at `pc`.
    fn record_after(&self, info: &DebugInfo, pc: u64) -> Option<(u32, bool)> {
        let size = self.structs.size("PcDesc")?;
        let count = info.pcs.end.saturating_sub(info.pcs.start).checked_div(size)?;
        let record = |index: u64| info.pcs.start + index * size;
        let wanted = pc.wrapping_sub(info.code) as i32;
        let (mut low, mut high) = (0, count);
        while low < high {
            let middle = low.midpoint(high);
            if self.field::<i32>(record(middle), &["PcDesc::_pc_offset"])? < wanted {
                low = middle + 1
            } else {
                high = middle
            }
        }
        if low == count {
            return Some((0, false));
        }
        let is_exact = self.field(record(low), &["PcDesc::_pc_offset"]) == Some(wanted);
        Some((self.field(record(low), &["PcDesc::_scope_decode_offset"])?, is_exact))
    }

    pub(super) fn stream<'a>(&self, bytes: &'a [u8]) -> Stream<'a> {
        // The encoding changed in JDK 20, and so did the name of this field.
        Stream::new(bytes, self.structs.offset(&["GrowableArrayBase::_capacity"]).is_some())
    }
}
