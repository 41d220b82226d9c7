//! CPU samples. The timer runs on every CPU; other processes cost one comparison.

use crate::{
    maps::{Run, config, volatile},
    slow,
    stacks::Context,
    thread::{Current, now_ns, refresh},
};
use aya_ebpf::{EbpfContext, macros::perf_event, programs::PerfEventContext};
use probe_common::{
    events::Activity,
    kernel::{Sample, StackHeader, Tally, Thread, purpose, tag},
};

#[perf_event]
fn sample_stack(context: PerfEventContext) -> u32 {
    let Some((run, thread)) = tick() else { return 0 };
    slow::observe(run, thread, thread.seen_ns);
    let is_probing = config!(probing) != 0;
    if is_probing && !slow::is_in_call(thread) {
        return 0;
    }
    let describe = |header: &mut StackHeader| {
        (header.purpose, header.position) =
            (if is_probing { purpose::EVENT } else { purpose::SAMPLE }, run.position(thread));
    };
    let stack = run.count_stack(Context::Interrupt, context.as_ptr(), thread, describe, Tally::ONE);
    if stack == 0 && !is_probing {
        thread.dropped_samples = thread.dropped_samples.wrapping_add(1);
    }
    if slow::is_in_call(thread) {
        slow::note(run, thread, &Activity { stack, ..Activity::default() }, [1, 0], thread.seen_ns);
    }
    0
}

/// For the `usdt` source, which needs stacks only for slow calls.
#[perf_event]
fn sample_position(_: PerfEventContext) -> u32 {
    tick();
    0
}

#[inline(always)]
fn tick() -> Option<(Run, &'static mut Thread)> {
    let run = Run::current()?;
    let thread = run.current_thread()?;
    refresh(thread, now_ns());
    if config!(probing) != 0 {
        run.emit(&Sample {
            tag: tag::SAMPLE,
            thread: thread.inner_tid,
            position: run.position(thread),
            pc: volatile(&Current::get().registers().rip),
            after_return: thread.after_return,
            padding: 0,
        });
    }
    Some((run, thread))
}
