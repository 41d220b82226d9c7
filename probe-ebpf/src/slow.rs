//! Finds slow calls, and tells the loader what their threads were doing.

use crate::{
    maps::{Run, config},
    stacks::repeat,
    thread::{clear, now_ns},
};
use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    macros::{map, uprobe},
    maps::Array,
    programs::ProbeContext,
};
use probe_common::{
    Shared,
    events::{Activity, Away, Moment},
    kernel::{Thread, tag},
    open_calls::{Passenger, Stamp, Stamps, Watch},
    tree::NodeId,
};

/// The most by which a thread's path may change between two observations.
const MAX_STEPS: u32 = 1 << 16;
/// A shorter time off the CPU is reported only if it has a stack.
const NOTABLE_NS: u64 = 500_000;

#[map]
static STAMPS: Array<Shared<Stamp>> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
static PASSENGERS: Array<Passenger> = Array::with_max_entries(1, BPF_F_MMAPABLE);

impl Stamps for Run {
    #[inline(always)]
    fn stamp(&self, node: NodeId) -> Option<&Shared<Stamp>> {
        STAMPS.get(node.index())
    }
}

#[inline(always)]
pub fn is_in_call(thread: &Thread) -> bool {
    config!(slow_ns) != 0 && thread.in_call != 0
}

/// By slot, if the thread is running a virtual one.
#[inline(always)]
fn passenger(run: Run, thread: &Thread) -> Option<(u32, &'static mut Passenger)> {
    let (index, slot) = run.virtual_slot(thread).filter(|_| config!(weaving) != 0)?;
    // SAFETY: only its carrier's programs use a virtual thread's entry.
    let passenger = unsafe { &mut *PASSENGERS.get_ptr_mut(index)? };
    if passenger.owner != slot.owner() {
        clear(passenger);
        passenger.owner = slot.owner();
    }
    Some((Passenger::MARK | index, passenger))
}

struct Observation<'a> {
    watch: &'a mut Watch,
    away: &'a Away,
    thread: u32,
    subject: u32,
}

#[inline(always)]
pub fn observe(run: Run, thread: &mut Thread, now: u64) {
    if config!(slow_ns) != 0 && thread.is_mounting == 0 {
        observe_now(run, thread, now);
    }
}

#[inline(always)]
fn observe_now(run: Run, thread: &mut Thread, now: u64) {
    let position = run.position(thread);
    let (subject, watch, away) = match passenger(run, thread) {
        Some((subject, passenger)) => {
            passenger.catch_up(&thread.away, thread.watch.observed_ns, now);
            (passenger.carrier, thread.watch.observed_ns) = (thread.inner_tid, now);
            (subject, &mut passenger.watch, &passenger.away)
        }
        None => (thread.inner_tid, &mut thread.watch, &thread.away),
    };
    watch.observe(&run, position, now);
    repeat(MAX_STEPS, step, &mut Observation { watch, away, thread: thread.inner_tid, subject });
    (thread.in_call, thread.in_call_ns) =
        (if watch.node == NodeId::NONE { 0 } else { subject }, watch.outermost_ns);
}

extern "C" fn step(_: u64, observation: &mut &mut Observation<'_>) -> u64 {
    let Some(run) = Run::current_or_starting() else { return 1 };
    let (thread, subject) = (observation.thread, observation.subject);
    let goes_on = observation.watch.step(&run, observation.away, |call| {
        if call.end_ns.wrapping_sub(call.start_ns) >= config!(slow_ns) {
            (call.thread, call.subject) = (thread, subject);
            run.emit(call);
        }
    });
    (!goes_on).into()
}

#[uprobe]
fn mount(context: ProbeContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    let Some(thread) = run.current_thread() else { return 0 };
    // The timer or the scheduler may break in, and must not observe the same thread meanwhile.
    // SAFETY: a live field; the programs that break in are the ones that read it.
    unsafe { (&raw mut thread.is_mounting).write_volatile(1) };
    observe_now(run, thread, now_ns());
    if let Some((_, passenger)) = passenger(run, thread).filter(|_| context.arg::<u64>(0) == Some(1)) {
        (passenger.is_mounted, thread.in_call) = (0, 0);
    }
    // SAFETY: as above.
    unsafe { (&raw mut thread.is_mounting).write_volatile(0) };
    0
}

#[inline(always)]
pub fn note_absence(run: Run, thread: &Thread, ns: u64, queued_ns: u64, now: u64) {
    let activity = &thread.wait.activity;
    if is_in_call(thread) && (activity.stack != 0 || ns > NOTABLE_NS) {
        note(run, thread, activity, [ns, queued_ns], now);
    }
}

#[inline(always)]
pub fn note(run: Run, thread: &Thread, activity: &Activity, [ns, queued_ns]: [u64; 2], at_ns: u64) {
    let (tag, horizon_ns) = (tag::MOMENT, thread.in_call_ns);
    run.emit(&Moment { tag, subject: thread.in_call, activity: *activity, ns, queued_ns, at_ns, horizon_ns });
}
