//! A profile, as plain data. Every output is made from this alone.

use std::collections::{BTreeMap, BTreeSet};

/// Indices into [`Profile::methods`], [`Profile::contexts`] and [`Profile::threads`].
pub type MethodId = u32;
pub type ContextId = u32;
pub type ThreadId = u32;

#[derive(Default)]
pub struct Profile {
    pub source: Source,
    pub duration_ns: u64,
    pub jvm: Jvm,
    /// Those that appear in a context, sorted.
    pub methods: Vec<Method>,
    /// A parent always comes before its children.
    pub contexts: Vec<Context>,
    pub threads: Vec<Thread>,
    /// CPU time by a method and its line, callees left out.
    pub lines: BTreeMap<(MethodId, u32), f64>,
    /// Caller, callee, and a line on which the one was seen to call the other.
    pub call_sites: BTreeSet<(MethodId, MethodId, u32)>,
    /// By an outermost traced method and its caller; `None` is the start of a thread.
    pub entries: BTreeMap<(MethodId, Option<MethodId>), Entry>,
    /// `None` for a source that walks no stacks.
    pub walks: Option<Walks>,
    /// Whether CPU time was placed among inlined methods by the nearest safepoint only.
    pub is_approximate: bool,
    /// How many methods had probes put in.
    pub woven: Option<u32>,
    pub skipped: Vec<Skipped>,
    pub overhead: Overhead,
    pub lost: BTreeMap<Lost, u64>,
    /// What else a reader should know.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Source {
    #[default]
    Sample,
    Usdt,
    Weave,
}

#[derive(Default)]
pub struct Jvm {
    pub pid: u32,
    pub version: Option<String>,
    pub command: Vec<String>,
    /// Whether jvmprobe started it.
    pub was_started: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

#[derive(Clone, Copy, Default)]
pub struct Walks {
    pub samples: u64,
    /// Samples on threads that had Java frames, and those of them walked to the first such frame.
    pub java: u64,
    pub whole: u64,
}

#[derive(Clone, Default)]
pub struct Thread {
    pub tid: u32,
    pub name: String,
    pub group: Option<String>,
    pub daemon: Option<bool>,
    pub alive: bool,
    /// The scheduler's count, the probes' cost included.
    pub cpu_ns: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Skipped {
    /// With its descriptor; `Class.*` if the class could not be read.
    pub method: String,
    pub reason: String,
}

#[derive(Default)]
pub struct Overhead {
    /// On the JVM's threads, and so part of their CPU time.
    pub probes_ns: u64,
    pub loader_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lost {
    UncountedCalls,
    CallsWithoutPath,
    MissingReturns,
    MissingEntries,
    CallsBeforeTracing,
    SkippedMethods,
    DroppedRecords,
    UntrackedThreadEvents,
    CutStacks,
    ShortenedStacks,
    FreedCode,
    WalkUnreadable,
    WalkUnknownCode,
    WalkInterpreter,
    WalkTopFrame,
    WalkNoAnchor,
    UnrestoredClasses,
}

impl Lost {
    /// The key in JSON, and what it means.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::UncountedCalls => {
                ("uncounted_calls", "calls not counted, as a table was full (see --max-contexts)")
            }
            Self::CallsWithoutPath => (
                "calls_without_path",
                "calls counted without their whole path, so wall times run low (see --max-contexts)",
            ),
            Self::MissingReturns => {
                ("repaired_missing_returns", "calls whose return the JVM never reported; stack repaired")
            }
            Self::MissingEntries => {
                ("repaired_missing_entries", "returns whose entry the JVM never reported; ignored")
            }
            Self::CallsBeforeTracing => {
                ("calls_before_tracing", "calls that began before tracing did; not counted")
            }
            Self::SkippedMethods => ("skipped_methods", "matching methods that could not be traced"),
            Self::DroppedRecords => {
                ("dropped_records", "samples, names or thread ends dropped from a full buffer")
            }
            Self::UntrackedThreadEvents => ("untracked_thread_events", "events on threads beyond the limit"),
            Self::CutStacks => ("cut_stacks", "samples whose stack was too deep, and lacks its outer frames"),
            Self::ShortenedStacks => {
                ("shortened_stacks", "samples charged to a caller, as the table of stacks was full")
            }
            Self::FreedCode => {
                ("freed_code", "samples with a frame whose code was freed before it could be named")
            }
            Self::WalkUnreadable => ("broken_walks_unreadable", "stack walks that met unreadable memory"),
            Self::WalkUnknownCode => {
                ("broken_walks_unknown_code", "stack walks that met an unknown return address")
            }
            Self::WalkInterpreter => {
                ("broken_walks_interpreter", "stack walks that met a bad interpreted frame")
            }
            Self::WalkTopFrame => {
                ("broken_walks_top_frame", "stack walks that found no caller of the top frame")
            }
            Self::WalkNoAnchor => {
                ("broken_walks_no_anchor", "stack walks that found no way from native code to Java")
            }
            Self::UnrestoredClasses => {
                ("unrestored_classes", "classes that keep their idle probes until the JVM exits")
            }
        }
    }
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
        self.source == Source::Weave
    }

    /// All CPU time of the JVM's threads.
    pub fn cpu_ns(&self) -> u64 {
        self.threads.iter().map(|thread| thread.cpu_ns).sum()
    }

    /// The cost of tracing, and its share of what the JVM and the loader used together.
    pub fn cost(&self) -> (u64, Option<f64>) {
        let cost = self.overhead.probes_ns + self.overhead.loader_ns;
        let all = self.cpu_ns() + self.overhead.loader_ns;
        (cost, (all > 0).then(|| cost as f64 / all as f64))
    }
}
