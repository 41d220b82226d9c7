//! Tells the JVM's threads from all others, and keeps a record of each.

use crate::maps::{self, Run, config};
use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, bpf_pidns_info},
    helpers::{
        bpf_get_current_pid_tgid, bpf_get_current_task, bpf_get_ns_current_pid_tgid, bpf_probe_read_kernel,
    },
    macros::map,
    maps::Array,
};
use core::sync::atomic::Ordering::SeqCst;
use probe_common::{
    kernel::{Loss, Thread, ThreadEntry},
    shadow::Frames,
    slots::{self, SLOTS},
    tree::{Position, peek},
};

/// Open addressing, as a hash map's lookup would be a fifth of the method probes' cost.
#[map]
static THREADS: Array<ThreadEntry> = Array::with_max_entries(SLOTS, BPF_F_MMAPABLE);

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn field<T: Default>(self, offset: u32) -> T {
        // SAFETY: the kernel checks the address, and only integers are read.
        unsafe { bpf_probe_read_kernel(self.0.wrapping_add(offset.into()) as *const T) }.unwrap_or_default()
    }

    #[inline(always)]
    pub fn runtime_ns(self) -> u64 {
        self.field(config!(task.runtime))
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
        let ids = bpf_get_current_pid_tgid();
        let tgid = (ids >> 32) as u32;
        // The loader may itself be in a pid namespace, and then cannot know the kernel's number.
        if self.0.tgid.get() == 0 && inner_ids()?.tgid == config!(inner_pid) {
            self.0.tgid.set(tgid);
        }
        if tgid != self.0.tgid.get() || tgid == 0 {
            return None;
        }
        let thread = self.thread(ids as u32, None)?;
        if thread.inner_tid == 0 {
            thread.inner_tid = inner_ids().map_or(0, |ids| ids.pid);
        }
        Some(thread)
    }

    /// The record of `task`, if it is the JVM's.
    #[inline(always)]
    pub fn thread_of(&self, task: Task) -> Option<&'static mut Thread> {
        let tgid: u32 = task.field(config!(task.tgid));
        if tgid != self.0.tgid.get() || tgid == 0 {
            return None;
        }
        self.thread(task.field(config!(task.pid)), Some(task))
    }

    /// `task` is `None` for the current one.
    #[inline(always)]
    fn thread(&self, tid: u32, task: Option<Task>) -> Option<&'static mut Thread> {
        let entry = entry_of(tid).or_else(|| {
            let is_claimed =
                |entry: &&ThreadEntry| entry.owner.compare_exchange(0, tid, SeqCst, SeqCst).is_ok();
            let Some(entry) =
                slots::choices(tid.into()).find_map(|index| THREADS.get(index).filter(is_claimed))
            else {
                self.lose(Loss::ThreadTableFull, 1);
                return None;
            };
            let (serial, runtime_ns) =
                (self.0.threads.fetch_add(1, SeqCst), task.unwrap_or(Task::current()).runtime_ns());
            let first_seen_ns = now_ns();
            entry.thread.set(Thread {
                serial,
                tid,
                first_runtime_ns: runtime_ns,
                runtime_ns,
                first_seen_ns,
                ..Thread::default()
            });
            Some(entry)
        })?;
        // SAFETY: only programs that run for this thread, on its CPU, use its entry.
        Some(unsafe { &mut *entry.thread.as_ptr() })
    }

    #[inline(always)]
    pub fn position(&self, thread: &Thread) -> Position {
        if config!(weaving) == 0 {
            return thread.stack.position(self);
        }
        let owner = slots::os_thread(thread.inner_tid);
        slots::choices(owner)
            .find_map(|index| maps::SLOTS.get(index).filter(|slot| slot.owner() == owner))
            .and_then(|slot| maps::SLOTS.get(slot.running.get().wrapping_sub(1)))
            .map_or_else(Position::default, |slot| slot.position())
    }
}

#[inline(always)]
fn entry_of(tid: u32) -> Option<&'static ThreadEntry> {
    slots::choices(tid.into()).find_map(|index| THREADS.get(index).filter(|entry| peek(&entry.owner) == tid))
}

#[inline(always)]
pub fn forget(thread: &Thread) {
    if let Some(entry) = entry_of(thread.tid) {
        entry.owner.swap(0, SeqCst);
    }
}

/// Records what the scheduler knows of the current thread.
#[inline(always)]
pub fn refresh(thread: &mut Thread) {
    thread.runtime_ns = Task::current().runtime_ns();
    thread.seen_ns = now_ns();
    // SAFETY: `comm` is writable for the size given.
    unsafe { aya_ebpf::helpers::generated::bpf_get_current_comm(thread.comm.as_mut_ptr().cast(), 16) };
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { aya_ebpf::helpers::bpf_ktime_get_ns() }
}
