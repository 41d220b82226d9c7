//! Keeps weaving within its share of the JVM's CPU time, by taking the probes out of the hottest small methods.

use super::{Capture, weaver::Weaver};
use crate::{
    hotspot::{Jvm, MethodName},
    model::{Chunk, MethodId},
    plan::{Plan, Request, Selection},
    rewrite::signature,
    target::Target,
};
use anyhow::Result;
use probe_common::{
    protocol::{ClassId, Command},
    tree::Key,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::{collections::BTreeSet, time::Duration};

/// Probes cost more than the samples in them show, since they also hinder the JIT. Measured on H2.
const HIDDEN_COST: f64 = 0.5;
/// The most that a compiled probe costs: a plain one, and one that calls the helper. More is seen only until the JIT
/// has caught up, and is no reason to drop a method.
const COUNTING_NS: f64 = 40.0;
const CALLING_NS: f64 = 400.0;
/// Shares of the budget: at which to act, since the rest of tracing costs something too, and what to aim for, so
/// that few batches are needed.
const TRIGGER: f64 = 0.6;
const AIM: f64 = 0.25;
/// Fewer samples in probes may be chance.
const EVIDENCE: u64 = 10;
/// A window is this long at most, so that a burst is not hidden by a calm before it.
const WINDOW_NS: u64 = 3_000_000_000;
/// HotSpot inlines methods of this size wherever it can.
const SMALL_BYTES: f64 = 35.0;

const SCOUTING_TIME: Duration = Duration::from_millis(250);
const SCOUTING_RATE: u32 = 1000;
/// So many matching methods, inlined into the hot code of a JVM that uses this much of a core, are over any budget.
const DENSE_METHODS: usize = 50;
const BUSY_CORES: f64 = 0.2;

#[derive(Default)]
pub struct Budget {
    share: f64,
    window: Window,
    batches: u32,
    bridges: FxHashSet<(Key, Key)>,
}

#[derive(Default)]
struct Window {
    ns: u64,
    cpu_ns: u64,
    samples: u64,
    in_probes: u64,
    calls: FxHashMap<Key, u64>,
}

impl Budget {
    pub fn new(share: f64) -> Self {
        Self { share, ..Self::default() }
    }
}

/// Samples the JVM for a moment, and returns the methods that would swamp the budget from the start.
pub fn scout(target: &Target, request: &Request) -> Result<FxHashSet<MethodName>> {
    let cpu_before = target.cpu_time()?;
    std::thread::sleep(SCOUTING_TIME / 5);
    if (target.cpu_time()? - cpu_before).div_duration_f64(SCOUTING_TIME / 5) < BUSY_CORES {
        return Ok(FxHashSet::default());
    }
    let jvm = Jvm::inspect(target)?;
    let mut capture = Capture::start(target, jvm, &Plan::sampling(request, SCOUTING_RATE), None)?;
    std::thread::sleep(SCOUTING_TIME);
    capture.drain();
    let mut hot = capture.walked.frames.inlined_methods(&capture.jvm);
    hot.retain(|method| may_drop(&request.selection, &format!("{}.{}", method.class, method.name)));
    Ok(if hot.len() >= DENSE_METHODS { hot } else { FxHashSet::default() })
}

/// The part of `cpu_ns` that `some` of `all` samples stand for.
fn sampled_ns(cpu_ns: u64, some: u64, all: u64) -> f64 {
    cpu_ns as f64 * some as f64 / all.max(1) as f64
}

fn may_drop(selection: &Selection, method: &str) -> bool {
    selection.selects(method) && !selection.names(method)
}

/// The methods to drop so that only `kept_share` of the calls remain: the most called first, and small before large.
fn choose(calls: &FxHashMap<Key, u64>, kept_share: f64, length: impl Fn(Key) -> Option<u16>) -> Vec<Key> {
    let all: f64 = calls.values().map(|&calls| calls as f64).sum();
    let scored = |(&key, &calls): (&Key, &u64)| {
        Some((calls as f64 * (1.0 + SMALL_BYTES / f64::from(length(key)?.max(10))), key))
    };
    let mut candidates: Vec<_> = calls.iter().filter_map(scored).collect();
    candidates.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    // If those that must stay are over the aim, a method that adds little to them may stay as well.
    let droppable: f64 = candidates.iter().map(|(_, key)| calls[key] as f64).sum();
    let mut excess = (all * (1.0 - kept_share)).min(droppable - all * kept_share / 2.0);
    let mut is_needed = |key: &Key| {
        excess -= calls[key] as f64;
        excess + calls[key] as f64 > 0.0
    };
    candidates.into_iter().map(|(_, key)| key).take_while(|key| is_needed(key)).collect()
}

impl Capture<'_> {
    /// Adds to the chunk what the probes cost unseen, and acts on it.
    pub(super) fn mind_budget(&mut self, chunk: &mut Chunk, is_last: bool) {
        let Some(weave) = &self.weave else { return };
        let figures = &mut chunk.figures;
        let cpu_ns: u64 = figures.times.iter().map(|(_, thread)| thread.times.cpu_ns).sum();
        let in_probes: u64 =
            figures.samples.iter().filter(|(spot, _)| spot.probe.is_some()).map(|(_, count)| count).sum();
        figures.unsampled_probes_ns +=
            (HIDDEN_COST * sampled_ns(cpu_ns, in_probes, figures.walks.samples)) as u64;
        let Some(budget) = &mut self.budget else { return };

        let window = &mut budget.window;
        (window.ns, window.cpu_ns) = (window.ns + figures.end_ns - figures.start_ns, window.cpu_ns + cpu_ns);
        (window.samples, window.in_probes) =
            (window.samples + figures.walks.samples, window.in_probes + in_probes);
        for (node, counts) in figures.counts.iter().filter(|(_, counts)| counts.calls > 0) {
            let calls = window.calls.entry(self.nodes.edge(*node).1).or_default();
            *calls = calls.saturating_add(counts.calls);
        }
        let most_ns =
            if self.plan.request.latency || self.plan.request.objects { CALLING_NS } else { COUNTING_NS };
        let seen_ns = (1.0 + HIDDEN_COST) * sampled_ns(window.cpu_ns, window.in_probes, window.samples);
        let cost_ns = seen_ns.min(most_ns * window.calls.values().map(|&calls| calls as f64).sum::<f64>());
        let share = cost_ns / window.cpu_ns.max(window.ns).max(1) as f64;

        let mut classes = BTreeSet::new();
        if share > TRIGGER * budget.share && window.in_probes >= EVIDENCE && !is_last {
            let mut weaver = weave.weaver();
            let length = |key| {
                let entry = weaver.entry(key).filter(|entry| entry.dropped.is_none())?;
                may_drop(&weave.selection, &entry.method.qualified_name()).then_some(entry.facts.length)
            };
            // A JVM that is relieved of its probes makes more calls in the same time.
            let kept_share = AIM * budget.share / share * (1.0 - share).max(0.2);
            for key in choose(&window.calls, kept_share, length) {
                classes.insert(weaver.drop_method(key, figures.end_ns));
                chunk
                    .definitions
                    .methods
                    .extend(weaver.method(key).map(|method| (key as MethodId, method.clone())));
            }
        }
        if !classes.is_empty() || window.ns >= WINDOW_NS {
            budget.window = Window::default();
        }
        if is_last || !classes.is_empty() {
            let new = bridges(&weave.weaver(), self.nodes.edges())
                .into_iter()
                .filter(|&edge| budget.bridges.insert(edge));
            chunk
                .definitions
                .bridges
                .extend(new.map(|(caller, callee)| (caller as MethodId, callee as MethodId)));
        }
        if let Some(helper) = self.helper.as_ref().filter(|_| !classes.is_empty()) {
            budget.batches += 1;
            log::debug!(
                "probes cost {:.1}%; batch {} changes {} classes",
                100.0 * share,
                budget.batches,
                classes.len()
            );
            let _ = helper.call::<Vec<(ClassId, String)>>(&Command::Retransform {
                names: classes.into_iter().collect(),
            });
        }
    }
}

/// The edges that may lead through a dropped method, as far as the bytecode and the calls so far tell.
fn bridges(weaver: &Weaver, edges: impl Iterator<Item = (Option<Key>, Key)>) -> Vec<(Key, Key)> {
    let signature_of =
        |key| weaver.entry(key).map(|entry| signature(&entry.method.name, &entry.method.descriptor));
    let mut dropped = FxHashMap::<_, Vec<_>>::default();
    for (key, _) in weaver.entries().filter(|(_, entry)| entry.dropped.is_some()) {
        dropped.entry(signature_of(key)).or_default().push(key);
    }
    let mut callees = FxHashMap::<Key, FxHashSet<Key>>::default();
    for (caller, callee) in edges.filter(|_| !dropped.is_empty()) {
        if let Some(caller) = caller {
            callees.entry(caller).or_default().insert(callee);
        }
    }
    let named = |key| weaver.entry(key).map_or(&[][..], |entry| &entry.facts.calls);
    let is_dropped = |key: &Key| weaver.entry(*key).is_some_and(|entry| entry.dropped.is_some());
    let mut bridges = Vec::new();
    for (&caller, own) in callees.iter().filter(|(caller, _)| !is_dropped(caller)) {
        let (mut reached, mut pending, mut beyond) =
            (FxHashSet::default(), vec![caller], FxHashSet::default());
        while let Some(key) = pending.pop() {
            let seen = || callees.get(&key).into_iter().flatten().copied();
            if key != caller {
                beyond.extend(named(key).iter().copied().chain(seen().filter_map(signature_of)));
            }
            let by_name =
                named(key).iter().filter_map(|&callee| dropped.get(&Some(callee))).flatten().copied();
            pending.extend(by_name.chain(seen().filter(is_dropped)).filter(|&next| reached.insert(next)));
        }
        // A callee that the caller does not name is reached through some other method, which may be a dropped one.
        let may_bridge = |callee: &&Key| {
            signature_of(**callee).is_some_and(|callee| {
                beyond.contains(&callee) || (!beyond.is_empty() && !named(caller).contains(&callee))
            })
        };
        bridges.extend(own.iter().filter(may_bridge).map(|&callee| (caller, callee)));
    }
    bridges.sort_unstable();
    bridges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fewest_methods_go_and_never_one_that_must_stay() {
        let calls = [(1, 600), (2, 300), (3, 90), (4, 10)].into_iter().collect();
        assert_eq!(choose(&calls, 0.5, |_| Some(20)), [1]);
        assert_eq!(choose(&calls, 0.05, |_| Some(20)), [1, 2, 3]);
        assert_eq!(choose(&calls, 0.75, |key| Some(if key == 2 { 10 } else { 2000 })), [2]);
        assert_eq!(choose(&calls, 0.05, |key| (key != 1).then_some(20)), [2, 3]);
    }
}
