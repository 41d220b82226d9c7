//! The JSON report. `docs/formats.md` describes it; fields may be added, but none renamed.

mod events;
mod threads;

use crate::{
    analysis::Analysis,
    model::{Histogram, Kind, MethodId, Precision, Profile, Source, ThreadId},
};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use std::{cell::Cell, collections::BTreeMap, io};

const SCHEMA: u32 = 1;

/// A list that is made as it is written.
struct List<'a>(Cell<Option<Box<dyn Iterator<Item = Value> + 'a>>>);

fn list<'a>(items: impl IntoIterator<Item = Value> + 'a) -> List<'a> {
    List(Cell::new(Some(Box::new(items.into_iter()))))
}

impl Serialize for List<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.take().into_iter().flatten())
    }
}

fn tid(profile: &Profile, thread: Option<ThreadId>) -> Option<u32> {
    thread.map(|thread| profile.threads[thread as usize].tid)
}

fn whole(value: f64) -> u64 {
    value.round() as u64
}

fn percentiles(times: &Histogram) -> Value {
    json!({
        "count": times.calls(),
        "p50_ns": times.percentile(50),
        "p90_ns": times.percentile(90),
        "p99_ns": times.percentile(99),
        "max_ns": times.max_ns,
    })
}

fn histogram(times: &Histogram) -> Value {
    let mut summary = percentiles(times);
    summary["histogram"] = times.counts.iter().map(|(ns, count)| json!([ns, count])).collect();
    summary
}

#[derive(Serialize)]
struct Report<'a> {
    schema: u32,
    source: &'static str,
    duration_ns: u64,
    jvm: Jvm<'a>,
    methods: Vec<Method<'a>>,
    edges: Vec<Edge>,
    threads: List<'a>,
    locks: List<'a>,
    safepoints: Option<List<'a>>,
    allocations: Option<List<'a>>,
    object_calls: Option<List<'a>>,
    slow_calls: Option<List<'a>>,
    overhead: Overhead,
    lost: BTreeMap<&'static str, u64>,
    sampling: Option<Sampling>,
    woven_methods: Option<u32>,
    skipped: Vec<Skipped<'a>>,
    budget: Option<f64>,
    dropped: List<'a>,
    thread_starts: List<'a>,
    open_waits: List<'a>,
    deadlocks: List<'a>,
    other_waits: List<'a>,
    safepoint_operations: Option<List<'a>>,
    allocations_exact: Option<bool>,
    slow: Option<Value>,
    frames: List<'a>,
    notes: &'a [String],
}

#[derive(Serialize)]
struct Jvm<'a> {
    pid: u32,
    version: Option<&'a str>,
}

#[derive(Serialize)]
struct Method<'a> {
    id: MethodId,
    kind: &'static str,
    class: &'a str,
    name: &'a str,
    descriptor: &'a str,
    loader: Option<&'a str>,
    source_file: Option<&'a str>,
    line: Option<u32>,
    calls: Option<u64>,
    throws: Option<u64>,
    partial: bool,
    self_cpu_ns: Option<u64>,
    self_cpu_margin_ns: Option<u64>,
    total_cpu_ns: Option<u64>,
    total_cpu_margin_ns: Option<u64>,
    wall_ns: Option<u64>,
    probe_cpu_ns: Option<u64>,
    lines: Option<Vec<Line>>,
    slow_calls: Option<u64>,
    latency: Option<Value>,
}

#[derive(Serialize)]
struct Line {
    line: u32,
    self_cpu_ns: u64,
}

#[derive(Serialize)]
struct Edge {
    caller: Option<MethodId>,
    callee: MethodId,
    calls: Option<u64>,
    cpu_ns: u64,
    exact: bool,
    lines: Option<Vec<u32>>,
}

#[derive(Serialize)]
struct Sampling {
    samples: u64,
    java_samples: u64,
    whole_java_samples: u64,
    approximate: bool,
}

#[derive(Serialize)]
struct Overhead {
    cpu_ns: u64,
    fraction: Option<f64>,
}

#[derive(Serialize)]
struct Skipped<'a> {
    method: &'a str,
    reason: &'a str,
}

pub fn render(analysis: &Analysis<'_>, out: &mut dyn io::Write) -> io::Result<()> {
    let profile = analysis.profile;
    let has_lines = profile.run.source == Source::Sample;
    let methods = (0..).zip(&profile.methods).zip(&analysis.methods).map(|((id, method), figures)| {
        let time = |ns: f64| figures.has_times.then_some(ns.round() as u64);
        let lines = profile
            .lines
            .range((id, 0)..=(id, u32::MAX))
            .map(|(&(_, line), &ns)| Line { line, self_cpu_ns: ns.round() as u64 });
        Method {
            id,
            kind: match method.kind {
                Kind::Java => "java",
                Kind::Stub => "stub",
                Kind::Native => "native",
                Kind::Kernel => "kernel",
                Kind::Marker => "marker",
            },
            class: &method.class,
            name: &method.name,
            descriptor: &method.descriptor,
            loader: method.loader.as_deref(),
            source_file: method.source_file.as_deref(),
            line: method.line,
            calls: method.traced.then_some(figures.calls),
            throws: (method.traced && profile.has_throws()).then_some(figures.throws),
            partial: method.partial,
            self_cpu_ns: time(figures.self_cpu.ns),
            self_cpu_margin_ns: time(figures.self_cpu.margin_ns()),
            total_cpu_ns: time(figures.total.cpu.ns),
            total_cpu_margin_ns: time(figures.total.cpu.margin_ns()),
            wall_ns: time(figures.total.wall_ns()).filter(|_| method.traced),
            probe_cpu_ns: time(figures.probes_ns)
                .filter(|_| method.traced && profile.run.source == Source::Weave),
            lines: has_lines.then(|| lines.collect()),
            slow_calls: profile
                .run
                .slow
                .filter(|_| method.traced)
                .map(|_| profile.slow_counts.get(&id).copied().unwrap_or(0)),
            latency: profile
                .latencies
                .get(&id)
                .map(|latency| json!({"wall": histogram(&latency.wall), "cpu": histogram(&latency.cpu)})),
        }
    });
    let edges = analysis.edges.iter().map(|edge| Edge {
        caller: edge.caller,
        callee: edge.callee,
        calls: edge.calls,
        cpu_ns: edge.total.cpu.ns.round() as u64,
        exact: edge.exact,
        lines: edge
            .caller
            .filter(|_| has_lines)
            .map(|caller| profile.call_lines(caller, edge.callee).collect()),
    });
    let (cpu_ns, fraction) = profile.cost();
    let report = Report {
        schema: SCHEMA,
        source: profile.run.source.name(),
        duration_ns: profile.duration_ns,
        jvm: Jvm { pid: profile.run.jvm.pid, version: profile.run.jvm.version.as_deref() },
        methods: methods.collect(),
        edges: edges.collect(),
        threads: threads::threads(profile),
        locks: events::locks(profile),
        safepoints: events::safepoints(profile),
        allocations: events::allocations(profile),
        object_calls: events::object_calls(profile),
        slow_calls: events::slow_calls(profile),
        overhead: Overhead { cpu_ns, fraction },
        lost: profile.lost.iter().map(|(lost, &count)| (lost.describe().0, count)).collect(),
        sampling: profile.walks.map(|walks| Sampling {
            samples: walks.samples,
            java_samples: walks.java,
            whole_java_samples: walks.whole,
            approximate: profile.run.is_approximate,
        }),
        woven_methods: profile.run.woven,
        skipped: profile
            .run
            .skipped
            .iter()
            .map(|skipped| Skipped { method: &skipped.method, reason: &skipped.reason })
            .collect(),
        budget: profile.run.budget,
        dropped: list(
            profile
                .run
                .dropped
                .iter()
                .map(|dropped| json!({"method": dropped.method, "at_ns": dropped.at_ns})),
        ),
        thread_starts: threads::starts(profile),
        open_waits: events::open_waits(profile),
        deadlocks: events::deadlocks(profile),
        other_waits: events::other_waits(profile),
        safepoint_operations: events::safepoint_operations(profile),
        allocations_exact: profile.run.allocations.map(|precision| precision == Precision::Exact),
        slow: profile.run.slow.map(|limits| json!(limits)),
        frames: list(profile.frames.iter().map(|frame| json!(frame))),
        notes: &profile.run.notes,
    };
    serde_json::to_writer_pretty(&mut *out, &report)?;
    writeln!(out)
}
