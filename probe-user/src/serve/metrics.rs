//! Counters for Prometheus. Each label takes a bounded number of values, of bounded length.

use crate::{
    analysis::{Analysis, slow},
    model::{MethodId, Profile, State},
    output::{names::shorten, printable},
};
use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use rustc_hash::FxHashSet;
use std::{cmp::Reverse, sync::atomic::AtomicU64};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Takes the figures of every name that has no series of its own.
const OTHER: &str = "(other)";
/// For each label other than `method`.
const MAX_NAMES: usize = 100;
const MAX_NAME_LENGTH: usize = 200;
/// An untraced method gets its series once it has used this much between two countings, and this share of the CPU.
const NOTABLE_NS: f64 = 3e7;
const NOTABLE_SHARE: f64 = 0.01;

type Labels = Vec<(&'static str, String)>;
type Sums = Family<Labels, Counter<f64, AtomicU64>>;

macro_rules! families {
    ($($name:ident: $help:literal,)*) => {
        #[derive(Clone, Default)]
        struct Families {
            up: Family<Labels, Gauge>,
            $($name: Sums,)*
        }

        impl Families {
            fn register(&self, registry: &mut Registry) {
                registry.register("up", "Whether the JVM is being traced", self.up.clone());
                $(registry.register(stringify!($name), $help, self.$name.clone());)*
            }
        }
    };
}

families! {
    traced_seconds: "Time for which the JVM has been traced",
    method_calls: "Calls of a traced method",
    method_throws: "Calls of a traced method that ended in an exception",
    method_self_cpu_seconds: "Estimated CPU time in a method, without its callees",
    method_slow_calls: "Calls of a method that took longer than --slow",
    thread_seconds: "Where the time of threads went, by their name with numbers as N",
    lock_waits: "Waits for a lock, by its class",
    lock_wait_seconds: "Time spent waiting for a lock, by its class",
    safepoints: "Safepoints, by their operation",
    safepoint_seconds: "Time for which safepoints stopped the JVM",
    allocated_bytes: "Bytes allocated, by class",
    probe_cpu_seconds: "CPU time that probes took on the JVM's threads",
    lost: "What could not be recorded, by reason",
}

pub struct Metrics {
    registry: Registry,
    families: Families,
}

impl Metrics {
    pub fn new() -> Self {
        let (mut registry, families) = (Registry::with_prefix("jvmprobe"), Families::default());
        families.register(&mut registry);
        Self { registry, families }
    }

    pub fn counters(&self, pid: u32, max_methods: usize) -> Counters {
        let [methods, threads, locks, operations, classes] =
            [max_methods, MAX_NAMES, MAX_NAMES, MAX_NAMES, MAX_NAMES]
                .map(|limit| Vocabulary { names: FxHashSet::default(), limit });
        let counters =
            Counters { pid, families: self.families.clone(), methods, threads, locks, operations, classes };
        counters.set_up(true);
        counters
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}

/// The values of one label. A name keeps its place for good, so that its series has no holes.
struct Vocabulary {
    names: FxHashSet<String>,
    limit: usize,
}

impl Vocabulary {
    fn value(&mut self, name: &str, may_join: bool) -> String {
        // Letters of no width pass `shorten` uncounted.
        let name: String = shorten(&printable(name), MAX_NAME_LENGTH).chars().take(MAX_NAME_LENGTH).collect();
        if may_join && self.names.len() < self.limit {
            self.names.insert(name.clone());
        }
        if self.names.contains(&name) { name } else { OTHER.into() }
    }
}

/// `pool-1-thread-12` is `pool-N-thread-N`.
fn pool(thread: &str) -> String {
    let mut letters: Vec<_> = thread.chars().collect();
    letters.dedup_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    letters.into_iter().map(|letter| if letter.is_ascii_digit() { 'N' } else { letter }).collect()
}

/// One JVM's share of the metrics.
pub struct Counters {
    pid: u32,
    families: Families,
    methods: Vocabulary,
    threads: Vocabulary,
    locks: Vocabulary,
    operations: Vocabulary,
    classes: Vocabulary,
}

impl Counters {
    fn labels(&self, labels: &[(&'static str, &str)]) -> Labels {
        let others = labels.iter().map(|&(key, value)| (key, value.into()));
        [("pid", self.pid.to_string())].into_iter().chain(others).collect()
    }

    fn grow(&self, family: &Sums, labels: &[(&'static str, &str)], amount: f64) {
        if amount > 0.0 {
            family.get_or_create(&self.labels(labels)).inc_by(amount);
        }
    }

    pub fn set_up(&self, is_up: bool) {
        self.families.up.get_or_create(&self.labels(&[])).set(is_up.into());
    }

    /// `profile` covers the time since the last one.
    pub fn add(&mut self, profile: &Profile) {
        self.add_methods(profile);
        self.add_threads(profile);
        self.add_events(profile);
        self.grow(&self.families.traced_seconds, &[], profile.duration_ns as f64 / 1e9);
        self.grow(&self.families.probe_cpu_seconds, &[], profile.overhead.probes_ns as f64 / 1e9);
        for (lost, &count) in profile.lost.iter().filter(|(lost, _)| !lost.is_of_whole_run()) {
            self.grow(&self.families.lost, &[("reason", lost.describe().0)], count as f64);
        }
    }

    fn add_methods(&mut self, profile: &Profile) {
        let analysis = Analysis::of(profile);
        let notable_ns = NOTABLE_NS.max(NOTABLE_SHARE * analysis.traced_cpu_ns());
        let mut methods: Vec<(MethodId, _)> = (0..).zip(&analysis.methods).collect();
        methods.sort_by_key(|(_, figures)| Reverse((figures.self_cpu.ns as u64, figures.calls)));
        for (id, figures) in methods {
            let (method, slow) =
                (&profile.methods[id as usize], profile.slow_counts.get(&id).copied().unwrap_or(0));
            let may_join = figures.calls > 0 || slow > 0 || figures.self_cpu.ns >= notable_ns;
            let name = self.methods.value(&method.qualified_name(), may_join);
            let (labels, families) = ([("method", name.as_str())], &self.families);
            self.grow(&families.method_calls, &labels, figures.calls as f64);
            self.grow(&families.method_throws, &labels, figures.throws as f64);
            self.grow(&families.method_self_cpu_seconds, &labels, figures.self_cpu.ns / 1e9);
            self.grow(&families.method_slow_calls, &labels, slow as f64);
        }
    }

    fn add_threads(&mut self, profile: &Profile) {
        let mut threads: Vec<_> =
            profile.threads.iter().filter(|thread| thread.times.wall_ns() > 0).collect();
        threads.sort_by_key(|thread| Reverse(thread.times.cpu_ns));
        for thread in threads {
            let name = self.threads.value(&pool(&thread.name), true);
            let states = ["cpu", "run_queue", "lock", "safepoint", "other_wait"];
            for (state, (_, ns)) in states.into_iter().zip(slow::parts(thread.times)) {
                self.grow(
                    &self.families.thread_seconds,
                    &[("thread", &name), ("state", state)],
                    ns as f64 / 1e9,
                );
            }
        }
    }

    fn add_events(&mut self, profile: &Profile) {
        for wait in profile.waits.iter().filter(|wait| wait.activity.state.is_lock()) {
            let class = self.locks.value(wait.activity.subject.as_deref().unwrap_or("(unknown)"), true);
            let kind = if wait.activity.state == State::Monitor { "monitor" } else { "park" };
            let labels = [("kind", kind), ("class", class.as_str())];
            self.grow(&self.families.lock_waits, &labels, wait.count);
            self.grow(&self.families.lock_wait_seconds, &labels, wait.ns / 1e9);
        }
        for safepoint in profile.safepoints.iter().flatten() {
            let operation = self.operations.value(safepoint.operation.as_deref().unwrap_or("(none)"), true);
            let labels = [("operation", operation.as_str())];
            self.grow(&self.families.safepoints, &labels, 1.0);
            self.grow(&self.families.safepoint_seconds, &labels, safepoint.total_ns as f64 / 1e9);
        }
        let mut allocations: Vec<_> = profile.allocations.iter().flatten().collect();
        allocations.sort_by_key(|allocation| Reverse(allocation.bytes as u64));
        for allocation in allocations {
            let class = self.classes.value(&allocation.class, true);
            self.grow(&self.families.allocated_bytes, &[("class", &class)], allocation.bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Context, Method, Thread, Times};

    #[test]
    fn names_beyond_the_limit_share_a_series_and_lose_nothing() {
        let metrics = Metrics::new();
        let mut counters = metrics.counters(7, 2);
        let mut profile = Profile::default();
        for id in 0..100 {
            let (class, name) = ("A".into(), format!("m{id}"));
            profile.methods.push(Method { class, name, traced: true, ..Method::default() });
            profile.contexts.push(Context { method: id, calls: u64::from(id) + 1, ..Context::default() });
            let times = Times { cpu_ns: 500_000_000, ..Times::default() };
            profile.threads.push(Thread { name: format!("\"a\"\n-{id}"), times, ..Thread::default() });
        }
        (0..2).for_each(|_| counters.add(&profile));
        let text = metrics.text();
        let mut series: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        series.sort_unstable();
        let expected = [
            r#"jvmprobe_method_calls_total{pid="7",method="(other)"} 9702.0"#,
            r#"jvmprobe_method_calls_total{pid="7",method="A.m98"} 198.0"#,
            r#"jvmprobe_method_calls_total{pid="7",method="A.m99"} 200.0"#,
            r#"jvmprobe_thread_seconds_total{pid="7",thread="\"a\"\\n-N",state="cpu"} 100.0"#,
            r#"jvmprobe_up{pid="7"} 1"#,
        ];
        assert_eq!(series, expected);
    }
}
