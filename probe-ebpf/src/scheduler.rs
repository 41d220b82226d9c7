//! Follows each thread on and off the CPU, from its start to its end.

use crate::{
    deferred::{self, Job},
    maps::{Run, config},
    methods, safepoints, slow,
    thread::{Current, Task, forget, now_ns, refresh},
    waits,
};
use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use aya_log_ebpf::debug;
use core::sync::atomic::Ordering::SeqCst;
use probe_common::{events::state, kernel::Thread};

/// From `include/linux/sched.h`: the state of a task at its very last switch.
const TASK_DEAD: u32 = 0x80;
/// One run of a hook in this many is timed, and stands for the others.
const TIMED_ONE_IN: u64 = 61;
/// Any longer, and the hypervisor had the CPU.
const LONGEST_HOOK_NS: u64 = 10_000;

/// Adds the time since `began_ns`, which is 0 for a run that met no thread of the JVM, to the cost of tracing.
#[inline(never)]
fn count_cost(run: Run, began_ns: u64) -> u32 {
    if began_ns != 0 && began_ns.is_multiple_of(TIMED_ONE_IN) {
        run.0.cost_ns.fetch_add(now_ns().wrapping_sub(began_ns).min(LONGEST_HOOK_NS) * TIMED_ONE_IN, SeqCst);
    }
    0
}

/// Arguments: preempt, previous task, next task. The previous one is still current.
#[raw_tracepoint(tracepoint = "sched_switch")]
fn sched_switch(context: RawTracePointContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    let mut now = 0;
    if let Some(thread) = run.thread_of(Task(context.arg(2))) {
        now = now_ns();
        arrive(run, thread, now);
    }
    let Some(thread) = run.current_thread() else { return count_cost(run, now) };
    let now = if now == 0 { now_ns() } else { now };
    refresh(thread, now);
    slow::observe(run, thread, now);
    let task_state: u32 = Current::get().field(config!(task.state));
    if task_state == TASK_DEAD {
        if config!(verbose) != 0 {
            debug!(&context, "thread {} ended", thread.tid);
        }
        waits::close(run, thread);
        methods::retire(&thread.stack);
        run.emit(thread);
        forget(thread);
        return 0;
    }
    let is_asleep = task_state != 0 && context.arg::<u64>(0) as u8 == 0;
    (thread.left_at, thread.left_ns) = (run.position(thread), now);
    thread.ready_ns = if is_asleep { 0 } else { now };
    if waits::leave(run, thread, is_asleep, now) || thread.wants_stack != 0 {
        deferred::walk(&context, thread, Job::LEAVING);
    }
    count_cost(run, now)
}

#[inline(never)]
fn arrive(run: Run, thread: &mut Thread, now: u64) -> u32 {
    if thread.left_ns == 0 {
        // It has been ready since before the run.
        date_back(run, thread);
        thread.ready_ns = thread.left_ns;
    }
    let away_ns = now.saturating_sub(thread.left_ns);
    let queued_ns = if thread.ready_ns == 0 { 0 } else { now.saturating_sub(thread.ready_ns).min(away_ns) };
    (thread.left_ns, thread.watch.observed_ns) = (0, now);
    thread.off_cpu_ns = thread.off_cpu_ns.wrapping_add(away_ns);
    thread.away.add(state::RUN_QUEUE, queued_ns);
    if (config!(weaving) | config!(probing)) != 0
        && let Some(times) = run.times(thread.left_at)
    {
        times.off_cpu_ns.add(away_ns);
    }
    if (config!(weaving) & config!(latency)) != 0
        && let Some(slot) = run.slot(thread)
    {
        slot.off_cpu_ns.add(away_ns);
    }
    safepoints::add_queued(run, thread, queued_ns, now);
    waits::come_back(run, thread, away_ns - queued_ns, queued_ns, now)
}

/// For a thread that is first seen off the CPU.
#[inline(always)]
fn date_back(run: Run, thread: &mut Thread) {
    thread.left_ns = if thread.seen_ns == 0 { run.0.started_ns.get() } else { thread.seen_ns };
    thread.first_seen_ns = thread.first_seen_ns.min(thread.left_ns);
}

/// Argument: the task. Unlike `sched_wakeup`, this always runs on the waker's CPU.
#[raw_tracepoint(tracepoint = "sched_waking")]
fn sched_waking(context: RawTracePointContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    let task = Task(context.arg(0));
    let Some(thread) = run.thread_of(task) else { return 0 };
    let now = now_ns();
    if thread.left_ns == 0 && thread.seen_ns == 0 {
        date_back(run, thread);
        waits::find_asleep(run, thread, task);
    }
    if thread.left_ns != 0 && thread.ready_ns == 0 {
        (thread.ready_ns, thread.sleep.woken_ns) = (now, now);
        if thread.wait.activity.is_lock() && waits::hand_over(run, thread, now) {
            deferred::walk(
                &context,
                thread,
                if thread.wait.activity.stack == 0 { Job::SLEEPER } else { Job::HOLDER },
            );
        }
    }
    count_cost(run, now)
}

/// Argument: the new task. Its parent is current.
#[raw_tracepoint(tracepoint = "sched_wakeup_new")]
fn sched_wakeup_new(context: RawTracePointContext) -> u32 {
    if let Some(thread) = Run::current().and_then(|run| run.thread_of(Task(context.arg(0)))) {
        (thread.left_ns, thread.ready_ns) = (thread.first_seen_ns, thread.first_seen_ns);
        // Where older threads have 0, for not known.
        thread.allocating.total = 1;
        deferred::walk(&context, thread, Job::PARENT);
    }
    0
}
