//! The full name, group and kind of each Java thread, read as it gives the kernel the first 15 bytes.

use crate::{
    maps::{HEAP, Run, config},
    stacks::{LAYOUT, UserMemory},
    thread::Current,
};
use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use probe_common::{
    kernel::{form, tag},
    walk::Memory,
};

#[raw_tracepoint(tracepoint = "task_rename")]
fn task_rename(_: RawTracePointContext) -> u32 {
    Run::current().and_then(describe_current);
    0
}

#[inline(always)]
fn describe_current(run: Run) -> Option<()> {
    let thread = run.current_thread()?;
    // The new one is read at the next switch.
    thread.comm[0] = 0;
    let (heap, memory) = (HEAP.get(0)?, &UserMemory);
    let java_thread = memory.field(Current::get().field(config!(task.tls)), LAYOUT.get(0)?.thread_slot)?;
    let object = heap.thread_object(memory, java_thread)?;
    let settings = heap.settings(memory, object)?;
    let daemon = if memory.field::<u8>(settings, heap.daemon)? == 0 { 0 } else { form::DAEMON };
    emit(run, tag::THREAD_NAME | daemon << 16, thread.inner_tid, object, heap.name).then_some(())?;
    let group = heap.reference(memory, settings, heap.group)?;
    emit(run, tag::GROUP_NAME, thread.inner_tid, group, heap.group_name).then_some(())
}

/// `kind` is a tag, with bits of the form above it: an eBPF function has five arguments at most.
#[inline(never)]
fn emit(run: Run, kind: u32, thread: u32, object: u64, field: u32) -> bool {
    let Some((text, is_wide)) = HEAP.get(0).and_then(|heap| heap.string(&UserMemory, object, field)) else {
        return false;
    };
    let form = kind >> 16 | if is_wide { form::UTF_16 } else { form::LATIN_1 };
    run.emit_text(kind & 0xffff, thread, form, text).is_some()
}
