//! Off-CPU time and each thread's exact CPU time.

use crate::{
    maps::{Run, config},
    methods,
    thread::{Task, forget, now_ns, refresh},
};
use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use aya_log_ebpf::debug;
use probe_common::kernel::{Thread, ThreadEnded, tag};

/// From `include/linux/sched.h`: the state of a task at its very last switch.
const TASK_DEAD: u32 = 0x80;

/// Arguments: preempt, previous task, next task. The previous one is still current.
#[raw_tracepoint(tracepoint = "sched_switch")]
fn sched_switch(context: RawTracePointContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    if let Some(thread) = run.current_thread() {
        refresh(thread);
        if Task::current().field::<u32>(config!(task.state)) == TASK_DEAD {
            if config!(verbose) != 0 {
                debug!(&context, "thread {} ended", thread.tid);
            }
            retire(&run, thread);
        } else {
            thread.left_at = run.position(thread);
            thread.left_ns = thread.seen_ns;
        }
    }
    if let Some(thread) = run.thread_of(Task(context.arg(2)))
        && thread.left_ns != 0
    {
        let away_ns = now_ns().wrapping_sub(thread.left_ns);
        thread.left_ns = 0;
        thread.off_cpu_ns = thread.off_cpu_ns.wrapping_add(away_ns);
        if let Some(times) = run.times(thread.left_at) {
            times.off_cpu_ns.add(away_ns);
        }
    }
    0
}

/// The last moment at which a short thread still has an id in the JVM's namespace.
#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn sched_process_exit(_: RawTracePointContext) -> u32 {
    Run::current().and_then(|run| run.current_thread());
    0
}

#[inline(always)]
fn retire(run: &Run, thread: &Thread) {
    methods::retire(&thread.stack);
    run.emit(&ThreadEnded { tag: tag::THREAD_ENDED, padding: 0, thread: *thread });
    forget(thread);
}
