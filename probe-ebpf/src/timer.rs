//! CPU samples. The timer runs on every CPU; other processes cost one comparison.

use crate::{
    maps::Run,
    stacks::{Context, user_registers},
    thread::refresh,
};
use aya_ebpf::{EbpfContext, macros::perf_event, programs::PerfEventContext};
use probe_common::kernel::{Sample, tag};

#[perf_event]
fn sample_stack(context: PerfEventContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    let Some(thread) = run.current_thread() else { return 0 };
    refresh(thread);
    if run.count_stack(Context::Interrupt, context.as_ptr(), thread, run.position(thread), 0).is_none() {
        thread.dropped_samples = thread.dropped_samples.wrapping_add(1);
    }
    0
}

/// For the `usdt` source, which knows the stack already.
#[perf_event]
fn sample_position(_: PerfEventContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    let Some(thread) = run.current_thread() else { return 0 };
    refresh(thread);
    run.emit(&Sample {
        tag: tag::SAMPLE,
        thread: thread.inner_tid,
        position: run.position(thread),
        pc: user_registers().map_or(0, |user| user.rip),
        after_return: thread.after_return,
        padding: 0,
    });
    0
}
