//! CPU samples. The timer runs on every CPU; other processes cost one comparison.

use crate::{maps::Run, thread::refresh};
use aya_ebpf::{
    bindings::pt_regs,
    helpers::{bpf_get_current_task_btf, bpf_probe_read_kernel, bpf_task_pt_regs},
    macros::perf_event,
    programs::PerfEventContext,
};
use probe_common::kernel::{Sample, tag};

#[perf_event]
fn cpu_timer(_: PerfEventContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    let Some(thread) = run.current_thread() else { return 0 };
    refresh(thread);
    // SAFETY: the kernel checks the read of the saved registers.
    let pc = unsafe {
        let user = bpf_task_pt_regs(bpf_get_current_task_btf()) as *const pt_regs;
        bpf_probe_read_kernel(&raw const (*user).rip).unwrap_or(0)
    };
    run.emit(&Sample {
        tag: tag::SAMPLE,
        thread: thread.serial,
        position: run.position(thread),
        pc,
        after_return: thread.after_return,
        padding: 0,
    });
    0
}
