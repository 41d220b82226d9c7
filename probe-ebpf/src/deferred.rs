//! Stack walks for the scheduler's programs. They share one walker by a tail call, so it is verified once.

use crate::{maps::Run, stacks::Start, thread::known_thread};
use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::{PerCpuArray, ProgramArray},
    programs::RawTracePointContext,
};
use probe_common::{
    events::{ThreadStarted, state},
    kernel::{Thread, purpose, tag},
};

/// Whose stack is walked, for the thread that a request is about.
#[derive(Clone, Copy, PartialEq)]
pub struct Job(u32);

impl Job {
    /// Its own, as it leaves the CPU.
    pub const LEAVING: Self = Self(0);
    /// Its own, by its waker; and then the waker's.
    pub const SLEEPER: Self = Self(1);
    pub const HOLDER: Self = Self(2);
    pub const PARENT: Self = Self(3);
}

/// Interrupts are off in all these tracepoints, so one request for each CPU is enough.
#[map]
static REQUEST: PerCpuArray<(u32, Job)> = PerCpuArray::with_max_entries(1, 0);
#[map]
static WALKER: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// Does not return, unless the walker is missing.
#[inline(always)]
pub fn walk(context: &RawTracePointContext, thread: &Thread, job: Job) {
    if let Some(request) = REQUEST.get_ptr_mut(0) {
        // SAFETY: nothing else runs on this CPU until the walker has read the request.
        unsafe {
            *request = (thread.tid, job);
            WALKER.tail_call(context, 0);
        }
    }
}

#[raw_tracepoint]
fn walk_for_scheduler(context: RawTracePointContext) -> u32 {
    let (Some(run), Some(&(tid, job))) = (Run::current(), REQUEST.get(0)) else { return 0 };
    let Some(thread) = known_thread(tid) else { return 0 };
    let start = Start {
        // The anchor spares the native frames, and gives the same stack before and during a sleep.
        java_thread: if job == Job::SLEEPER || (job == Job::LEAVING && thread.ready_ns == 0) {
            thread.sleep.java_thread
        } else {
            0
        },
        is_current: job != Job::SLEEPER,
    };
    let is_unlock = job == Job::HOLDER && thread.wait.activity.state == state::MONITOR;
    let stack = run.event_stack(start, if is_unlock { purpose::UNLOCK } else { purpose::EVENT });
    match job {
        Job::LEAVING => {
            thread.wait.activity.stack = stack;
            if core::mem::take(&mut thread.wants_stack) != 0 {
                thread.stop.stack = stack;
            }
        }
        Job::SLEEPER => {
            thread.wait.activity.stack = stack;
            walk(&context, thread, Job::HOLDER);
        }
        Job::HOLDER => thread.wait.activity.holder_stack = stack,
        _ => run.emit(&ThreadStarted {
            tag: tag::THREAD_STARTED,
            thread: thread.inner_tid,
            parent: run.current_thread().map_or(0, |parent| parent.inner_tid),
            padding: 0,
            at_ns: thread.first_seen_ns,
            stack,
        }),
    }
    0
}
