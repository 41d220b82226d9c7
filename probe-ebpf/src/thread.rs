//! Tells the JVM's threads from all others, and keeps a record of each.

use crate::maps::{self, Run, config};
use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, bpf_pidns_info, pt_regs},
    helpers::{
        bpf_get_current_task_btf, bpf_get_ns_current_pid_tgid, bpf_probe_read_kernel, bpf_task_pt_regs,
    },
    macros::map,
    maps::Array,
};
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
use probe_common::{
    kernel::{Loss, Thread, tag},
    shadow::Frames,
    slots::{self, SLOTS, Slot},
    tree::Position,
};

/// The tid of each entry, or 0. Open addressing, as a hash map's lookup would be a fifth of the method probes' cost.
#[map]
static OWNERS: Array<AtomicU64> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// A free entry is all zeros.
#[map]
static THREADS: Array<Thread> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The size of `struct upid`.
const NUMBER_BYTES: u32 = 16;

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn field<T: Default>(self, offset: u32) -> T {
        // SAFETY: the kernel checks the address, and only integers are read.
        unsafe { bpf_probe_read_kernel(self.0.wrapping_add(offset.into()) as *const T) }.unwrap_or_default()
    }

    /// Its tid in its own pid namespace.
    #[inline(always)]
    fn inner_tid(self) -> u32 {
        let ids = Self(self.field(config!(task.ids)));
        let level: u32 = ids.field(config!(task.level));
        ids.field(config!(task.numbers).wrapping_add(level.wrapping_mul(NUMBER_BYTES)))
    }
}

/// The current task. The verifier knows its type, so its fields are read without a call.
#[derive(Clone, Copy)]
pub struct Current(*mut aya_ebpf::bindings::task_struct);

impl Current {
    #[inline(always)]
    pub fn get() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { bpf_get_current_task_btf() })
    }

    #[inline(always)]
    pub fn field<T: Copy>(self, offset: u32) -> T {
        // SAFETY: the verifier checks the offset, which is a constant to it, against the kernel's types.
        unsafe { self.0.wrapping_byte_add(offset as usize).cast::<T>().read_volatile() }
    }

    /// As they were when the thread last left user space.
    #[inline(always)]
    pub fn registers(self) -> &'static pt_regs {
        // SAFETY: they lie on the task's kernel stack, which outlives the program.
        unsafe { &*(bpf_task_pt_regs(self.0) as *const pt_regs) }
    }
}

/// The current task's ids in the JVM's pid namespace, if it lives there.
#[inline(always)]
fn inner_ids() -> Option<bpf_pidns_info> {
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    let (device, inode) = (config!(namespace_device), config!(namespace_inode));
    // SAFETY: `ids` is writable for the size given.
    let status = unsafe { bpf_get_ns_current_pid_tgid(device, inode, &mut ids, size_of_val(&ids) as u32) };
    (status == 0).then_some(ids)
}

impl Run {
    /// The record of the current thread, if it is the JVM's.
    #[inline(always)]
    pub fn current_thread(&self) -> Option<&'static mut Thread> {
        let current = Current::get();
        let tgid = current.field(config!(task.pid).wrapping_add(4));
        // The loader may itself be in a pid namespace, and then cannot know the kernel's number.
        if self.0.tgid.get() == 0 && inner_ids()?.tgid == config!(inner_pid) {
            self.0.tgid.set(tgid);
        }
        // SAFETY: the helper has no preconditions.
        let task = || Task(unsafe { aya_ebpf::helpers::bpf_get_current_task() });
        self.thread(tgid, current.field(config!(task.pid)), task)
    }

    /// The record of `task`, if it is the JVM's.
    #[inline(always)]
    pub fn thread_of(&self, task: Task) -> Option<&'static mut Thread> {
        let [tid, tgid]: [u32; 2] = task.field(config!(task.pid));
        self.thread(tgid, tid, || task)
    }

    #[inline(always)]
    fn thread(&self, tgid: u32, tid: u32, task: impl FnOnce() -> Task) -> Option<&'static mut Thread> {
        if tgid != self.0.tgid.get() || tgid == 0 {
            return None;
        }
        let first = tid & config!(thread_mask) as u32;
        entry(if is_owner(first, tid) { first } else { find_or_add(*self, tid, task()) })
    }

    /// The slot of the Java thread that this OS thread is running.
    #[inline(always)]
    pub fn slot(&self, thread: &Thread) -> Option<&'static Slot> {
        maps::SLOTS.get(maps::SLOTS.get(carrier_of(thread.inner_tid))?.running.get().wrapping_sub(1))
    }

    /// The same with its index, if that is a virtual thread.
    #[inline(always)]
    pub fn virtual_slot(&self, thread: &Thread) -> Option<(u32, &'static Slot)> {
        let carrier = maps::SLOTS.get(carrier_of(thread.inner_tid))?;
        let index =
            Some(carrier.running.get()).filter(|&running| running != carrier.resting.get())?.wrapping_sub(1);
        Some((index, maps::SLOTS.get(index)?))
    }

    #[inline(always)]
    pub fn position(&self, thread: &Thread) -> Position {
        match (config!(weaving), config!(probing)) {
            (0, 0) => Position::default(),
            (0, _) => thread.stack.position(self),
            _ => self.slot(thread).map_or_else(Position::default, Slot::position),
        }
    }
}

// These three give `SLOTS` for none. They stay out of line, so that the verifier's paths through them soon join.

#[inline(never)]
fn carrier_of(tid: u32) -> u32 {
    let owner = slots::os_thread(tid);
    let is_found = |&index: &u32| maps::SLOTS.get(index).is_some_and(|slot| slot.owner() == owner);
    slots::choices(owner).find(is_found).unwrap_or(SLOTS)
}

#[inline(never)]
fn index_of(tid: u32) -> u32 {
    choices(tid).find(|&index| is_owner(index, tid)).unwrap_or(SLOTS)
}

#[inline(never)]
fn find_or_add(run: Run, tid: u32, task: Task) -> u32 {
    if let index @ ..SLOTS = index_of(tid) {
        return index;
    }
    // The waker of a thread may see it first at the same moment as it does itself.
    let is_claimed = |&index: &u32| {
        let claim = OWNERS.get(index).map(|owner| owner.compare_exchange(0, tid.into(), SeqCst, SeqCst));
        claim.is_some_and(|claim| claim.err().is_none_or(|owner| owner == tid.into()))
    };
    let index = choices(tid).find(is_claimed).unwrap_or(SLOTS);
    let Some(thread) = entry(index) else {
        run.lose(Loss::ThreadTableFull, 1);
        return SLOTS;
    };
    (thread.tag, thread.serial, thread.tid) = (tag::THREAD_ENDED, run.0.threads.fetch_add(1, SeqCst), tid);
    (thread.first_runtime_ns, thread.first_seen_ns) = (task.field(config!(task.runtime)), now_ns());
    (thread.runtime_ns, thread.inner_tid) = (thread.first_runtime_ns, task.inner_tid());
    (thread.wait.tag, thread.wait.thread) = (tag::WAIT, thread.inner_tid);
    index
}

#[inline(always)]
fn choices(tid: u32) -> impl Iterator<Item = u32> {
    slots::choices(tid.into()).map(|index| index & config!(thread_mask) as u32)
}

#[inline(always)]
fn is_owner(index: u32, tid: u32) -> bool {
    // SAFETY: an aligned word of a map; see `Shared` for why it is volatile.
    OWNERS.get(index).is_some_and(|owner| unsafe { owner.as_ptr().read_volatile() } == tid.into())
}

#[inline(always)]
fn entry(index: u32) -> Option<&'static mut Thread> {
    // SAFETY: a thread's entry is written on its own CPU, or by its waker while it sleeps. Any bytes are valid.
    THREADS.get_ptr_mut(index).map(|thread| unsafe { &mut *thread })
}

/// `tid` is the kernel's number for a thread that has been seen.
#[inline(always)]
pub fn known_thread(tid: u32) -> Option<&'static mut Thread> {
    entry(if tid == 0 { SLOTS } else { index_of(tid) })
}

#[inline(always)]
pub fn forget(thread: &mut Thread) {
    let index = index_of(thread.tid);
    clear(thread);
    if let Some(owner) = OWNERS.get(index) {
        owner.swap(0, SeqCst);
    }
}

/// A word at a time, where the compiler would call a `memset` that takes a byte at a time.
#[inline(always)]
pub fn clear<T: zerocopy::FromZeros>(value: &mut T) {
    for word in 0..size_of::<T>() / 8 {
        // SAFETY: the word lies within the value, for which zeros are valid.
        unsafe { core::ptr::from_mut(value).cast::<u64>().add(word).write_volatile(0) };
    }
}

/// Records what the scheduler knows of the current thread.
#[inline(always)]
pub fn refresh(thread: &mut Thread, now_ns: u64) {
    (thread.runtime_ns, thread.seen_ns) = (Current::get().field(config!(task.runtime)), now_ns);
    if thread.comm[0] == 0 {
        // SAFETY: `comm` is writable for the size given.
        unsafe { aya_ebpf::helpers::generated::bpf_get_current_comm(thread.comm.as_mut_ptr().cast(), 16) };
    }
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { aya_ebpf::helpers::bpf_ktime_get_ns() }
}
