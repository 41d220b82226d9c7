//! Tells the JVM's threads from all others, and keeps a record of each.

use crate::maps::{Run, SLOTS, config};
use aya_ebpf::{
    bindings::{BPF_NOEXIST, bpf_pidns_info},
    helpers::{
        bpf_get_current_pid_tgid, bpf_get_current_task, bpf_get_ns_current_pid_tgid, bpf_probe_read_kernel,
    },
    macros::map,
    maps::HashMap,
};
use core::sync::atomic::Ordering::SeqCst;
use probe_common::{
    kernel::{Loss, MAX_THREADS, Thread},
    shadow::Frames,
    slots,
    tree::Position,
};

#[map]
pub static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(MAX_THREADS, 0);

/// All zero. A value this large is better copied from a map than built on the stack.
#[map]
static BLANK_THREAD: aya_ebpf::maps::Array<Thread> = aya_ebpf::maps::Array::with_max_entries(1, 0);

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
        let thread = self.thread(ids as u32, Task::current)?;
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
        self.thread(task.field(config!(task.pid)), || task)
    }

    #[inline(always)]
    fn thread(&self, tid: u32, task: impl FnOnce() -> Task) -> Option<&'static mut Thread> {
        // SAFETY: only programs running for this thread, on its CPU, use or remove its entry.
        let lookup = || THREADS.get_ptr_mut(tid).map(|thread| unsafe { &mut *thread });
        lookup().or_else(|| {
            let is_new = THREADS.insert(tid, BLANK_THREAD.get(0)?, BPF_NOEXIST.into()).is_ok();
            let Some(thread) = lookup() else {
                self.lose(Loss::ThreadTableFull, 1);
                return None;
            };
            if is_new {
                thread.serial = self.0.threads.fetch_add(1, SeqCst);
                thread.tid = tid;
                thread.first_runtime_ns = task().runtime_ns();
                thread.runtime_ns = thread.first_runtime_ns;
                thread.first_seen_ns = now_ns();
            }
            Some(thread)
        })
    }

    #[inline(always)]
    pub fn position(&self, thread: &Thread) -> Position {
        if config!(weaving) == 0 {
            return thread.stack.position(self);
        }
        let owner = slots::os_thread(thread.inner_tid);
        slots::choices(owner)
            .find_map(|index| SLOTS.get(index).filter(|slot| slot.owner() == owner))
            .and_then(|slot| SLOTS.get(slot.running.get().wrapping_sub(1)))
            .map_or_else(Position::default, |slot| slot.position())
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
