//! The phases of each safepoint, who asked for it, and whom it waited for.

use crate::{
    maps::{Run, config},
    thread::{clear, known_thread, now_ns},
    usdt::{Arguments, is, read_user},
};
use aya_ebpf::{
    bindings::BPF_ANY,
    macros::{map, uprobe},
    maps::LruHashMap,
    programs::ProbeContext,
};
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use probe_common::{
    events::{Event, Safepoint},
    kernel::{Thread, tag},
};

/// `SafepointSynchronize::_synchronizing`.
const SYNCHRONIZING: u64 = 1;
/// Only a thread that arrives this long after the one before has its stack walked, so a crowd is not held up.
const STRAGGLER_NS: u64 = 30_000;

/// The tid that asked for each operation.
#[map]
static REQUESTS: LruHashMap<u64, u32> = LruHashMap::with_max_entries(1024, 0);

#[inline(always)]
fn current(run: Run) -> &'static mut Safepoint {
    // SAFETY: it is made of integers, and each is written by the VM thread alone or is right whoever writes last.
    unsafe { &mut *run.0.safepoint.as_ptr() }
}

#[inline(always)]
fn increment(counter: &mut u32) {
    // SAFETY: the word is aligned, and lives as long as its map.
    unsafe { AtomicU32::from_ptr(counter) }.fetch_add(1, SeqCst);
}

/// 0 for a variable that is missing.
#[inline(always)]
fn variable(address: u64) -> u32 {
    read_user(address, 4).unwrap_or(0) as u32
}

#[uprobe]
fn safepoint_event(context: ProbeContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    let Some(thread) = run.current_thread() else { return 0 };
    let (safepoint, now) = (current(run), now_ns());
    let operation = || Arguments::of(&context).and_then(|arguments| arguments.get(0)).unwrap_or(0);
    let is = is(&context);
    if is(Event::SafepointBegin) {
        clear(safepoint);
        (safepoint.tag, safepoint.coordinator, safepoint.begin_ns) = (tag::SAFEPOINT, thread.tid, now);
    } else if is(Event::OperationRequest) {
        (thread.wants_stack, thread.stop.stack) = (1, 0);
        let _ = REQUESTS.insert(operation(), thread.tid, BPF_ANY.into());
    } else if is(Event::OperationBegin) {
        begin_operation(safepoint, operation(), now);
    } else if safepoint.begin_ns == 0 {
        // It began before the run, or this is a handshake.
    } else if is(Event::Synchronized) {
        safepoint.synchronized_ns = now;
        safepoint.initially_running = variable(config!(safepoint.initially_running));
    } else if is(Event::OperationEnd) {
        safepoint.operated_ns = now;
    } else if is(Event::SafepointEnd) {
        end(run, safepoint, now);
    } else if u64::from(variable(config!(safepoint.state))) == SYNCHRONIZING {
        if is(Event::PageTrap) {
            increment(&mut safepoint.page_traps);
        }
        arrive(safepoint, thread, now);
    }
    0
}

/// Nobody waited for a thread that was asleep.
#[inline(always)]
fn arrive(safepoint: &mut Safepoint, thread: &mut Thread, now: u64) {
    if thread.sleep.woken_ns.max(thread.stop.arrived_ns) < safepoint.begin_ns {
        increment(&mut safepoint.arrivals);
        let is_late = now.wrapping_sub(safepoint.arrived_ns.max(safepoint.begin_ns)) > STRAGGLER_NS;
        (thread.wants_stack, thread.stop.stack, thread.stop.arrived_ns) = (is_late.into(), 0, now);
        (safepoint.last, safepoint.arrived_ns) = (thread.tid, now);
        safepoint.last_queued_ns =
            if thread.stop.begin_ns == safepoint.begin_ns { thread.stop.queued_ns } else { 0 };
    }
}

/// A safepoint is named after its first operation.
#[inline(always)]
fn begin_operation(safepoint: &mut Safepoint, operation: u64, now: u64) {
    if safepoint.begin_ns != 0 && safepoint.operation_ns == 0 {
        (safepoint.operation, safepoint.operation_ns) = (operation, now);
        safepoint.vtable = read_user(operation, 8).unwrap_or(0);
        // SAFETY: an entry that is replaced stays readable until the program ends.
        safepoint.requester = unsafe { REQUESTS.get(operation) }.copied().unwrap_or(0);
        if let Some(requester) = known_thread(safepoint.requester) {
            requester.stop.served_ns = now;
        }
        // Once the world is stopped, no thread comes or goes.
        safepoint.threads = variable(config!(safepoint.threads));
    }
    let _ = REQUESTS.remove(operation);
}

#[inline(always)]
fn end(run: Run, safepoint: &mut Safepoint, now: u64) {
    let find = |tid| known_thread(tid).map_or((0, 0), |thread| (thread.inner_tid, thread.stop.stack));
    (safepoint.requester, safepoint.request_stack) = find(safepoint.requester);
    (safepoint.last, safepoint.last_stack) = find(safepoint.last);
    if safepoint.threads == 0 {
        safepoint.threads = variable(config!(safepoint.threads));
    }
    safepoint.end_ns = now;
    run.emit(safepoint);
    let begin_ns = core::mem::take(&mut safepoint.begin_ns);
    run.0.in_safepoints_ns.add(now.wrapping_sub(begin_ns));
}

/// The time in all safepoints so far.
#[inline(always)]
pub fn clock(run: Run, now: u64) -> u64 {
    let (before, begin_ns) = (run.0.in_safepoints_ns.get(), current(run).begin_ns);
    before.wrapping_add(if begin_ns == 0 { 0 } else { now.saturating_sub(begin_ns) })
}

#[inline(always)]
pub fn add_queued(run: Run, thread: &mut Thread, queued_ns: u64, now: u64) {
    let (begin_ns, stop) = (current(run).begin_ns, &mut thread.stop);
    if begin_ns != 0 {
        let before =
            if core::mem::replace(&mut stop.begin_ns, begin_ns) == begin_ns { stop.queued_ns } else { 0 };
        stop.queued_ns = before.wrapping_add(queued_ns.min(now.saturating_sub(begin_ns)));
    }
}

/// Up to JDK 12 the VM thread spins, and then sleeps on a lock until the last threads have blocked.
#[inline(always)]
pub fn note_sleep(run: Run, thread: &Thread, now: u64) {
    let safepoint = current(run);
    let is_waiting = config!(safepoint.waiting_to_block) != 0
        && safepoint.coordinator == thread.tid
        && thread.sleep.futex != 0
        && (safepoint.synchronized_ns | safepoint.spun_ns) == 0;
    if is_waiting {
        (safepoint.spun_ns, safepoint.waiting_to_block) =
            (now, variable(config!(safepoint.waiting_to_block)));
    }
}
