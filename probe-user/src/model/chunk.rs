//! What changed in about a second of a run. A profile is the sum of chunks, live or recorded.
//!
//! In a chunk, a [`MethodId`] is a key that holds for the whole run, and the other ids count what was defined
//! so far.
//!
//! Recordings hold the names of these types' fields and variants: see `docs/recording.md` before changing one.

use super::{
    Allocation, Frame, Latency, Lost, Method, MethodId, ObjectCall, OpenWait, Run, Safepoint, SlowCall,
    StackId, Thread, ThreadId, Times, Wait, Walks,
};
use serde::{Deserialize, Serialize};

pub type NodeIndex = u32;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Chunk {
    pub definitions: Definitions,
    pub figures: Figures,
}

/// What later chunks refer to, so none may be skipped.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Definitions {
    /// These replace what was said before. A new thread has the next id.
    pub run: Option<Run>,
    pub methods: Vec<(MethodId, Method)>,
    pub threads: Vec<(ThreadId, Thread)>,
    /// The thread of each tree of counted calls; `None` if threads share it.
    pub trees: Vec<(u32, Option<ThreadId>)>,
    /// These are appended.
    pub nodes: Vec<Node>,
    pub frames: Vec<Frame>,
    pub bridges: Vec<(MethodId, MethodId)>,
    /// Whether there is no more room for whole paths of counted calls.
    pub is_cut: bool,
}

/// What adds up. Any chunk's figures may be left out.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    pub start_ns: u64,
    pub end_ns: u64,
    pub counts: Vec<(NodeIndex, Counts)>,
    pub samples: Vec<(Spot, u64)>,
    /// Outermost traced calls whose stack was walked: callee, caller and count.
    pub entries: Vec<(MethodId, Option<MethodId>, u64)>,
    pub times: Vec<(ThreadId, ThreadFigures)>,
    /// Estimates among these are scaled to each thread's exact figures when they are summed.
    pub waits: Vec<Wait>,
    pub open_waits: Vec<OpenWait>,
    pub safepoints: Vec<Safepoint>,
    pub allocations: Vec<Allocation>,
    pub object_calls: Vec<ObjectCall>,
    pub slow_calls: Vec<SlowCall>,
    pub latencies: Vec<(MethodId, Latency)>,
    pub walks: Walks,
    /// What tracing cost in the loader, and in the JVM beyond what the samples show.
    pub loader_ns: u64,
    pub unsampled_probes_ns: u64,
    pub lost: Vec<(Lost, u64)>,
}

/// A path of counted calls.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node {
    pub tree: u32,
    pub parent: Option<NodeIndex>,
    pub method: MethodId,
    pub after_gap: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub calls: u64,
    /// Negative to take back a constructor that seemed to have thrown.
    pub throws: i64,
    /// Between the method probes of the `usdt` source.
    pub cpu_ns: u64,
    pub off_cpu_ns: u64,
    pub repaired: bool,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.throws = self.throws.saturating_add(other.throws);
        self.cpu_ns = self.cpu_ns.saturating_add(other.cpu_ns);
        self.off_cpu_ns = self.off_cpu_ns.saturating_add(other.off_cpu_ns);
        self.repaired = self.repaired.max(other.repaired);
    }
}

/// Where CPU samples fell.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Spot {
    pub thread: Option<ThreadId>,
    pub node: Option<NodeIndex>,
    /// What ran above the node.
    pub stack: Option<StackId>,
    pub probe: Option<Probe>,
    /// The outermost traced method, and its caller.
    pub entry: Option<(MethodId, MethodId)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Probe {
    Entry,
    Return,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadFigures {
    pub times: Times,
    /// Each until the thread had a CPU again.
    pub lock_waits: u64,
    pub lock_wait_ns: u64,
    /// With method probes, the time between switches. A hypervisor steals what exceeds the CPU time.
    pub on_cpu_ns: u64,
}

impl ThreadFigures {
    pub fn combine(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            times: self.times.combine(other.times, combine),
            lock_waits: combine(self.lock_waits, other.lock_waits),
            lock_wait_ns: combine(self.lock_wait_ns, other.lock_wait_ns),
            on_cpu_ns: combine(self.on_cpu_ns, other.on_cpu_ns),
        }
    }
}
