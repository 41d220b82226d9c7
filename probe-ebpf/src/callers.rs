//! The untraced callers of the outermost woven methods.

use crate::{maps::Run, stacks::Context};
use aya_ebpf::{EbpfContext, macros::uprobe, programs::ProbeContext};
use probe_common::{
    kernel::{StackHeader, Tally, purpose},
    tree::Key,
};

/// On a function of the helper, whose argument is the method's key.
#[uprobe]
fn outermost_call(context: ProbeContext) -> u32 {
    // Woven code counts from the moment that it is in place, a little before the clocks start.
    Run::current_or_starting().and_then(|run| {
        let callee = context.arg::<u64>(0)? as Key;
        let describe = |header: &mut StackHeader| (header.purpose, header.callee) = (purpose::CALL, callee);
        Some(run.count_stack(Context::Task, context.as_ptr(), run.current_thread()?, describe, Tally::ONE))
    });
    0
}
