//! Finds slow calls, and tells the loader what their threads were doing.

use crate::{
    maps::{Run, config},
    stacks::repeat,
};
use aya_ebpf::{bindings::BPF_F_MMAPABLE, macros::map, maps::Array};
use probe_common::{
    Shared,
    events::{Activity, Moment},
    kernel::{Thread, tag},
    open_calls::{Stamp, Stamps},
    tree::{NodeId, Position},
};

/// The most by which a thread's path may change between two observations.
const MAX_STEPS: u32 = 1 << 16;
/// A shorter time off the CPU is reported only if it has a stack.
const NOTABLE_NS: u64 = 500_000;

#[map]
static STAMPS: Array<Shared<Stamp>> = Array::with_max_entries(1, BPF_F_MMAPABLE);

impl Stamps for Run {
    #[inline(always)]
    fn stamp(&self, node: NodeId) -> Option<&Shared<Stamp>> {
        STAMPS.get(node.index())
    }
}

#[inline(always)]
pub fn is_in_call(thread: &Thread) -> bool {
    config!(slow_ns) != 0 && thread.watch.node != NodeId::NONE
}

#[inline(always)]
pub fn observe(run: Run, thread: &mut Thread, now: u64) {
    if config!(slow_ns) == 0 {
        return;
    }
    // The scheduler's times are the carrier's, and say nothing of a virtual thread.
    let is_virtual = config!(weaving) != 0 && run.slot(thread).is_some_and(|(_, is_virtual)| is_virtual);
    let position = if is_virtual { Position::default() } else { run.position(thread) };
    thread.watch.observe(&run, position, now);
    repeat(MAX_STEPS, step, thread);
}

extern "C" fn step(_: u64, thread: &mut &mut Thread) -> u64 {
    let Some(run) = Run::current_or_starting() else { return 1 };
    let goes_on = thread.watch.step(&run, &thread.away, |call| {
        if call.end_ns.wrapping_sub(call.start_ns) >= config!(slow_ns) {
            call.thread = thread.inner_tid;
            run.emit(call);
        }
    });
    (!goes_on).into()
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
    let (tag, horizon_ns) = (tag::MOMENT, thread.watch.outermost_ns);
    run.emit(&Moment {
        tag,
        thread: thread.inner_tid,
        activity: *activity,
        ns,
        queued_ns,
        at_ns,
        horizon_ns,
    });
}
