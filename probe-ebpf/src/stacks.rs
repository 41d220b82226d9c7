//! Walks the current thread's stack, for any program, and counts equal stacks in a map.

use crate::{
    maps::{QUIETLY, RECORDS, Run, config, volatile},
    thread::{Current, clear, now_ns},
};
use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    helpers::{
        bpf_get_smp_processor_id, bpf_get_stack, bpf_loop,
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
    kernel::{Loss, STACK_SLOTS, StackCount, StackHeader, Tally, Thread, WALKERS, tag},
    shadow::Frames,
    tree::opaque,
    walk::{Frame, Layout, MAX_FRAMES, MAX_STEPS, Memory, Registers, Walk, kind, mix},
};

const KERNEL_FRAMES: usize = 48;
/// One that seems to take longer was preempted.
const LONGEST_WALK_NS: u64 = 200_000;

/// Programs that can interrupt each other need a place each.
#[derive(Clone, Copy)]
pub enum Context {
    Interrupt,
    Task,
}

#[repr(C)]
struct Scratch {
    /// A program in task context can be preempted by another thread's.
    is_busy: AtomicU32,
    index: u32,
    began_ns: u64,
    hash: u64,
    kernel: [u64; KERNEL_FRAMES],
    walk: Walk,
}

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(WALKERS, 0);
#[map]
pub static LAYOUT: Array<Layout> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// A cache for each CPU and context. A stack goes to the loader when it enters, and its count when it leaves.
#[map]
static STACKS: Array<StackCount> = Array::with_max_entries(1, BPF_F_MMAPABLE);

pub struct UserMemory;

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

/// Whose stack to walk.
#[derive(Clone, Copy)]
pub struct Start {
    /// If not 0, from this thread's last Java frame.
    pub java_thread: u64,
    /// Whether the current thread's registers will do otherwise.
    pub is_current: bool,
}

/// Calls `body` until it returns 1, or `times` times. The verifier checks it only once.
#[inline(always)]
pub fn repeat<T>(times: u32, body: extern "C" fn(u64, &mut &mut T) -> u64, mut subject: &mut T) {
    // SAFETY: the callback gets the pointer that is passed here, while this frame lives.
    unsafe { bpf_loop(times, body as *mut c_void, (&raw mut subject).cast(), 0) };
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
    /// Adds `tally` to the current stack, for the purpose that `describe` sets. Returns its hash, or 0 if it was lost.
    /// In interrupt context, `program` is the program's context, and the kernel's frames are included.
    #[inline(always)]
    pub fn count_stack(
        &self,
        context: Context,
        program: *mut c_void,
        thread: &Thread,
        describe: impl FnOnce(&mut StackHeader),
        tally: Tally,
    ) -> u64 {
        let prepare = |scratch: &mut Scratch| {
            scratch.walk.record.header.thread = thread.inner_tid;
            describe(&mut scratch.walk.record.header);
            if matches!(context, Context::Interrupt) {
                let (buffer, size) =
                    (scratch.kernel.as_mut_ptr().cast(), size_of_val(&scratch.kernel) as u32);
                // SAFETY: the context is the program's own, and the buffer is writable for the size given.
                let bytes = unsafe { bpf_get_stack(program, buffer, size, 0) };
                repeat(bytes.max(0) as u32 / 8, add_kernel_frame, scratch);
            }
        };
        self.walk(context, Start { java_thread: 0, is_current: true }, prepare, tally)
    }

    /// The hash by which a record can refer to a stack, or 0.
    #[inline(always)]
    pub fn event_stack(&self, start: Start, purpose: u32) -> u64 {
        self.walk(
            Context::Interrupt,
            start,
            |scratch| scratch.walk.record.header.purpose = purpose,
            Tally::ONE,
        )
    }

    #[inline(always)]
    fn walk(&self, context: Context, start: Start, prepare: impl FnOnce(&mut Scratch), tally: Tally) -> u64 {
        let Some(scratch) = (match context {
            Context::Interrupt => claim(0),
            Context::Task => (1..WALKERS).find_map(claim),
        }) else {
            return 0;
        };
        clear(&mut scratch.walk.record.header);
        scratch.began_ns = now_ns();
        prepare(scratch);
        let hash = begin(scratch, start).and_then(|()| {
            repeat(MAX_STEPS, step, scratch);
            self.count(scratch, tally)
        });
        self.0.cost_ns.fetch_add(now_ns().wrapping_sub(scratch.began_ns).min(LONGEST_WALK_NS), SeqCst);
        scratch.is_busy.swap(0, SeqCst);
        hash.unwrap_or(0)
    }

    #[inline(always)]
    fn count(&self, scratch: &mut Scratch, tally: Tally) -> Option<u64> {
        let header = &scratch.walk.record.header;
        let place = u64::from(header.position.node.0) << 32 | u64::from(header.position.cut_at.0);
        let subject =
            [header.thread.into(), place, header.callee as u64, header.class.0, header.outcome.into()];
        scratch.hash = subject.into_iter().fold(u64::from(header.purpose) + 1, mix);
        repeat(header.frames, hash_frame, scratch);
        // SAFETY: the helper has no preconditions.
        let cache = unsafe { bpf_get_smp_processor_id() } * WALKERS + volatile(&scratch.index);
        let slot = cache * STACK_SLOTS + (scratch.hash >> 32) as u32 % STACK_SLOTS;
        let entry = STACKS.get(slot)?;
        if entry.hash.get() == scratch.hash {
            entry.tally.set(entry.tally.get().combine(tally, u64::wrapping_add));
            return Some(scratch.hash);
        }
        let record = &mut scratch.walk.record;
        let header = &mut record.header;
        (header.tag, header.slot, header.hash, header.evicted) =
            (tag::STACK, slot, scratch.hash, entry.tally.get());
        let size =
            size_of::<StackHeader>() + opaque(header.frames as usize).min(MAX_FRAMES) * size_of::<Frame>();
        let ring = (&raw const RECORDS).cast_mut().cast();
        // SAFETY: `size` is within the record.
        if unsafe { bpf_ringbuf_output(ring, (&raw mut *record).cast(), size as u64, QUIETLY) } != 0 {
            self.lose(Loss::RingFull, 1);
            return None;
        }
        entry.hash.set(scratch.hash);
        entry.tally.set(tally);
        Some(scratch.hash)
    }
}

#[inline(always)]
fn claim(index: u32) -> Option<&'static mut Scratch> {
    // SAFETY: the flag gives this program the entry to itself.
    let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(index)? };
    scratch.index = index;
    (scratch.is_busy.swap(1, SeqCst) == 0).then_some(scratch)
}

#[inline(always)]
fn begin(scratch: &mut Scratch, Start { java_thread, is_current }: Start) -> Option<()> {
    let layout = LAYOUT.get(0)?;
    if java_thread != 0 && scratch.walk.start_at_anchor(layout, &UserMemory, java_thread).is_some() {
        return Some(());
    }
    let current = is_current.then(Current::get)?;
    let user = current.registers();
    let [pc, sp, fp, rax, rbx, r13, r15] = [
        volatile(&user.rip),
        volatile(&user.rsp),
        volatile(&user.rbp),
        volatile(&user.rax),
        volatile(&user.rbx),
        volatile(&user.r13),
        volatile(&user.r15),
    ];
    let registers = Registers { pc, sp, fp, rax, rbx, r13, r15, tls: current.field(config!(task.tls)) };
    scratch.walk.start(layout, &UserMemory, &registers);
    Some(())
}
