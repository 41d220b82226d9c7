//! A profile, as plain data. Every output is made from this alone.

mod chunk;
mod events;
mod lost;

pub use chunk::*;
pub use events::*;
pub use lost::Lost;

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Indices into a profile's `methods`, `contexts`, `threads` and `frames`.
pub type MethodId = u32;
pub type ContextId = u32;
pub type ThreadId = u32;
/// A stack is named by its innermost frame.
pub type StackId = u32;

/// What is `None` here was not measured.
#[derive(Default)]
pub struct Profile {
    pub run: Run,
    pub duration_ns: u64,
    /// The run in steps, in order. A long run has longer steps.
    pub timeline: Vec<Step>,
    /// Those that something here refers to, sorted.
    pub methods: Vec<Method>,
    /// A parent always comes before its children.
    pub contexts: Vec<Context>,
    /// The stacks of waits, allocations and other events. A parent always comes before its children.
    pub frames: Vec<Frame>,
    /// In the order in which they were first seen.
    pub threads: Vec<Thread>,
    /// CPU time by a method and its line, callees left out.
    pub lines: BTreeMap<(MethodId, u32), f64>,
    /// Caller, callee, and a line on which the one was seen to call the other.
    pub call_sites: BTreeSet<(MethodId, MethodId, u32)>,
    /// By an outermost traced method and its caller; `None` is the start of a thread.
    pub entries: BTreeMap<(MethodId, Option<MethodId>), Entry>,
    /// Callers and callees between which a dropped method may lie.
    pub bridges: BTreeSet<(MethodId, MethodId)>,
    /// All the time for which threads were blocked, by thread and activity.
    pub waits: Vec<Wait>,
    /// Waits for locks that had not ended when the run did.
    pub open_waits: Vec<OpenWait>,
    /// By start, as are the slow calls.
    pub safepoints: Option<Vec<Safepoint>>,
    pub allocations: Option<Vec<Allocation>>,
    pub object_calls: Option<Vec<ObjectCall>>,
    pub slow_calls: Option<Vec<SlowCall>>,
    /// How many calls of each method were slow, those that were not kept included.
    pub slow_counts: BTreeMap<MethodId, u64>,
    pub latencies: BTreeMap<MethodId, Latency>,
    /// `None` for a source that samples no stacks.
    pub walks: Option<Walks>,
    pub overhead: Overhead,
    pub lost: BTreeMap<Lost, u64>,
}

/// The CPU time of all threads in a span of the run.
#[derive(Clone, Copy)]
pub struct Step {
    pub start_ns: u64,
    pub end_ns: u64,
    pub cpu_ns: u64,
}

/// What was traced, and how.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub source: Source,
    pub jvm: Jvm,
    /// Since 1970. All other times count from here.
    pub started_ns: u64,
    /// Whether CPU time was placed among inlined methods by the nearest safepoint only.
    pub is_approximate: bool,
    /// Whether counting stopped before the run did.
    pub was_cut_short: bool,
    /// How many methods had probes put in.
    pub woven: Option<u32>,
    pub skipped: Vec<Skipped>,
    /// The share of the JVM's CPU time that tracing might take, and the methods that were left out for it.
    pub budget: Option<f64>,
    pub dropped: Vec<Dropped>,
    pub has_safepoints: bool,
    pub has_objects: bool,
    pub allocations: Option<Precision>,
    pub slow: Option<SlowLimits>,
    /// What else a reader should know.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Precision {
    Exact,
    Sampled,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SlowLimits {
    pub threshold_ns: u64,
    /// The most by which a slow call's CPU time, and so its wall time, may be off.
    pub resolution_ns: u64,
    /// How many of each method's slowest calls are kept.
    pub kept: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Source {
    #[default]
    Sample,
    Usdt,
    Weave,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sample => "sample",
            Self::Usdt => "usdt",
            Self::Weave => "weave",
        }
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Jvm {
    pub pid: u32,
    pub version: Option<String>,
    pub command: Vec<String>,
    /// Whether jvmprobe started it.
    pub was_started: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    #[default]
    Java,
    /// Code that the JVM generated, for no one method.
    Stub,
    Native,
    Kernel,
    /// Stands for frames that are not known, and says why.
    Marker,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Method {
    pub kind: Kind,
    /// For native code, its library.
    pub class: String,
    pub name: String,
    pub descriptor: String,
    pub loader: Option<String>,
    pub source_file: Option<String>,
    pub line: Option<u32>,
    /// False for a method that was only seen in stacks, and so has no counts and no wall time.
    pub traced: bool,
    /// Whether some of its calls may not have been counted.
    pub partial: bool,
}

impl Method {
    /// Whether it is Java code from outside the JDK.
    pub fn is_application(&self) -> bool {
        const JDK_PACKAGES: [&str; 5] = ["java.", "javax.", "jdk.", "sun.", "com.sun."];
        self.kind == Kind::Java
            && !JDK_PACKAGES.iter().any(|package| self.class.starts_with(package))
            && !self.class.contains("$$Lambda")
    }

    /// What patterns match.
    pub fn qualified_name(&self) -> String {
        format!("{}.{}", self.class, self.name)
    }
}

/// A method, as reached by one path of calls on one thread. Its figures leave out its children.
#[derive(Clone, Default)]
pub struct Context {
    pub parent: Option<ContextId>,
    pub method: MethodId,
    /// `None` where threads share a tree, as virtual threads do.
    pub thread: Option<ThreadId>,
    /// Unknown frames lie between the parent and this, so there is no edge.
    pub after_gap: bool,
    /// Its stack was repaired, so its callees may be misplaced.
    pub repaired: bool,
    pub calls: u64,
    pub throws: u64,
    pub cpu: Cpu,
    /// The part of `cpu` that went to probes.
    pub probes_ns: f64,
    pub off_cpu_ns: u64,
}

/// CPU time, with the variance that sampling gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cpu {
    pub ns: f64,
    pub variance: f64,
}

impl Cpu {
    /// `count` samples that each stand for `weight_ns`.
    pub fn sampled(count: u64, weight_ns: f64) -> Self {
        Self { ns: count as f64 * weight_ns, variance: count as f64 * weight_ns * weight_ns }
    }

    /// Half the width of the 95% confidence interval.
    pub fn margin_ns(self) -> f64 {
        1.96 * self.variance.sqrt()
    }
}

impl std::ops::AddAssign for Cpu {
    fn add_assign(&mut self, other: Self) {
        self.ns += other.ns;
        self.variance += other.variance;
    }
}

#[derive(Clone, Copy, Default)]
pub struct Entry {
    /// Those whose stack was walked, which may be fewer than were made.
    pub calls: u64,
    pub cpu: Cpu,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Walks {
    pub samples: u64,
    /// Samples on threads that had Java frames, and those of them walked to the first such frame.
    pub java: u64,
    pub whole: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub parent: Option<StackId>,
    pub method: MethodId,
    pub line: Option<u32>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thread {
    /// 0 for the one that stands for all threads beyond the limit.
    pub tid: u32,
    pub name: String,
    pub group: Option<String>,
    pub daemon: Option<bool>,
    /// `None` for a thread that is older than the run.
    pub started_ns: Option<u64>,
    /// `None` for one that is alive.
    pub ended_ns: Option<u64>,
    /// The thread that started it, and where that was.
    pub parent: Option<ThreadId>,
    pub start: Option<StackId>,
    /// Exact, and with the probes' cost. Chunks carry these apart.
    #[serde(skip)]
    pub times: Times,
}

/// Where a thread's wall time went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Times {
    pub cpu_ns: u64,
    /// Ready to run, but given no CPU. This includes a cgroup's throttling.
    pub run_queue_ns: u64,
    pub lock_ns: u64,
    pub safepoint_ns: u64,
    pub other_wait_ns: u64,
}

impl Times {
    pub fn combine(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            cpu_ns: combine(self.cpu_ns, other.cpu_ns),
            run_queue_ns: combine(self.run_queue_ns, other.run_queue_ns),
            lock_ns: combine(self.lock_ns, other.lock_ns),
            safepoint_ns: combine(self.safepoint_ns, other.safepoint_ns),
            other_wait_ns: combine(self.other_wait_ns, other.other_wait_ns),
        }
    }

    pub fn blocked_ns(self) -> u64 {
        self.lock_ns.saturating_add(self.safepoint_ns).saturating_add(self.other_wait_ns)
    }

    pub fn wall_ns(self) -> u64 {
        self.cpu_ns.saturating_add(self.run_queue_ns).saturating_add(self.blocked_ns())
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Skipped {
    /// With its descriptor.
    pub method: String,
    pub reason: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Dropped {
    /// With its descriptor.
    pub method: String,
    /// `None` if it never had probes.
    pub at_ns: Option<u64>,
}

#[derive(Default)]
pub struct Overhead {
    /// On the JVM's threads, and so part of their CPU time.
    pub probes_ns: u64,
    pub loader_ns: u64,
}

impl Profile {
    pub fn lose(&mut self, what: Lost, count: u64) {
        if count > 0 {
            let total = self.lost.entry(what).or_default();
            *total = total.saturating_add(count);
        }
    }

    pub fn call_lines(&self, caller: MethodId, callee: MethodId) -> impl Iterator<Item = u32> {
        self.call_sites.range((caller, callee, 0)..=(caller, callee, u32::MAX)).map(|&(_, _, line)| line)
    }

    pub fn hottest_line(&self, method: MethodId) -> Option<u32> {
        let lines = self.lines.range((method, 0)..=(method, u32::MAX));
        lines.max_by(|a, b| a.1.total_cmp(b.1)).map(|(&(_, line), _)| line)
    }

    /// Whether exits by exception were told from returns.
    pub fn has_throws(&self) -> bool {
        self.run.source == Source::Weave
    }

    /// All CPU time of the JVM's threads.
    pub fn cpu_ns(&self) -> u64 {
        self.threads.iter().fold(0, |sum, thread| sum.saturating_add(thread.times.cpu_ns))
    }

    /// Innermost first.
    pub fn stack(&self, stack: Option<StackId>) -> impl Iterator<Item = &Frame> {
        let frame = |id: Option<StackId>| self.frames.get(id? as usize);
        std::iter::successors(frame(stack), move |inner| frame(inner.parent))
    }

    pub fn application_method(&self, stack: Option<StackId>) -> Option<MethodId> {
        self.application_frame(stack).map(|frame| frame.method)
    }

    /// The innermost frame outside the JDK.
    pub fn application_frame(&self, stack: Option<StackId>) -> Option<&Frame> {
        self.stack(stack).find(|frame| self.methods[frame.method as usize].is_application())
    }

    /// The method that a reader would look for in a stack.
    pub fn notable_method(&self, stack: Option<StackId>) -> Option<MethodId> {
        self.application_method(stack).or_else(|| Some(self.stack(stack).next()?.method))
    }

    /// The cost of tracing, and its share of what the JVM and the loader used together.
    pub fn cost(&self) -> (u64, Option<f64>) {
        let cost = self.overhead.probes_ns + self.overhead.loader_ns;
        let all = self.cpu_ns() + self.overhead.loader_ns;
        (cost, (all > 0).then(|| cost as f64 / all as f64))
    }
}
