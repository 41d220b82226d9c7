//! Allocations: each one, JVMTI's samples, or those that do not fit in their thread's buffer (TLAB).

use crate::{
    maps::{HEAP, Run, config},
    stacks::{Context, LAYOUT, UserMemory},
    thread::Current,
    usdt::{Arguments, is},
};
use aya_ebpf::{EbpfContext, macros::uprobe, programs::ProbeContext};
use probe_common::{
    events::Event,
    heap::{Heap, Span},
    kernel::{Allocating, Loss, StackHeader, Tally, purpose},
    shadow::Frames,
    walk::Memory,
};

#[derive(Default)]
struct Found {
    class: Span,
    size: u64,
    /// What it stands for.
    bytes: u64,
}

#[uprobe]
fn allocation(context: ProbeContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    let Some(thread) = run.current_thread() else { return 0 };
    let mut found = Found::default();
    if !find(&context, &mut thread.allocating, &mut found) {
        return 0;
    }
    let objects = found.bytes.wrapping_mul(Tally::PARTS).checked_div(found.size).unwrap_or(0);
    let (tally, class) = (Tally { count: 1, bytes: found.bytes, objects }, found.class);
    let describe = |header: &mut StackHeader| (header.purpose, header.class) = (purpose::ALLOCATION, class);
    if run.count_stack(Context::Task, context.as_ptr(), thread, describe, tally) == 0 {
        run.lose(Loss::Allocations, 1);
    }
    0
}

#[inline(never)]
fn find(context: &ProbeContext, state: &mut Allocating, found: &mut Found) -> bool {
    let is = is(context);
    let mut read = || {
        let (arguments, heap) = (Arguments::of(context)?, HEAP.get(0)?);
        let [first, second, third, fourth] =
            [arguments.get(0)?, arguments.get(1)?, arguments.get(2)?, arguments.get(3)?];
        if is(Event::AboutToAllocate) {
            state.object = first;
            return None;
        }
        *found = if is(Event::SampledAllocation) {
            Found { class: Span(first), size: second, bytes: third }
        } else if is(Event::Allocated) {
            // Before JDK 21, the probe's size is whatever was in a register.
            let size = if state.object == 0 { fourth } else { heap.size_of(&UserMemory, state.object)? };
            Found { class: Span::new(second, third as u16), size, bytes: size }
        } else {
            let size = if is(Event::InNewTlab) { fourth } else { third };
            let bytes = size.wrapping_add(claim(heap, state, size, is(Event::InNewTlab)).unwrap_or(0));
            Found { class: heap.name_of(&UserMemory, first)?, size, bytes }
        };
        Some(())
    };
    read().is_some()
}

/// The bytes in TLABs that this object stands for.
///
/// The first object that does not fit in a buffer is a fair sample of its bytes, whether it then gets a new
/// buffer or goes outside; but objects like it cannot have filled the last part, which is as large as it is.
#[inline(always)]
fn claim(heap: &Heap, state: &mut Allocating, size: u64, has_new_tlab: bool) -> Option<u64> {
    let java_thread =
        UserMemory.field(Current::get().field(config!(task.tls)), LAYOUT.get(0)?.thread_slot)?;
    let [start, top, _, end] = UserMemory.field::<[u64; 4]>(java_thread, heap.tlab)?;
    let total =
        UserMemory.field::<u64>(java_thread, heap.allocated_bytes)?.wrapping_add(top.wrapping_sub(start));
    if let before @ 1.. = core::mem::replace(&mut state.total, total) {
        state.unclaimed = state.unclaimed.wrapping_add(total.saturating_sub(before).saturating_sub(size));
    }
    let was_full = core::mem::replace(&mut state.full_tlab, if has_new_tlab { 0 } else { start }) == start;
    let room = end.wrapping_sub(start);
    let share = (room.saturating_sub(size) << 10).checked_div(room).filter(|_| has_new_tlab || !was_full)?;
    let claimed = state.unclaimed.wrapping_mul(share) >> 10;
    state.unclaimed = state.unclaimed.wrapping_sub(claimed);
    Some(claimed)
}
