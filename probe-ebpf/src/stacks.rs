//! Walks the current thread's stack, for any program, and counts equal stacks in a map.

use crate::maps::{QUIETLY, RECORDS, Run};
use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, pt_regs},
    helpers::{
        bpf_get_current_task_btf, bpf_get_smp_processor_id, bpf_get_stack, bpf_loop, bpf_probe_read_kernel,
        bpf_task_pt_regs,
        generated::{bpf_probe_read_user, bpf_ringbuf_output},
    },
    macros::map,
    maps::{Array, PerCpuArray},
};
use core::{
    ffi::c_void,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};
use probe_common::{
    kernel::{Loss, STACK_SLOTS, StackCount, StackHeader, Thread, tag},
    shadow::Frames,
    tree::{Key, Position, opaque},
    walk::{Frame, Layout, MAX_FRAMES, MAX_STEPS, Memory, Registers, Walk, kind, mix},
};

const KERNEL_FRAMES: usize = 48;

/// Programs that can interrupt each other need a place each.
#[derive(Clone, Copy)]
pub enum Context {
    Interrupt = 0,
    Task = 1,
}

#[repr(C)]
struct Scratch {
    /// A program in task context can be preempted by another thread's.
    is_busy: AtomicU32,
    hash: u64,
    kernel: [u64; KERNEL_FRAMES],
    walk: Walk,
}

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(2, 0);
#[map]
static LAYOUT: Array<Layout> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// A cache for each CPU and context. A stack goes to the loader when it enters, and its count when it leaves.
#[map]
static STACKS: Array<StackCount> = Array::with_max_entries(1, BPF_F_MMAPABLE);

struct UserMemory;

impl Memory for UserMemory {
    #[inline(always)]
    fn fill(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        // SAFETY: `bytes` is writable for its length, and the kernel checks the source.
        let status = unsafe {
            bpf_probe_read_user(bytes.as_mut_ptr().cast(), bytes.len() as u32, address as *const _)
        };
        (status == 0).then_some(())
    }
}

/// The thread's registers when it last left user space.
#[inline(always)]
pub fn user_registers() -> Option<pt_regs> {
    // SAFETY: the kernel checks the read.
    unsafe { bpf_probe_read_kernel(bpf_task_pt_regs(bpf_get_current_task_btf()) as *const pt_regs) }.ok()
}

/// Calls `body` until it returns 1, or `times` times. The verifier checks it only once.
#[inline(always)]
fn repeat(times: u32, body: extern "C" fn(u64, &mut &mut Scratch) -> u64, mut scratch: &mut Scratch) {
    // SAFETY: the callback gets the pointer that is passed here, while this frame lives.
    unsafe { bpf_loop(times, body as *mut c_void, (&raw mut scratch).cast(), 0) };
}

extern "C" fn add_kernel_frame(index: u64, scratch: &mut &mut Scratch) -> u64 {
    let address = scratch.kernel.get(opaque(index as usize));
    address.is_none_or(|&address| scratch.walk.push(Frame::new(kind::KERNEL, address, 0, 0)).is_err()).into()
}

extern "C" fn step(_: u64, scratch: &mut &mut Scratch) -> u64 {
    LAYOUT.get(0).is_none_or(|layout| !scratch.walk.step(layout, &UserMemory)).into()
}

extern "C" fn hash_frame(index: u64, scratch: &mut &mut Scratch) -> u64 {
    let Some(frame) = scratch.walk.record.frames.get(opaque(index as usize)) else { return 1 };
    scratch.hash = frame.hash(scratch.hash);
    0
}

impl Run {
    /// Counts the current stack once, as a CPU sample if `callee` is 0 and otherwise as a call of that method.
    /// In interrupt context, `program` is the program's context, and the kernel's frames are included.
    #[inline(always)]
    pub fn count_stack(
        &self,
        context: Context,
        program: *mut c_void,
        thread: &Thread,
        position: Position,
        callee: Key,
    ) -> Option<()> {
        // SAFETY: the flag below gives this program the entry to itself.
        let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(context as u32)? };
        if scratch.is_busy.swap(1, SeqCst) != 0 {
            return None;
        }
        scratch.walk.record.header = StackHeader {
            tag: tag::STACK,
            thread: thread.inner_tid,
            position,
            callee,
            purpose: (callee != 0).into(),
            ..StackHeader::default()
        };
        if matches!(context, Context::Interrupt) {
            // SAFETY: the context is the program's own, and the buffer is writable for the size given.
            let bytes = unsafe {
                bpf_get_stack(
                    program,
                    scratch.kernel.as_mut_ptr().cast(),
                    size_of_val(&scratch.kernel) as u32,
                    0,
                )
            };
            repeat(bytes.max(0) as u32 / 8, add_kernel_frame, scratch);
        }
        let counted = walk(scratch).and_then(|()| self.count(context, scratch));
        scratch.is_busy.swap(0, SeqCst);
        counted
    }

    #[inline(always)]
    fn count(&self, context: Context, scratch: &mut Scratch) -> Option<()> {
        let header = scratch.walk.record.header;
        let place = u64::from(header.position.node.0) << 32 | u64::from(header.position.cut_at.0);
        scratch.hash =
            mix(mix(mix(header.thread.into(), place), header.callee as u64), header.outcome.into());
        repeat(header.frames, hash_frame, scratch);

        // SAFETY: the helper has no preconditions.
        let cache = unsafe { bpf_get_smp_processor_id() } * 2 + context as u32;
        let slot = cache * STACK_SLOTS + (scratch.hash >> 32) as u32 % STACK_SLOTS;
        let entry = STACKS.get(slot)?;
        if entry.hash.get() == scratch.hash {
            entry.count.add(1);
            return Some(());
        }
        let record = &mut scratch.walk.record;
        (record.header.slot, record.header.evicted, record.header.hash) =
            (slot, entry.count.get(), scratch.hash);
        let size =
            size_of::<StackHeader>() + opaque(header.frames as usize).min(MAX_FRAMES) * size_of::<Frame>();
        // SAFETY: `size` is within the record.
        if unsafe {
            bpf_ringbuf_output(
                (&raw const RECORDS).cast_mut().cast(),
                (&raw mut *record).cast(),
                size as u64,
                QUIETLY,
            )
        } != 0
        {
            self.lose(Loss::RingFull, 1);
            return None;
        }
        entry.hash.set(scratch.hash);
        entry.count.set(1);
        Some(())
    }
}

#[inline(always)]
fn walk(scratch: &mut Scratch) -> Option<()> {
    let user = user_registers()?;
    let tls = crate::thread::Task::current().field(crate::maps::config!(task.tls));
    let registers = Registers {
        pc: user.rip,
        sp: user.rsp,
        fp: user.rbp,
        rax: user.rax,
        rbx: user.rbx,
        r13: user.r13,
        r15: user.r15,
        tls,
    };
    scratch.walk.start(LAYOUT.get(0)?, &UserMemory, &registers);
    repeat(MAX_STEPS, step, scratch);
    Some(())
}
