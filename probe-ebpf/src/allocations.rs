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
    heap::Span,
    kernel::{Allocating, Loss, StackHeader, Tally, purpose},
    shadow::Frames,
    walk::Memory,
};

/// The end of a buffer that no object may use is smaller than this.
const RESERVE: u64 = 1024;
/// Keeps the first few samples of a thread from swinging its scale.
const PRIOR: u64 = 16 << 20;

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
    let mut arguments = [0; 4];
    if !read_arguments(&context, &mut arguments)
        || !find(&context, &arguments, &mut thread.allocating, &mut found)
    {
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

/// Apart from [`find`], so that their frames do not add up: Linux 6.1 allows 512 bytes for a chain of calls.
#[inline(never)]
fn read_arguments(context: &ProbeContext, values: &mut [u64; 4]) -> bool {
    let read = |arguments: Arguments| {
        *values = [arguments.get(0)?, arguments.get(1)?, arguments.get(2)?, arguments.get(3)?];
        Some(())
    };
    Arguments::of(context).and_then(read).is_some()
}

#[inline(never)]
fn find(context: &ProbeContext, arguments: &[u64; 4], state: &mut Allocating, found: &mut Found) -> bool {
    let is = is(context);
    let mut read = || {
        let ([first, second, third, fourth], heap) = (*arguments, HEAP.get(0)?);
        if is(Event::AboutToAllocate) {
            state.object = first;
            return None;
        }
        if is(Event::Allocated) {
            // Before JDK 21, the probe's size is whatever was in a register.
            let size = if state.object == 0 { fourth } else { heap.size_of(&UserMemory, state.object)? };
            *found = Found { class: Span::new(second, third as u16), size, bytes: size };
            return Some(());
        }
        let java_thread =
            UserMemory.field(Current::get().field(config!(task.tls)), LAYOUT.get(0)?.thread_slot)?;
        let [start, top] = UserMemory.field::<[u64; 2]>(java_thread, heap.tlab)?;
        let total =
            UserMemory.field::<u64>(java_thread, heap.allocated_bytes)?.wrapping_add(top.wrapping_sub(start));
        if is(Event::SampledAllocation) {
            *found = Found { class: Span(first), size: second, bytes: rescale(state, total, second, third)? };
            return Some(());
        }
        let size = if is(Event::InNewTlab) { fourth } else { third };
        // JDK 8 reports a new buffer before the thread has it.
        advance(
            state,
            if is(Event::InNewTlab) && start == 0 { total.wrapping_add(size) } else { total },
            size,
        );
        let bytes = if is(Event::InNewTlab) {
            state.room = third.max(state.room - state.room / 16);
            // The end of a scrap of a buffer is too close to its start to be a fair sample.
            let end_at = if third < state.room / 2 {
                u64::MAX
            } else {
                state.total.wrapping_add(third).wrapping_sub(size)
            };
            claim(state, end_at)?
        } else if is(Event::OutsideSampledTlab) || size > state.room / 2 {
            // Such objects are all seen, and stand for themselves.
            (state.unclaimed, state.end_at) =
                (state.unclaimed.saturating_sub(size), state.end_at.saturating_add(size));
            size
        } else {
            claim(state, if has_reached_end(state) { u64::MAX } else { state.end_at })?
        };
        *found = Found { class: heap.name_of(&UserMemory, first)?, size, bytes };
        Some(())
    };
    read().is_some()
}

/// `total` is the JVM's count for the thread, and `least` stands in for what came before the first event.
#[inline(always)]
fn advance(state: &mut Allocating, total: u64, least: u64) {
    let before = core::mem::replace(&mut state.total, total);
    state.unclaimed =
        state.unclaimed.wrapping_add(if before == 0 { least } else { total.saturating_sub(before) });
}

#[inline(always)]
fn has_reached_end(state: &Allocating) -> bool {
    state.total.wrapping_add(RESERVE) >= state.end_at
}

/// The first object that reaches the end of a buffer is a fair sample of all bytes from the last such end to this
/// one, whether it then goes outside or gets a new buffer. Returns those bytes.
#[inline(always)]
fn claim(state: &mut Allocating, next_end_at: u64) -> Option<u64> {
    // A collection takes a buffer away before it is full, which must not starve a thread that never fills one.
    let is_fair = has_reached_end(state) || state.unclaimed > 8 * state.room;
    let beyond =
        if state.end_at == 0 { 0 } else { state.total.saturating_sub(state.end_at).min(state.unclaimed) };
    state.end_at = next_end_at;
    is_fair.then(|| core::mem::replace(&mut state.unclaimed, beyond).wrapping_sub(beyond))
}

/// Before JDK 25, JVMTI samples too few objects outside the buffer, and too many inside. So those outside are
/// counted apart, and the `bytes` of the others are kept in step with the JVM's own count.
#[inline(always)]
fn rescale(state: &mut Allocating, total: u64, size: u64, bytes: u64) -> Option<u64> {
    if total == state.total {
        // This is the object that has just been counted.
        return None;
    }
    advance(state, total, bytes);
    // This much of the weight is due to the object's size, whatever the interval really is.
    let certain = (size / 2).max(size.wrapping_mul(2).saturating_sub(bytes));
    let rest = bytes.saturating_sub(certain);
    (state.unclaimed, state.sampled) =
        (state.unclaimed.saturating_sub(certain), state.sampled.wrapping_add(rest));
    let scale = (state.unclaimed.wrapping_add(PRIOR) << 10).checked_div(state.sampled.wrapping_add(PRIOR))?;
    Some(certain.wrapping_add(rest.wrapping_mul(scale) >> 10))
}
