//! Chrome's Trace Event Format, which Perfetto opens.
//!
//! One process is the JVM in time: CPU, pauses and slow calls. A second holds the call tree, by CPU time.

use super::{
    Measure, View, printable,
    stacks::{Labels, Stacks},
    subtitle,
};
use crate::model::{Profile, Safepoint, ThreadId, Times};
use serde_json::{Value, json};
use std::io::{self, Write};

const MAX_FRAMES: usize = 50_000;
/// Above any that Linux gives out.
const TREE_PID: u32 = 1 << 22 | 1;
const PAUSES_TID: u32 = TREE_PID + 1;

struct Events<'a> {
    out: &'a mut dyn Write,
    separator: &'static str,
}

fn microseconds(ns: u64) -> f64 {
    ns as f64 / 1e3
}

impl Events<'_> {
    fn add(&mut self, event: &Value) -> io::Result<()> {
        self.out.write_all(std::mem::replace(&mut self.separator, ",\n").as_bytes())?;
        self.out.write_all(&serde_json::to_vec(event)?)
    }

    fn name(&mut self, what: &str, (pid, tid): (u32, u32), name: &str) -> io::Result<()> {
        self.add(&json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": printable(name)}}))
    }

    fn span(
        &mut self,
        (pid, tid): (u32, u32),
        category: &str,
        name: &str,
        ns: [u64; 2],
        args: Value,
    ) -> io::Result<()> {
        let ([ts, dur], name) = (ns.map(microseconds), printable(name));
        self.add(&json!({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}))
    }
}

pub fn render(profile: &Profile, view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(br#"{"displayTimeUnit":"ms","traceEvents":["#)?;
    let mut events = Events { out, separator: "\n" };
    let mut labels = Labels::new(profile);
    let pid = profile.run.jvm.pid;
    events.name("process_name", (pid, pid), &subtitle(profile))?;
    let last = profile.timeline.last().map(|step| (step.end_ns, 0.0));
    let cores = profile.timeline.iter().map(|step| {
        (step.start_ns, step.cpu_ns as f64 / step.end_ns.saturating_sub(step.start_ns).max(1) as f64)
    });
    for (ns, cores) in cores.chain(last) {
        events.add(
            &json!({"ph": "C", "name": "CPU", "pid": pid, "ts": microseconds(ns), "args": {"cores": cores}}),
        )?;
    }
    threads(profile, &mut events)?;
    events.name("thread_name", (pid, PAUSES_TID), "Safepoints")?;
    profile.safepoints.iter().flatten().try_for_each(|pause| safepoint(profile, pause, &mut events))?;

    let focused = view.focused(profile);
    for call in profile.slow_calls.iter().flatten() {
        if view.focus.is_empty() || focused.binary_search(&call.method).is_ok() {
            let Times { cpu_ns, run_queue_ns, lock_ns, safepoint_ns, other_wait_ns } = call.times;
            let args = json!({
                "cpu_ns": cpu_ns, "run_queue_ns": run_queue_ns, "lock_ns": lock_ns, "safepoint_ns": safepoint_ns,
                "other_wait_ns": other_wait_ns, "threw": call.threw, "still_running": call.is_running,
            });
            let (track, name) =
                ((pid, profile.threads[call.thread as usize].tid), &labels.texts[call.method as usize]);
            events.span(track, "slow call", name, [call.start_ns, call.times.wall_ns()], args)?;
        }
    }
    let (tree, _) =
        Stacks::of(profile, Measure::Cpu, &mut labels).focused(profile, view).merged().widest(MAX_FRAMES);
    call_tree(&tree, &labels, profile.timeline.first().map_or(0, |step| step.start_ns), &mut events)?;
    out.write_all(b"\n]}\n")
}

fn threads(profile: &Profile, events: &mut Events<'_>) -> io::Result<()> {
    let pid = profile.run.jvm.pid;
    for thread in &profile.threads {
        events.name("thread_name", (pid, thread.tid), &thread.name)?;
        for (name, ns) in [("thread started", thread.started_ns), ("thread ended", thread.ended_ns)] {
            let Some(ts) = ns.map(microseconds) else { continue };
            events.add(&json!({"ph": "i", "s": "t", "cat": "thread", "name": name, "pid": pid, "tid": thread.tid, "ts": ts}))?;
        }
    }
    Ok(())
}

fn safepoint(profile: &Profile, pause: &Safepoint, events: &mut Events<'_>) -> io::Result<()> {
    let name = |thread: Option<ThreadId>| thread.map(|id| printable(&profile.threads[id as usize].name));
    let args = json!({
        "sync_ns": pause.sync_ns, "cleanup_ns": pause.cleanup_ns, "operation_ns": pause.operation_ns,
        "threads": pause.threads, "requested_by": name(pause.requested_by),
        "last_thread": name(pause.last.as_ref().map(|last| last.thread)),
    });
    let (track, operation) =
        ((profile.run.jvm.pid, PAUSES_TID), pause.operation.as_deref().unwrap_or("no operation"));
    events.span(track, "safepoint", operation, [pause.start_ns, pause.total_ns], args)
}

/// Each node is followed by its children. Whole microseconds keep a child within its parent in any reader.
fn call_tree(tree: &Stacks, labels: &Labels, start_ns: u64, events: &mut Events<'_>) -> io::Result<()> {
    let track = (TREE_PID, TREE_PID);
    events.name("process_name", track, "Call tree")?;
    events.name("thread_name", track, "CPU time of all threads, summed: not in order of time")?;
    let totals = tree.totals();
    // Where each node's next child begins.
    let mut starts = vec![start_ns / 1000 * 1000];
    for (node, &total) in tree.nodes.iter().zip(&totals).skip(1) {
        let (start, length) = (starts[node.parent as usize], total as u64 / 1000 * 1000);
        starts[node.parent as usize] = start.saturating_add(length);
        starts.push(start);
        let args = if node.count > 0.0 { json!({"calls": node.count as u64}) } else { json!({}) };
        events.span(track, "call tree", &labels.texts[node.label as usize], [start, length], args)?;
    }
    Ok(())
}
