//! The offsets and addresses that the stack walker needs.

use super::Jvm;
use probe_common::walk::{CodeHeap, Layout, MAX_HEAPS};

/// glibc keeps the first thread-specific values inside its thread descriptor, which is smaller than this.
const THREAD_DESCRIPTOR_BYTES: u64 = 2304;

impl Jvm {
    /// `None` while the JVM is still generating its interpreter, or if its tables are not as expected.
    pub fn layout(&self) -> Option<Layout> {
        // The first thread is listed only once all code has its final place.
        let thread = self.java_threads().next()?;
        let offset = |names: &[&str]| self.structs.offset(names).map(|offset| offset as u32);
        let size = |name| self.structs.size(name).map(|size| size as u32);
        let (heaps, segment_shift) = self.code_heaps()?;
        let queue = self.static_pointer("AbstractInterpreter::_code")?;
        let interpreter_start = self.pointer(queue, &["StubQueue::_stub_buffer"])?;
        let has_entry_address = offset(&["nmethod::_verified_entry_point"]).is_some();
        let anchor =
            ["sp", "pc", "fp"].map(|field| offset(&[&format!("JavaFrameAnchor::_last_Java_{field}")]));
        let name_index = offset(&["ConstMethod::_name_index"])?;
        if anchor != [0, 8, 16].map(Some)
            || offset(&["ConstMethod::_signature_index"]) != name_index.checked_add(2)
        {
            return None;
        }
        Some(Layout {
            heaps,
            interpreter_start,
            interpreter_end: interpreter_start
                .wrapping_add_signed(self.integer(queue, "StubQueue::_buffer_limit")?),
            call_stub_return: self.static_pointer("StubRoutines::_call_stub_return_address")?,
            // All but the reference count.
            symbol_mask: !0xffffu64
                .wrapping_shl(8 * offset(&["Symbol::_refcount", "Symbol::_hash_and_refcount"])?),
            segment_shift,
            block_header: size("HeapBlock")?,
            blob_name: offset(&["CodeBlob::_name"])?,
            blob_frame_size: offset(&["CodeBlob::_frame_size"])?,
            blob_code_offset: if has_entry_address { 0 } else { offset(&["CodeBlob::_code_offset"])? },
            verified_entry: offset(&["nmethod::_verified_entry_point", "nmethod::_verified_entry_offset"])?,
            compile_id: offset(&["nmethod::_compile_id"])?,
            stub_offset: offset(&["nmethod::_stub_offset"])?,
            original_pc_offset: offset(&["nmethod::_orig_pc_offset"])?,
            upcall_frame_data: offset(&["UpcallStub::_frame_data_offset"]).unwrap_or(0),
            thread_slot: self.thread_slot(thread).unwrap_or(0),
            stack_base: offset(&["JavaThread::_stack_base", "Thread::_stack_base"])?,
            stack_size: offset(&["JavaThread::_stack_size", "Thread::_stack_size"])?,
            thread_state: offset(&["JavaThread::_thread_state"])?,
            in_java: self.structs.constant("_thread_in_Java")? as u32,
            thread_anchor: offset(&["JavaThread::_anchor"])?,
            wrapper_anchor: offset(&["JavaCallWrapper::_anchor"])?,
            const_method: offset(&["Method::_constMethod"])?,
            constants: offset(&["ConstMethod::_constants"])?,
            code_size: offset(&["ConstMethod::_code_size"])?,
            name_index,
            bytecode: size("ConstMethod")?,
            pool_holder: offset(&["ConstantPool::_pool_holder"])?,
            class_name: offset(&["Klass::_name"])?,
            // JDK 9 put the class's mirror into the frame, and began to list these constants.
            bytecode_pointer: 8 * if self
                .structs
                .constant("frame::interpreter_frame_last_sp_offset")
                .is_some()
            {
                8
            } else {
                7
            },
            padding: 0,
        })
    }

    /// With the logarithm of their segment size.
    fn code_heaps(&self) -> Option<([CodeHeap; MAX_HEAPS], u32)> {
        let addresses = match self.static_pointer("CodeCache::_heap") {
            Some(only) => vec![only],
            None => {
                let list = self.static_pointer("CodeCache::_heaps")?;
                let count: u32 =
                    self.field(list, &["GrowableArrayBase::_len", "GenericGrowableArray::_len"])?;
                let items = self.pointer(list, &["GrowableArray<int>::_data"])?;
                self.memory.pointers(items, count.into()).take(MAX_HEAPS).collect()
            }
        };
        let mut heaps = [CodeHeap::default(); MAX_HEAPS];
        for (heap, &address) in heaps.iter_mut().zip(&addresses) {
            let bound =
                |space, bound| self.pointer(address.wrapping_add(self.structs.offset(&[space])?), &[bound]);
            *heap = CodeHeap {
                start: bound("CodeHeap::_memory", "VirtualSpace::_low_boundary")?,
                end: bound("CodeHeap::_memory", "VirtualSpace::_high_boundary")?,
                segment_map: bound("CodeHeap::_segmap", "VirtualSpace::_low_boundary")?,
            };
        }
        Some((heaps, self.field(*addresses.first()?, &["CodeHeap::_log2_segment_size"])?))
    }

    /// HotSpot keeps each thread's pointer under a pthread key. A `pthread_t` is the thread's TLS base.
    fn thread_slot(&self, thread: u64) -> Option<u32> {
        let descriptor = self.pointer(self.os_thread(thread)?, &["OSThread::_pthread_id"])?;
        // The descriptor holds the start routine's argument as well, but only further on.
        let slot =
            self.memory.pointers(descriptor, THREAD_DESCRIPTOR_BYTES / 8).position(|word| word == thread)?;
        Some(slot as u32 * 8)
    }
}
