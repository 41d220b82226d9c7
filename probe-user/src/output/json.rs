//! The JSON report. `docs/formats.md` describes it; fields may be added, but none renamed.

use crate::{
    analysis::Analysis,
    model::{MethodId, Source},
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
    class: &'a str,
    name: &'a str,
    descriptor: &'a str,
    loader: Option<&'a str>,
    source_file: Option<&'a str>,
    line: Option<u32>,
    calls: u64,
    throws: Option<u64>,
    partial: bool,
    self_cpu_ns: u64,
    self_cpu_margin_ns: u64,
    total_cpu_ns: u64,
    total_cpu_margin_ns: u64,
    wall_ns: u64,
    probe_cpu_ns: u64,
}

#[derive(Serialize)]
struct Edge {
    caller: Option<MethodId>,
    callee: MethodId,
    calls: u64,
    cpu_ns: u64,
    exact: bool,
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
    let methods = (0..).zip(&profile.methods).zip(&analysis.methods).map(|((id, method), figures)| Method {
        id,
        class: &method.class,
        name: &method.name,
        descriptor: &method.descriptor,
        loader: method.loader.as_deref(),
        source_file: method.source_file.as_deref(),
        line: method.line,
        calls: figures.calls,
        throws: profile.has_throws().then_some(figures.throws),
        partial: method.partial,
        self_cpu_ns: figures.self_cpu.ns.round() as u64,
        self_cpu_margin_ns: figures.self_cpu.margin_ns() as u64,
        total_cpu_ns: figures.total.cpu.ns.round() as u64,
        total_cpu_margin_ns: figures.total.cpu.margin_ns() as u64,
        probe_cpu_ns: figures.probes_ns as u64,
        wall_ns: figures.total.wall_ns().round() as u64,
    });
    let edges = analysis.edges.iter().map(|edge| Edge {
        caller: edge.caller,
        callee: edge.callee,
        calls: edge.calls,
        cpu_ns: edge.total.cpu.ns.round() as u64,
        exact: edge.exact,
    });
    let threads = profile.threads.iter().map(|thread| Thread {
        tid: thread.tid,
        name: &thread.name,
        group: thread.group.as_deref(),
        daemon: thread.daemon,
        alive: thread.alive,
        parent: (),
        started_by: (),
        cpu_ns: thread.cpu_ns,
    });
    let (cpu_ns, fraction) = profile.cost();
    let report = Report {
        schema: SCHEMA,
        source: match profile.source {
            Source::Usdt => "usdt",
            Source::Weave => "weave",
        },
        duration_ns: profile.duration_ns,
        jvm: Jvm { pid: profile.jvm.pid, version: profile.jvm.version.as_deref() },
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
        woven_methods: profile.woven,
        skipped: profile
            .skipped
            .iter()
            .map(|skipped| Skipped { method: &skipped.method, reason: &skipped.reason })
            .collect(),
        notes: &profile.notes,
    };
    serde_json::to_writer_pretty(&mut *out, &report)?;
    writeln!(out)
}
