//! What each sleep is for, and who ends it.
//!
//! All this comes from the scheduler and from the JVM's memory, so a lock costs no trap. Every wait is timed.
//! Stacks are walked for a sample: some as they begin and, the longer the likelier, as a lock is handed over.

use crate::{
    maps::{HEAP, Run, config, volatile},
    safepoints, slow,
    stacks::{LAYOUT, UserMemory},
    thread::{Current, Task, clear},
};
use aya_ebpf::{
    helpers::bpf_get_prandom_u32,
    macros::{map, uprobe},
    maps::PerCpuArray,
    programs::ProbeContext,
};
use probe_common::{
    events::state,
    heap::{Awaited, uncolored},
    kernel::{Loss, Thread},
    meter::{CERTAIN, Meter, either},
    shadow::Frames,
    walk::Memory,
};

const FUTEX: u64 = 202;
/// The operation and value with which glibc sleeps for a mutex.
const WAIT_PRIVATE: u8 = 128;
const CONTENDED: u32 = 2;
/// A thread parks on one of two neighbouring words of its own.
const CONDITION_BYTES: u64 = 8;
/// A thread that has not slept for this long must not be crowded out by those that do all the time.
const SELDOM_NS: u64 = 50_000_000;
/// A thread that looks at its monitor and goes back to sleep takes less.
const GLANCE_NS: u64 = 1_000_000;

/// A meter, the waits a second up to which all are walked, and the walks a second beyond that; on each CPU.
#[derive(Clone, Copy)]
struct Budget(u32, u64, u64);

const LOCKS: Budget = Budget(0, 400, 25);
const LONG_LOCKS: Budget = Budget(1, 0, 50);
const SELDOM: Budget = Budget(2, 100, 25);
const OFTEN: Budget = Budget(3, 30, 15);
const IN_TIMED_CALLS: Budget = Budget(4, 2000, 1000);

#[map]
static METERS: PerCpuArray<Meter> = PerCpuArray::with_max_entries(5, 0);

/// The chance, and whether it came true.
#[inline(always)]
fn draw(Budget(meter, whole, budget): Budget, size: u64, now: u64) -> (u32, bool) {
    // SAFETY: interrupts are off in the programs that use this CPU's meters.
    let chance =
        METERS.get_ptr_mut(meter).map_or(0, |meter| unsafe { &mut *meter }.chance(now, size, whole, budget));
    // SAFETY: the helper has no preconditions.
    (chance, unsafe { bpf_get_prandom_u32() } % CERTAIN < chance)
}

/// The current thread leaves the CPU. Returns whether to walk its stack.
#[inline(never)]
pub fn leave(run: Run, thread: &mut Thread, is_asleep: bool, now: u64) -> bool {
    let (current, is_timed) = (Current::get(), slow::is_in_call(thread));
    let registers = current.registers();
    let (system_call, address) = (volatile(&registers.orig_rax), volatile(&registers.rdi));
    let in_safepoints_ns = safepoints::clock(run, now);
    if core::mem::replace(&mut thread.sleep.in_safepoints_ns, in_safepoints_ns) != in_safepoints_ns {
        // A collection may have put another object in the blocker's place.
        thread.sleep.parker = 0;
    }
    let (was_open, monitor) = (thread.wait.activity.state != state::RUNNING, thread.sleep.monitor);
    let mut found = state::OTHER;
    thread.sleep.futex = if system_call == FUTEX { address } else { 0 };
    // On its way out of a wait, a thread may sleep once more, for a mutex of HotSpot's own.
    let is_mutex =
        volatile(&registers.rsi) as u8 == WAIT_PRIVATE && volatile(&registers.rdx) as u32 == CONTENDED;
    if was_open || (is_asleep && system_call == FUTEX && !is_mutex) {
        found = if system_call == FUTEX && address.abs_diff(thread.sleep.parker) < CONDITION_BYTES {
            same_blocker(thread)
        } else {
            state::OTHER
        };
        if found == state::OTHER {
            found = classify(thread, current.field(config!(task.tls)));
        }
    }

    if was_open {
        let is_same = monitor == thread.sleep.monitor || thread.wait.activity.state == state::UNKNOWN;
        if found == state::MONITOR && is_same && now.wrapping_sub(thread.wait.until_ns) < GLANCE_NS {
            return resume(thread);
        }
        close(run, thread);
    }
    thread.wait.activity.stack = 0;
    if !is_asleep {
        return is_timed && draw(IN_TIMED_CALLS, 1, now).1;
    }
    safepoints::note_sleep(run, thread, now);
    let activity = &mut thread.wait.activity;
    (activity.state, activity.system_call) = (found, (system_call as u32).wrapping_add(1));
    let budget = match now.wrapping_sub(core::mem::replace(&mut thread.sleep.began_ns, now)) {
        _ if is_timed => IN_TIMED_CALLS,
        _ if activity.is_lock() => LOCKS,
        SELDOM_NS.. => SELDOM,
        _ => OFTEN,
    };
    let (chance, is_sampled) = draw(budget, 1, now);
    (thread.wait.since_ns, thread.wait.chance, thread.wait.is_sampled) = (now, chance, is_sampled.into());
    if is_sampled {
        name_class(thread);
    }
    is_sampled
}

/// The wait for a monitor goes on. Returns whether it has no stack yet, and should have.
#[inline(always)]
fn resume(thread: &mut Thread) -> bool {
    let was_unknown = core::mem::replace(&mut thread.wait.activity.state, state::MONITOR) == state::UNKNOWN;
    if was_unknown {
        thread.away.add(state::MONITOR, thread.wait.blocked_ns);
        name_class(thread);
    }
    was_unknown
}

/// A pool's thread parks on the same object all day, which two reads can tell. Otherwise this gives `OTHER`.
#[inline(always)]
fn same_blocker(thread: &mut Thread) -> u32 {
    let sleep = &mut thread.sleep;
    let blocker = HEAP.get(0).and_then(|heap| {
        heap.reference(&UserMemory, uncolored(UserMemory.read(sleep.root)?), heap.park_blocker)
    });
    sleep.monitor = 0;
    if blocker == Some(sleep.blocker) { sleep.class_state as u32 } else { state::OTHER }
}

/// The state of a thread that sleeps on a futex. `tls` is its thread pointer, and the JVM's memory is current.
#[inline(never)]
fn classify(thread: &mut Thread, tls: u64) -> u32 {
    let mut find = || {
        let (heap, sleep) = (HEAP.get(0)?, &mut thread.sleep);
        let java_thread = UserMemory.field(tls, LAYOUT.get(0)?.thread_slot)?;
        if java_thread != sleep.java_thread {
            sleep.java_thread = 0;
            heap.thread_object(&UserMemory, java_thread)?;
            (sleep.java_thread, sleep.root) =
                (java_thread, heap.root(&UserMemory, java_thread, heap.thread_object)?);
        }
        Some(match heap.awaited(&UserMemory, java_thread)? {
            Awaited::Monitor(monitor) => (sleep.monitor = monitor, state::MONITOR).1,
            Awaited::Notification(monitor) => (sleep.monitor = monitor, state::IDLE).1,
            Awaited::Blocker(object) => {
                let class = heap.class_of(&UserMemory, object)?;
                if core::mem::replace(&mut sleep.class, class) != class {
                    sleep.class_state =
                        if heap.is_lock(&UserMemory, class) { state::PARK } else { state::IDLE }.into();
                }
                (sleep.monitor, sleep.blocker, sleep.parker) = (0, object, sleep.futex);
                sleep.class_state as u32
            }
        })
    };
    find().unwrap_or(state::OTHER)
}

#[inline(never)]
fn name_class(thread: &mut Thread) -> bool {
    let mut name = || {
        let heap = HEAP.get(0).filter(|_| thread.wait.activity.state != state::OTHER)?;
        let class = match thread.sleep.monitor {
            0 => thread.sleep.class,
            monitor => heap.class_of(&UserMemory, heap.monitor_object(&UserMemory, monitor)?)?,
        };
        thread.wait.activity.class = heap.name_of(&UserMemory, class)?;
        Some(())
    };
    name().is_some()
}

/// `task` has slept since before the run, and is being woken.
#[inline(always)]
pub fn find_asleep(run: Run, thread: &mut Thread, task: Task) {
    let is_ours = run.current_thread().is_some();
    thread.wait.activity.state =
        if is_ours { classify(thread, task.field(config!(task.tls))) } else { state::UNKNOWN };
    (thread.wait.since_ns, thread.wait.chance, thread.wait.is_sampled) = (thread.left_ns, CERTAIN, 1);
    if is_ours {
        name_class(thread);
    }
}

/// The current task wakes `thread`, which waits for a lock. Returns whether to walk the stacks of both.
#[inline(always)]
pub fn hand_over(run: Run, thread: &mut Thread, now: u64) -> bool {
    let registers = Current::get().registers();
    // A timer's interrupt may land on any thread, which has then not asked for this.
    let is_deliberate =
        volatile(&registers.orig_rax) == FUTEX && [0, volatile(&registers.rdi)].contains(&thread.sleep.futex);
    let Some(holder) = run.current_thread().filter(|_| is_deliberate) else { return false };
    let wait = &mut thread.wait;
    let (chance, is_sampled) = draw(LONG_LOCKS, now.wrapping_sub(wait.since_ns) >> 10, now);
    (wait.activity.holder, wait.chance) = (holder.inner_tid, either(wait.chance, chance));
    if is_sampled && core::mem::replace(&mut wait.is_sampled, 1) == 0 {
        name_class(thread);
    }
    thread.wait.is_sampled != 0
}

/// The thread has a CPU again.
#[inline(always)]
pub fn come_back(run: Run, thread: &mut Thread, blocked_ns: u64, queued_ns: u64, now: u64) -> u32 {
    let wait = &mut thread.wait;
    let in_safepoints_ns = safepoints::clock(run, now).wrapping_sub(thread.sleep.in_safepoints_ns);
    // No state of the JVM's tells this on every version, nor for a thread that waits for another's collection.
    // The one that asked also waits for the VM thread to get a CPU, however long that takes.
    let is_for_safepoint =
        in_safepoints_ns > blocked_ns / 10 * 9 || thread.stop.served_ns > thread.sleep.began_ns;
    let was_stopped = is_for_safepoint && thread.sleep.java_thread != 0 && thread.sleep.futex != 0;
    if was_stopped && wait.blocked_ns == 0 && wait.activity.state != state::RUNNING {
        wait.activity.state = state::SAFEPOINT;
    }
    (wait.blocked_ns, wait.until_ns) = (wait.blocked_ns.wrapping_add(blocked_ns), now);
    thread.away.add(wait.activity.state, blocked_ns);
    slow::note_absence(run, thread, blocked_ns, queued_ns, now);
    let activity = &thread.wait.activity;
    let may_go_on =
        activity.state == state::UNKNOWN || (activity.state == state::MONITOR && activity.holder == 0);
    if may_go_on { 0 } else { close(run, thread) }
}

#[inline(never)]
pub fn close(run: Run, thread: &mut Thread) -> u32 {
    let wait = &mut thread.wait;
    if wait.activity.is_lock() {
        thread.lock_waits = thread.lock_waits.wrapping_add(1);
        thread.lock_wait_ns = thread.lock_wait_ns.wrapping_add(wait.until_ns.wrapping_sub(wait.since_ns));
    } else if wait.activity.state == state::UNKNOWN {
        thread.away.add(state::OTHER, wait.blocked_ns);
    }
    if wait.is_sampled != 0 {
        run.emit(wait);
    }
    clear(&mut wait.activity);
    (wait.blocked_ns, wait.is_sampled) = (0, 0);
    0
}

/// A virtual thread that waits for a monitor leaves its carrier, so the scheduler never sees it sleep.
#[uprobe]
fn virtual_thread_wait(_: ProbeContext) -> u32 {
    Run::current().inspect(|run| run.lose(Loss::VirtualThreadWaits, 1));
    0
}
