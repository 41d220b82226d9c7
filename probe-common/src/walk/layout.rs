//! What the walker must know about one JVM. The loader reads it all from the JVM's own tables.

use crate::tree::opaque;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAX_HEAPS: usize = 4;
/// The fields that the walker reads lie within so many bytes of a `ConstMethod`, and of a blob.
pub const CONST_METHOD_BYTES: usize = 48;
pub const BLOB_BYTES: usize = 336;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CodeHeap {
    pub start: u64,
    pub end: u64,
    /// A byte for each segment: how many segments to step back towards the start of its block.
    pub segment_map: u64,
}

/// All zero until the JVM has generated its interpreter; only native frames are walked until then.
/// Fields that are not addresses are offsets, unless they say otherwise.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Layout {
    pub heaps: [CodeHeap; MAX_HEAPS],
    pub interpreter_start: u64,
    pub interpreter_end: u64,
    /// Where a Java method returns to when native code called it.
    pub call_stub_return: u64,
    /// The bits of a symbol's first word that never change.
    pub symbol_mask: u64,

    pub segment_shift: u32,
    /// From a block of the code heap to its blob.
    pub block_header: u32,
    pub blob_name: u32,
    pub blob_frame_size: u32,
    /// 0 if `verified_entry` holds an address; otherwise that is 16 bits, counted from this offset's value.
    pub blob_code_offset: u32,
    pub verified_entry: u32,
    pub compile_id: u32,
    pub stub_offset: u32,
    pub original_pc_offset: u32,
    /// 0 in a JVM that does not describe its upcall stubs.
    pub upcall_frame_data: u32,

    /// From a thread's TLS base to HotSpot's pointer to it; 0 if that was not found.
    pub thread_slot: u32,
    pub stack_base: u32,
    pub stack_size: u32,
    pub thread_state: u32,
    /// The value of that state while Java code runs.
    pub in_java: u32,
    pub thread_anchor: u32,
    pub wrapper_anchor: u32,

    pub const_method: u32,
    pub constants: u32,
    pub code_size: u32,
    pub name_index: u32,
    /// From a `ConstMethod` to its bytecode.
    pub bytecode: u32,
    pub pool_holder: u32,
    pub class_name: u32,
    /// How far below an interpreted frame's frame pointer its bytecode pointer is.
    pub bytecode_pointer: u32,
    pub padding: u32,
}

/// The process that is walked.
pub trait Memory {
    /// `None` if any of it cannot be read. In the kernel a read costs the same whatever its size, so few are made.
    fn fill(&self, address: u64, bytes: &mut [u8]) -> Option<()>;

    #[inline(always)]
    fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        self.fill(address, value.as_mut_bytes()).map(|()| value)
    }

    #[inline(always)]
    fn field<T: FromBytes + IntoBytes>(&self, base: u64, offset: u32) -> Option<T> {
        self.read(base.wrapping_add(offset.into()))
    }
}

const FREE_SEGMENT: u8 = 0xff;
/// A hop covers up to 254 segments, though fewer where the map has fragmented.
const MAX_HOPS: u32 = 32;

/// A field of a structure that was read whole.
#[inline(always)]
pub fn field_in<T: FromBytes, const SIZE: usize>(bytes: &[u8; SIZE], offset: u32) -> Option<T> {
    let offset = opaque(offset as usize);
    if offset > SIZE - size_of::<T>() {
        return None;
    }
    // SAFETY: the value lies within `bytes`, and any bytes are valid for it. A slice's own check would be
    // in a form that the kernel's verifier cannot follow.
    Some(unsafe { bytes.as_ptr().add(offset).cast::<T>().read_unaligned() })
}

/// What identifies an interpreted method.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Identity {
    pub bytecode: u64,
    pub code_size: u32,
    /// Differs if the `Method*` has been freed and reused, since HotSpot gives each symbol a random hash.
    pub check: u32,
}

impl Layout {
    #[inline(always)]
    pub fn is_interpreter(&self, pc: u64) -> bool {
        pc.wrapping_sub(self.interpreter_start) < self.interpreter_end.wrapping_sub(self.interpreter_start)
    }

    #[inline(always)]
    fn heap(&self, pc: u64) -> Option<&CodeHeap> {
        self.heaps.iter().find(|heap| pc.wrapping_sub(heap.start) < heap.end.wrapping_sub(heap.start))
    }

    /// Whether the JVM generated the code at `pc`.
    #[inline(always)]
    pub fn is_generated(&self, pc: u64) -> bool {
        self.heap(pc).is_some()
    }

    /// The `CodeBlob` that holds `pc`, as `CodeHeap::find_start` finds it.
    #[inline(always)]
    pub fn blob_at(&self, memory: &impl Memory, pc: u64) -> Option<u64> {
        let heap = self.heap(pc)?;
        let mut segment = pc.wrapping_sub(heap.start).wrapping_shr(self.segment_shift);
        for _ in 0..MAX_HOPS {
            match memory.read::<u8>(heap.segment_map.wrapping_add(segment))? {
                FREE_SEGMENT => return None,
                0 => {
                    let block = heap.start.wrapping_add(segment.wrapping_shl(self.segment_shift));
                    return Some(block.wrapping_add(self.block_header.into()));
                }
                step => segment = segment.wrapping_sub(step.into()),
            }
        }
        None
    }

    #[inline(always)]
    pub fn identify(
        &self,
        memory: &impl Memory,
        method: u64,
        buffer: &mut [u8; CONST_METHOD_BYTES],
    ) -> Option<Identity> {
        let constant: u64 = memory.field(method, self.const_method)?;
        memory.fill(constant, buffer)?;
        let pool: u64 = field_in(buffer, self.constants)?;
        let class_name: u64 = memory.field(memory.field(pool, self.pool_holder)?, self.class_name)?;
        let symbol = memory.read::<u64>(class_name)? & self.symbol_mask;
        let name_and_signature: u32 = field_in(buffer, self.name_index)?;
        Some(Identity {
            bytecode: constant.wrapping_add(self.bytecode.into()),
            code_size: field_in::<u16, _>(buffer, self.code_size)?.into(),
            check: mix(mix(mix(constant, class_name), symbol), name_and_signature.into()) as u32,
        })
    }
}

#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}
