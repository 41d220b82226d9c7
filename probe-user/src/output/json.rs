//! The JSON report. `docs/formats.md` describes it; fields may be added, but none renamed.

use crate::{
    analysis::Analysis,
    model::{Kind, MethodId, Source},
};
use serde::Serialize;
use std::{collections::BTreeMap, io};

const SCHEMA: u32 = 1;

/// `null`: not measured.
type Unmeasured = ();

#[derive(Serialize)]
struct Report<'a> {
    schema: u32,
    source: &'static str,
    duration_ns: u64,
    jvm: Jvm<'a>,
    methods: Vec<Method<'a>>,
    edges: Vec<Edge>,
    threads: Vec<Thread<'a>>,
    locks: Unmeasured,
    safepoints: Unmeasured,
    allocations: Unmeasured,
    object_calls: Unmeasured,
    slow_calls: Unmeasured,
    overhead: Overhead,
    lost: BTreeMap<&'static str, u64>,
    sampling: Option<Sampling>,
    woven_methods: Option<u32>,
    skipped: Vec<Skipped<'a>>,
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
struct Thread<'a> {
    tid: u32,
    name: &'a str,
    group: Option<&'a str>,
    daemon: Option<bool>,
    alive: bool,
    parent: Unmeasured,
    started_by: Unmeasured,
    cpu_ns: u64,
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
    let threads = profile.threads.iter().map(|thread| Thread {
        tid: thread.tid,
        name: &thread.name,
        group: thread.group.as_deref(),
        daemon: thread.daemon,
        alive: thread.ended_ns.is_none(),
        parent: (),
        started_by: (),
        cpu_ns: thread.times.cpu_ns,
    });
    let (cpu_ns, fraction) = profile.cost();
    let report = Report {
        schema: SCHEMA,
        source: profile.run.source.name(),
        duration_ns: profile.duration_ns,
        jvm: Jvm { pid: profile.run.jvm.pid, version: profile.run.jvm.version.as_deref() },
        methods: methods.collect(),
        edges: edges.collect(),
        threads: threads.collect(),
        locks: (),
        safepoints: (),
        allocations: (),
        object_calls: (),
        slow_calls: (),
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
        notes: &profile.run.notes,
    };
    serde_json::to_writer_pretty(&mut *out, &report)?;
    writeln!(out)
}
