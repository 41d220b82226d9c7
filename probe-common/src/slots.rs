//! The table through which woven code, and the kernel, find a thread's position in its tree.

use crate::{
    Shared,
    tree::{NodeId, Position},
};
use core::sync::atomic::AtomicI64;

pub const SLOTS: u32 = 1 << 15;
/// How many slots a thread may choose from. Woven code looks only at the first; the helper does the rest.
const CHOICES: u32 = 8;

/// A Java thread, or an OS thread that points to the Java thread that it is running.
#[repr(C, align(64))]
pub struct Slot {
    /// A Java thread id, the result of [`os_thread`], or 0 if the slot is free.
    pub owner: AtomicI64,
    pub current: Shared<NodeId>,
    pub cut_at: Shared<NodeId>,
    pub root: Shared<NodeId>,
    /// In an OS thread's slot: one more than the index of its Java thread's slot, or 0.
    pub running: Shared<u32>,
    /// What `running` goes back to when a virtual thread leaves this carrier.
    pub resting: Shared<u32>,
    /// When a virtual thread left its carrier.
    pub unmounted_ns: Shared<u64>,
    /// Only grows, and only with `--latency`.
    pub off_cpu_ns: Shared<u64>,
}

impl Slot {
    #[inline(always)]
    pub fn owner(&self) -> i64 {
        // SAFETY: an aligned word that is live for as long as `self`; see `Shared` for why it is volatile.
        unsafe { self.owner.as_ptr().read_volatile() }
    }

    #[inline(always)]
    pub fn position(&self) -> Position {
        Position { node: self.current.get(), cut_at: self.cut_at.get() }
    }
}

/// The owner that stands for the OS thread `tid`, as the JVM's pid namespace numbers it.
pub const fn os_thread(tid: u32) -> i64 {
    -(tid as i64)
}

/// The indices where `owner` may be, best first.
#[inline(always)]
pub fn choices(owner: i64) -> impl Iterator<Item = u32> {
    // Thread ids come in runs, so a long odd stride finds a free slot sooner than the neighbour would.
    (0..CHOICES).map(move |choice| (owner as u32).wrapping_add(choice.wrapping_mul(12_517)) % SLOTS)
}
