//! Times each woven call. The clock is the processor's, and the kernel says how long the thread was off the CPU.

use crate::memory::{self, Token};
use jni::sys::{JNIEnv, jclass};
use probe_common::{histogram, slots::Slot, tree::Arena};
use quanta::Clock;
use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

static CLOCK: OnceLock<Clock> = OnceLock::new();
static IS_TIMING: AtomicBool = AtomicBool::new(false);

pub fn begin(is_wanted: bool) {
    if is_wanted {
        CLOCK.get_or_init(Clock::new);
    }
    IS_TIMING.store(is_wanted, Relaxed);
}

/// The clock, and the thread's time off the CPU up to that very reading.
#[inline]
fn read(clock: &Clock, slot: &Slot) -> (u64, u64) {
    loop {
        let (off_cpu_ns, now) = (slot.off_cpu_ns.get(), clock.raw());
        if off_cpu_ns == slot.off_cpu_ns.get() {
            return (now, off_cpu_ns);
        }
    }
}

// Nothing in these two can panic.

pub extern "system" fn began(_: *mut JNIEnv, _: jclass, token: Token) {
    let begin = || {
        let trees = memory::trees()?;
        let (slot, _) = token.open(&trees)?;
        let call = memory::call(&trees, slot.current.get())?;
        let (now, off_cpu_ns) = read(CLOCK.get()?, slot);
        call.token.set(token.0);
        call.began.set(now);
        call.off_cpu_ns.set(off_cpu_ns);
        Some(())
    };
    begin();
}

pub extern "system" fn ended(_: *mut JNIEnv, _: jclass, token: Token) {
    end(token);
}

#[inline]
pub fn end(token: Token) -> Option<()> {
    let (clock, trees) = (CLOCK.get().filter(|_| IS_TIMING.load(Relaxed))?, memory::trees()?);
    let (slot, _) = token.open(&trees)?;
    let ((now, off_cpu_ns), cells) = (read(clock, slot), memory::histograms());
    // The thread may still stand in a callee that left without a word.
    let mut node = slot.current.get();
    let call = loop {
        let Some(call) = memory::call(&trees, node) else {
            cells.first()?.count.fetch_add(1, Relaxed);
            return None;
        };
        if call.token.get() == token.0 {
            break call;
        }
        node = Some(trees.detail(node)?.parent.get()).filter(|&parent| parent < node)?;
    };
    let (wall_ns, off_cpu_ns) =
        (clock.delta_as_nanos(call.began.get(), now), off_cpu_ns.wrapping_sub(call.off_cpu_ns.get()));
    let (thread, key) = (slot.owner() as u32, trees.node(node)?.key.get());
    histogram::record(|index| cells.get(index as usize), Some(thread), key, wall_ns, off_cpu_ns);
    Some(())
}
