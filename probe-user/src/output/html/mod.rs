//! One page that needs no network. The data goes in as JSON, and the scripts only ever set it as text.

use super::{
    Measure, View, describe, printable,
    stacks::{Labels, Stacks},
};
use crate::{
    analysis::{
        Analysis,
        locks::{Waits, contention, deadlocks},
        slow,
    },
    model::{Kind, MethodId, OpenWait, Profile, SlowCall, ThreadId},
};
use serde::Serialize;
use serde_json::{Value, json};
use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPTS: [&str; 6] = [
    include_str!("common.js"),
    include_str!("flame.js"),
    include_str!("methods.js"),
    include_str!("threads.js"),
    include_str!("timeline.js"),
    include_str!("summary.js"),
];

/// The page keeps the greatest of each, and says so.
const MAX_FRAMES: usize = 200_000;
const MAX_PAUSES: usize = 50_000;
const MAX_SLOW_CALLS: usize = 5_000;
const MAX_ACTIVITIES: usize = 8;

/// The long lists have rows without names, to keep the file small.
#[derive(Serialize)]
struct Data {
    summary: Value,
    labels: Vec<String>,

    methods: Vec<MethodRow>,
    edges: Vec<EdgeRow>,
    /// The median and the 99th percentile of wall time.
    latencies: BTreeMap<MethodId, [u64; 2]>,
    graphs: Vec<Graph>,
    threads: Vec<Value>,
    locks: Vec<Value>,
    steps: Vec<[u64; 3]>,
    pauses: Option<Vec<Value>>,
    slow_calls: Option<Vec<Value>>,
    focus: Vec<MethodId>,
}

/// Caller, callee, calls, CPU, and 1 if the calls are exact.
type EdgeRow = (Option<MethodId>, MethodId, Option<u64>, u64, u8);
/// Class of frame, calls, whether they are partial, self CPU, total CPU, its margin, wall time, throws, source.
type MethodRow =
    (u8, Option<u64>, bool, Option<u64>, Option<u64>, u64, Option<u64>, Option<u64>, Option<String>);

/// Each frame is followed by its children, the widest first.
#[derive(Serialize)]
struct Graph {
    title: &'static str,
    unit: &'static str,
    /// Why there is none.
    obstacle: Option<&'static str>,
    /// Frames up to this wide were left out.
    floor: f64,
    depths: Vec<u32>,
    labels: Vec<u32>,
    totals: Vec<u64>,
    counts: Vec<u64>,
}

pub fn render(analysis: &Analysis<'_>, view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let profile = analysis.profile;
    let mut labels = Labels::new(profile);
    let measures = [Measure::Cpu, Measure::OffCpu, Measure::Locks, Measure::Alloc];
    let edges = analysis.edges.iter();
    let data = Data {
        summary: summary(analysis),
        graphs: measures.into_iter().map(|measure| graph(profile, measure, &mut labels)).collect(),
        labels: labels.texts,
        methods: methods(analysis),
        edges: edges
            .map(|edge| {
                (edge.caller, edge.callee, edge.calls, edge.total.cpu.ns.round() as u64, edge.exact.into())
            })
            .collect(),
        latencies: (profile.latencies.iter())
            .map(|(&id, latency)| (id, [50, 99].map(|percent| latency.wall.percentile(percent))))
            .collect(),
        threads: threads(profile),
        locks: locks(profile),
        steps: profile.timeline.iter().map(|step| [step.start_ns, step.end_ns, step.cpu_ns]).collect(),
        pauses: pauses(profile),
        slow_calls: profile.slow_calls.as_ref().map(|calls| {
            greatest(calls, MAX_SLOW_CALLS, |call| call.times.wall_ns())
                .map(|call| slow_call(profile, call))
                .collect()
        }),
        focus: view.focused(profile),
    };
    let page = PAGE.replacen("{style}", STYLE, 1).replacen("{scripts}", &SCRIPTS.concat(), 1);
    let (head, tail) = page.split_once("{data}").unwrap_or_default();
    out.write_all(head.as_bytes())?;
    // Only a `<` could end the script element, and JSON has it only within strings.
    for (index, part) in serde_json::to_string(&data)?.split('<').enumerate() {
        write!(out, "{}{part}", if index == 0 { "" } else { r"\u003c" })?;
    }
    out.write_all(tail.as_bytes())
}

fn greatest<T>(all: &[T], limit: usize, size: impl Fn(&T) -> u64) -> impl Iterator<Item = &T> {
    let mut sorted: Vec<_> = all.iter().collect();
    sorted.sort_by_key(|item| Reverse(size(item)));
    sorted.into_iter().take(limit)
}

fn summary(analysis: &Analysis<'_>) -> Value {
    let (profile, run) = (analysis.profile, &analysis.profile.run);
    let pauses = profile.safepoints.iter().flatten();
    json!({
        "pid": run.jvm.pid,
        "version": run.jvm.version.as_deref().map(printable),
        "command": printable(&run.jvm.command.get(1..).unwrap_or_default().join(" ")),
        "source": run.source.name(),
        "started_ms": run.started_ns / 1_000_000,
        "duration_ns": profile.duration_ns,
        "cpu_ns": profile.cpu_ns(),
        "calls": analysis.calls(),
        "samples": profile.walks.map(|walks| walks.samples),
        "cost": profile.cost().1,
        "pauses": pauses.clone().count(),
        "paused_ns": pauses.map(|pause| pause.total_ns as f64).sum::<f64>(),
        "slow_calls": profile.slow_counts.values().map(|&count| count as f64).sum::<f64>(),
        "notes": deadlock_notes(profile).chain(run.notes.clone()).map(|note| printable(&note)).collect::<Value>(),
        "lost": profile.lost.iter().map(|(lost, count)| json!([count, lost.describe().1])).collect::<Value>(),
        "jvmprobe": env!("CARGO_PKG_VERSION"),
    })
}

fn graph(profile: &Profile, measure: Measure, labels: &mut Labels) -> Graph {
    let (stacks, floor) = Stacks::of(profile, measure, labels).merged().widest(MAX_FRAMES);
    Graph {
        title: measure.title(),
        unit: measure.unit(),
        obstacle: measure.obstacle(profile),
        floor,
        depths: stacks.nodes.iter().map(|node| node.depth).collect(),
        labels: stacks.nodes.iter().map(|node| node.label).collect(),
        totals: stacks.totals().into_iter().map(|total| total.round() as u64).collect(),
        counts: stacks.nodes.iter().map(|node| node.count.round() as u64).collect(),
    }
}

fn methods(analysis: &Analysis<'_>) -> Vec<MethodRow> {
    let profile = analysis.profile;
    let rows = profile.methods.iter().zip(&analysis.methods).map(|(method, figures)| {
        let class = match method.kind {
            Kind::Java => u8::from(!method.is_application()),
            Kind::Stub | Kind::Native => 2,
            Kind::Kernel => 3,
            Kind::Marker => 4,
        };
        let time = |ns: f64| figures.has_times.then_some(ns.round() as u64);
        let line = method.line.map(|line| format!(":{line}")).unwrap_or_default();
        (
            class,
            method.traced.then_some(figures.calls),
            method.partial,
            time(figures.self_cpu.ns),
            time(figures.total.cpu.ns),
            figures.total.cpu.margin_ns().round() as u64,
            time(figures.total.wall_ns()).filter(|_| method.traced),
            Some(figures.throws).filter(|&throws| throws > 0),
            method.source_file.as_ref().map(|file| printable(file) + &line),
        )
    });
    rows.collect()
}

fn threads(profile: &Profile) -> Vec<Value> {
    let threads = profile.threads.iter().map(|thread| {
        json!({
            "tid": thread.tid, "name": printable(&thread.name), "parent": thread.parent, "ended": thread.ended_ns.is_some(),
            "starter": profile.notable_method(thread.start), "parts": slow::parts(thread.times).map(|(_, ns)| ns),
        })
    });
    threads.collect()
}

fn locks(profile: &Profile) -> Vec<Value> {
    let locks = contention(profile).into_iter().map(|Waits { holder, all, typical, .. }| {
        json!({
            "lock": printable(&describe(typical)), "waiter": profile.notable_method(typical.stack), "holder": holder,
            "ns": all.ns.round(), "count": all.count.round(), "longest": all.max_ns, "estimate": all.is_estimate,
        })
    });
    locks.collect()
}

fn deadlock_notes(profile: &Profile) -> impl Iterator<Item = String> {
    let name = |thread: ThreadId| &profile.threads[thread as usize].name;
    let step = move |wait: &OpenWait| {
        let holder =
            wait.activity.holder.map(|holder| format!(", held by \"{}\"", name(holder))).unwrap_or_default();
        format!("\"{}\" waits for {}{holder}", name(wait.thread), describe(&wait.activity))
    };
    deadlocks(profile).into_iter().map(move |waits| {
        format!("Deadlock: {}.", waits.into_iter().map(step).collect::<Vec<_>>().join("; "))
    })
}

fn pauses(profile: &Profile) -> Option<Vec<Value>> {
    let pauses = greatest(profile.safepoints.as_ref()?, MAX_PAUSES, |pause| pause.total_ns).map(|pause| {
        let name = printable(pause.operation.as_deref().unwrap_or("(no operation)"));
        let last = pause.last.as_ref().map(|last| last.thread);
        json!({"start": pause.start_ns, "ns": pause.total_ns, "name": name, "sync": pause.sync_ns, "last": last})
    });
    Some(pauses.collect())
}

fn slow_call(profile: &Profile, call: &SlowCall) -> Value {
    let activities = greatest(&call.activities, MAX_ACTIVITIES, |&(_, ns)| ns).map(|(activity, ns)| {
        json!([ns, printable(&describe(activity)), profile.notable_method(activity.stack), activity.holder])
    });
    json!({
        "start": call.start_ns, "ns": call.times.wall_ns(), "method": call.method, "thread": call.thread,
        "parts": slow::parts(call.times).map(|(_, ns)| ns), "running": call.is_running, "threw": call.threw,
        "activities": activities.collect::<Value>(),
    })
}
