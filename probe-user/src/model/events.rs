//! What happened apart from calls: waits, safepoints, allocations, and calls that were timed.

use super::{MethodId, StackId, ThreadId, Times};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum State {
    #[default]
    Running,
    RunQueue,
    /// Contention for a `synchronized` object, and for a lock of `java.util.concurrent`.
    Monitor,
    Park,
    /// In `Object.wait`, or parked for something that is no lock: a condition, a latch, a pool's queue.
    Idle,
    Safepoint,
    /// Asleep, or waiting for I/O.
    Other,
}

impl State {
    pub fn is_lock(self) -> bool {
        matches!(self, Self::Monitor | Self::Park)
    }
}

/// What a thread was doing, and where.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub state: State,
    /// The class of the object that it waited on; in [`State::Other`], the system call.
    pub subject: Option<String>,
    pub stack: Option<StackId>,
    /// The thread that had the lock, and where it let go.
    pub holder: Option<ThreadId>,
    pub holder_stack: Option<StackId>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Wait {
    /// `None` once there are too many pairs of thread and activity.
    pub thread: Option<ThreadId>,
    pub activity: Activity,
    pub count: f64,
    pub ns: f64,
    pub max_ns: u64,
    /// Whether it was scaled up from some of the waits.
    pub is_estimate: bool,
}

/// Its time so far is among the waits too.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenWait {
    pub thread: ThreadId,
    /// The holder's stack is where that thread is now.
    pub activity: Activity,
    /// `None` if it began before the run.
    pub since_ns: Option<u64>,
    /// The same for all threads of one deadlock, from 1.
    pub deadlock: Option<u32>,
}

/// A phase or count is `None` if this JDK does not have it, or does not give it away.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Safepoint {
    /// `None` for one that ran no operation.
    pub operation: Option<String>,
    pub start_ns: u64,
    pub total_ns: u64,
    pub sync_ns: Option<u64>,
    pub spin_ns: Option<u64>,
    pub block_ns: Option<u64>,
    pub cleanup_ns: Option<u64>,
    pub operation_ns: Option<u64>,
    pub threads: Option<u32>,
    pub initially_running: Option<u32>,
    pub waiting_to_block: Option<u32>,
    pub page_traps: Option<u32>,
    pub requested_by: Option<ThreadId>,
    pub request_stack: Option<StackId>,
    pub last: Option<Arrival>,
}

/// The thread that a safepoint waited for longest.
#[derive(Clone, Serialize, Deserialize)]
pub struct Arrival {
    pub thread: ThreadId,
    /// Where it stopped.
    pub stack: Option<StackId>,
    /// Whether it spent most of the delay without a CPU.
    pub was_descheduled: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Allocation {
    pub thread: Option<ThreadId>,
    pub class: String,
    pub stack: Option<StackId>,
    pub bytes: f64,
    pub objects: f64,
    pub samples: u64,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Object {
    pub class: String,
    pub id: u64,
}

/// An object is `None` for a static method.
#[derive(Clone, Serialize, Deserialize)]
pub struct ObjectCall {
    pub caller: Option<MethodId>,
    pub callee: MethodId,
    pub caller_object: Option<Object>,
    pub callee_object: Option<Object>,
    pub calls: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SlowCall {
    pub method: MethodId,
    pub thread: ThreadId,
    pub start_ns: u64,
    pub times: Times,
    pub is_running: bool,
    /// `None` for a source that cannot tell.
    pub threw: Option<bool>,
    /// The call's own frame, with its callers.
    pub stack: Option<StackId>,
    /// These add up to the wall time. Their stacks are whole, from the start of the thread.
    pub activities: Vec<(Activity, u64)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Latency {
    pub wall: Histogram,
    pub cpu: Histogram,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Histogram {
    /// Calls by the middle of their bucket, in nanoseconds.
    pub counts: BTreeMap<u64, u64>,
    pub max_ns: u64,
}

impl Histogram {
    pub fn add(&mut self, other: &Self) {
        for (&ns, &count) in &other.counts {
            let sum = self.counts.entry(ns).or_default();
            *sum = sum.saturating_add(count);
        }
        self.max_ns = self.max_ns.max(other.max_ns);
    }

    pub fn calls(&self) -> u64 {
        self.counts.values().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// By nearest rank.
    pub fn percentile(&self, percent: u64) -> u64 {
        let mut rank = (u128::from(self.calls()) * u128::from(percent)).div_ceil(100) as u64;
        let reached = self.counts.iter().find(|&(_, &count)| {
            rank = rank.saturating_sub(count);
            rank == 0
        });
        reached.map_or(0, |(&ns, _)| ns.min(self.max_ns))
    }
}
