//! Sums chunks, and makes a profile of the sum. Needs neither root nor a JVM.
//!
//! A chunk may come from a file, so an id that refers to nothing is passed over.

mod contexts;
mod events;
mod ids;
mod probe_cost;
mod weights;

use crate::model::{
    Chunk, Counts, Definitions, Figures, Frame, Lost, Method, MethodId, Node, NodeIndex, Overhead, Profile,
    Run, Source, Spot, Step, Thread, ThreadFigures, ThreadId, Walks,
};
use events::Events;
use ids::Ids;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::collections::BTreeMap;

/// Beyond this many pairs of thread and place, new pairs forget their thread.
const MAX_SPOTS: usize = 1 << 20;
/// At this many steps in the timeline, neighbours are joined.
const MAX_STEPS: usize = 1 << 13;

#[derive(Default)]
pub struct Ledger {
    run: Run,
    methods: FxHashMap<MethodId, Method>,
    threads: Vec<Thread>,
    trees: FxHashMap<u32, Option<ThreadId>>,
    nodes: Vec<Node>,
    frames: Vec<Frame>,
    bridges: Vec<(MethodId, MethodId)>,
    is_cut: bool,
    sums: Sums,
}

#[derive(Default)]
struct Sums {
    duration_ns: u64,
    timeline: Vec<Step>,
    /// In the order in which they came, which is near that of their nodes and frames, and so kind to the caches.
    counts: IndexMap<NodeIndex, Counts, FxBuildHasher>,
    samples: IndexMap<Spot, u64, FxBuildHasher>,
    entries: FxHashMap<(MethodId, Option<MethodId>), u64>,
    times: FxHashMap<ThreadId, ThreadFigures>,
    events: Events,
    walks: Walks,
    overhead: Overhead,
    lost: BTreeMap<Lost, u64>,
}

fn grow(sum: &mut u64, amount: u64) {
    *sum = sum.saturating_add(amount);
}

fn extend_timeline(timeline: &mut Vec<Step>, figures: &Figures) {
    let cpu_ns = figures.times.iter().map(|(_, thread)| thread.times.cpu_ns).fold(0, u64::saturating_add);
    let step = Step { start_ns: figures.start_ns, end_ns: figures.end_ns, cpu_ns };
    timeline.extend((step.start_ns < step.end_ns).then_some(step));
    if timeline.len() >= MAX_STEPS {
        let join = |&[first, second]: &[Step; 2]| Step {
            start_ns: first.start_ns,
            end_ns: second.end_ns,
            cpu_ns: first.cpu_ns.saturating_add(second.cpu_ns),
        };
        *timeline = timeline.as_chunks().0.iter().map(join).collect();
    }
}

impl Ledger {
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// By its key in the chunks.
    pub fn method(&self, key: MethodId) -> Option<&Method> {
        self.methods.get(&key)
    }

    pub fn thread(&self, id: ThreadId) -> Option<&Thread> {
        self.threads.get(id as usize)
    }

    pub fn add(&mut self, chunk: Chunk) {
        self.define(chunk.definitions);
        self.count(chunk.figures);
    }

    pub fn define(&mut self, definitions: Definitions) {
        let Definitions { run, methods, threads, trees, nodes, frames, bridges, is_cut } = definitions;
        if let Some(run) = run {
            self.run = run;
        }
        self.methods.extend(methods);
        self.trees.extend(trees);
        self.bridges.extend(bridges);
        self.is_cut |= is_cut;
        for (id, thread) in threads {
            if id as usize == self.threads.len() {
                self.threads.push(thread);
            } else if let Some(known) = self.threads.get_mut(id as usize) {
                *known = thread;
            }
        }
        let earlier = |parent: Option<u32>, count: usize| parent.filter(|&parent| (parent as usize) < count);
        for node in nodes {
            self.nodes.push(Node { parent: earlier(node.parent, self.nodes.len()), ..node });
        }
        for frame in frames {
            self.frames.push(Frame { parent: earlier(frame.parent, self.frames.len()), ..frame });
        }
    }

    pub fn count(&mut self, mut figures: Figures) {
        let sums = &mut self.sums;
        sums.events.add(&mut figures, self.run.slow);
        grow(&mut sums.duration_ns, figures.end_ns.saturating_sub(figures.start_ns));
        extend_timeline(&mut sums.timeline, &figures);
        for (node, counts) in figures.counts {
            *sums.counts.entry(node).or_default() += counts;
        }
        for (mut spot, count) in figures.samples {
            if sums.samples.len() >= MAX_SPOTS && !sums.samples.contains_key(&spot) {
                spot.thread = None;
            }
            grow(sums.samples.entry(spot).or_default(), count);
        }
        for (callee, caller, calls) in figures.entries {
            grow(sums.entries.entry((callee, caller)).or_default(), calls);
        }
        for (thread, times) in figures.times {
            let sum = sums.times.entry(thread).or_default();
            *sum = sum.combine(times, u64::saturating_add);
        }
        grow(&mut sums.walks.samples, figures.walks.samples);
        grow(&mut sums.walks.java, figures.walks.java);
        grow(&mut sums.walks.whole, figures.walks.whole);
        grow(&mut sums.overhead.loader_ns, figures.loader_ns);
        grow(&mut sums.overhead.probes_ns, figures.unsampled_probes_ns);
        for (lost, count) in figures.lost.into_iter().filter(|&(_, count)| count > 0) {
            grow(sums.lost.entry(lost).or_default(), count);
        }
    }

    /// The profile of these figures alone. Afterwards the sums are empty; what was defined stays.
    pub fn window(&mut self, figures: impl IntoIterator<Item = Figures>) -> Profile {
        self.sums = Sums::default();
        figures.into_iter().for_each(|figures| self.count(figures));
        let profile = self.profile();
        self.sums = Sums::default();
        profile
    }

    pub fn profile(&self) -> Profile {
        let sums = &self.sums;
        let mut profile = Profile {
            run: self.run.clone(),
            duration_ns: sums.duration_ns,
            timeline: sums.timeline.clone(),
            walks: (self.run.source != Source::Usdt).then_some(sums.walks),
            overhead: Overhead { ..sums.overhead },
            lost: sums.lost.clone(),
            ..Profile::default()
        };
        let mut ids = Ids::new(self);
        contexts::build(self, &mut ids, &mut profile);
        sums.events.report(self, &mut ids, &mut profile);
        for (id, thread) in (0..).zip(&self.threads) {
            profile.threads.push(Thread {
                parent: ids.thread(thread.parent).filter(|&parent| parent < id),
                start: ids.stack(thread.start),
                times: sums.times.get(&id).map(|figures| figures.times).unwrap_or_default(),
                ..thread.clone()
            });
        }
        profile.lose(Lost::SkippedMethods, self.run.skipped.len() as u64);
        profile.lose(Lost::DroppedMethods, self.run.dropped.len() as u64);
        ids.finish(&mut profile);
        profile.overhead.probes_ns = profile.overhead.probes_ns.min(profile.cpu_ns());
        let is_partial = self.run.was_cut_short || profile.lost.contains_key(&Lost::UncountedCalls);
        profile.methods.iter_mut().for_each(|method| method.partial |= is_partial && method.traced);
        profile
    }
}
