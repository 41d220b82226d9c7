//! Gathers what has changed since the last time into a chunk.

use super::{Capture, clock_ns, nodes::Place, sleepers::Survey, stacks};
use crate::model::{Chunk, Counts, Histogram, Latency, Lost, Method, MethodId, Run};
use probe_common::{
    histogram::{CPU, WALL},
    kernel::{Loss, Thread},
    tree::{Key, Position},
};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use rustix::time::ClockId;
use std::{
    collections::BTreeMap,
    hash::BuildHasher,
    mem::{replace, take},
    sync::atomic::Ordering::SeqCst,
};

/// What earlier chunks have said.
#[derive(Default)]
pub struct Said {
    run: Option<Run>,
    /// A hash of each method.
    methods: FxHashMap<MethodId, u64>,
    /// Keys that were used before their names had arrived.
    unnamed: FxHashSet<MethodId>,
    cut_times: FxHashMap<Position, u64>,
    lost: [u64; Loss::ALL.len()],
    /// By cell of the histograms.
    timed_calls: Vec<u64>,
    end_ns: u64,
    loader_ns: u64,
    cost_ns: u64,
}

impl Capture<'_> {
    /// `end` is given for the last chunk, which also holds what is still under way.
    pub(super) fn harvest(&mut self, end: Option<(u64, Survey)>) -> Chunk {
        let mut live = self.kernel.live_threads();
        let ended_ns = end.map(|(ended_ns, survey)| {
            self.end_waits(&mut live, survey, ended_ns);
            self.add_running_calls(&live, ended_ns);
            ended_ns
        });
        live.iter().for_each(|thread| self.update_thread(thread));
        let mut chunk = take(&mut self.chunk);
        self.nodes.read(&self.kernel.trees(), |tid| self.threads.id(tid), &mut chunk);
        for (position, [_, off_cpu_ns]) in self.kernel.cut_times().unwrap_or_default() {
            let before = self.said.cut_times.insert(position, off_cpu_ns).unwrap_or(0);
            self.add_time(&mut chunk, position, 0, off_cpu_ns.saturating_sub(before));
        }
        if let Some(ended_ns) = ended_ns {
            self.add_unfinished_times(&mut chunk, &live, ended_ns);
        }
        self.walked.harvest(&self.kernel, &mut self.nodes, &mut chunk);
        self.threads.harvest(&mut chunk);
        chunk.figures.waits = take(&mut self.waits).into_values().collect();
        self.add_latencies(&mut chunk);
        chunk.definitions.nodes = self.nodes.definitions();
        self.define_methods(&mut chunk, ended_ns.is_some());
        self.add_losses(&mut chunk);
        let figures = &mut chunk.figures;
        figures.end_ns = ended_ns.unwrap_or_else(|| clock_ns(ClockId::Monotonic)) - self.started_ns;
        figures.start_ns = replace(&mut self.said.end_ns, figures.end_ns);
        if ended_ns.is_none() {
            figures.loader_ns = self.loader_time();
        }
        let cost_ns = self.kernel.control().cost_ns.load(SeqCst);
        figures.unsampled_probes_ns = cost_ns - replace(&mut self.said.cost_ns, cost_ns);
        figures.lost.retain(|&(_, count)| count > 0);
        self.mind_budget(&mut chunk, ended_ns.is_some());
        if let Some(weave) = &self.weave {
            weave.describe(&mut self.run);
        }
        if self.said.run.as_ref() != Some(&self.run) {
            self.said.run = Some(self.run.clone());
            chunk.definitions.run.clone_from(&self.said.run);
        }

        chunk
    }

    /// Our own CPU time since the last call.
    pub(super) fn loader_time(&mut self) -> u64 {
        let now = clock_ns(ClockId::ProcessCPUTime);
        now - replace(&mut self.said.loader_ns, now)
    }

    fn add_time(&mut self, chunk: &mut Chunk, position: Position, cpu_ns: u64, off_cpu_ns: u64) {
        if let Some(node) = self.nodes.find(Place::of(&self.kernel.trees(), position))
            && (cpu_ns, off_cpu_ns) != (0, 0)
        {
            chunk.figures.counts.push((node, Counts { cpu_ns, off_cpu_ns, ..Counts::default() }));
        }
    }

    /// The time since each thread's last event.
    fn add_unfinished_times(&mut self, chunk: &mut Chunk, live: &[Thread], ended_ns: u64) {
        for thread in live {
            let away_ns = if thread.left_ns == 0 { 0 } else { ended_ns.saturating_sub(thread.left_ns) };
            self.add_time(chunk, thread.left_at, 0, away_ns);
            if let Some(frame) =
                self.kernel.frames.get(thread.stack.top as usize).filter(|_| thread.stack.base != 0)
            {
                let cpu_ns = ended_ns.saturating_sub(thread.off_cpu_ns + away_ns + thread.probed_ns);
                self.add_time(chunk, frame.position(), cpu_ns, 0);
            }
        }
        let unmounted =
            self.kernel.trees().slots.iter().filter(|slot| slot.owner() > 0 && slot.unmounted_ns.get() != 0);
        for (position, since_ns) in
            unmounted.map(|slot| (slot.position(), slot.unmounted_ns.get())).collect::<Vec<_>>()
        {
            self.add_time(chunk, position, 0, ended_ns.saturating_sub(since_ns));
        }
    }

    /// A method is defined when it is first used. What is learnt of it later goes into the last chunk.
    fn define_methods(&mut self, chunk: &mut Chunk, is_last: bool) {
        let (definitions, mut said) = (&mut chunk.definitions, take(&mut self.said));
        let used = (definitions.nodes.iter().map(|node| node.method))
            .chain(definitions.frames.iter().map(|frame| frame.method))
            .chain(chunk.figures.entries.iter().filter_map(|&(_, caller, _)| caller))
            .chain(chunk.figures.samples.iter().filter_map(|(spot, _)| Some(spot.entry?.1)));
        said.unnamed.extend(used.filter(|key| !said.methods.contains_key(key)));
        if is_last {
            said.unnamed.extend(said.methods.keys());
        }
        said.unnamed.retain(|&id| {
            let method = stacks::method_of(&self.walked.frames, id as Key)
                .cloned()
                .or_else(|| self.traced_method(id as Key));
            let Some(method) = method else { return true };
            let hash = FxBuildHasher.hash_one(&method);
            if said.methods.insert(id, hash) != Some(hash) {
                definitions.methods.push((id, method));
            }
            false
        });
        self.said = said;
    }

    pub(super) fn traced_method(&self, key: Key) -> Option<Method> {
        self.usdt
            .as_ref()
            .and_then(|usdt| usdt.method(key))
            .or_else(|| self.weave.as_ref()?.weaver().method(key).cloned())
    }

    fn add_latencies(&mut self, chunk: &mut Chunk) {
        let mut latencies = BTreeMap::<MethodId, Latency>::new();
        self.said.timed_calls.resize(self.kernel.histograms.len(), 0);
        for (cell, said) in self.kernel.histograms.iter().zip(&mut self.said.timed_calls) {
            let count = cell.count.load(SeqCst);
            let calls @ 1.. = count.saturating_sub(replace(said, count)) else { continue };
            let Some((key, clocks, ns)) = cell.meaning() else {
                chunk.figures.lost.push((Lost::UntimedCalls, calls));
                continue;
            };
            let Latency { wall, cpu } = latencies.entry(key as MethodId).or_default();
            let bucket = Histogram { counts: [(ns, calls)].into(), max_ns: cell.max_ns.get() };
            [(wall, WALL), (cpu, CPU)]
                .into_iter()
                .filter(|(_, clock)| clocks & clock != 0)
                .for_each(|(all, _)| all.add(&bucket));
        }
        chunk.figures.latencies = latencies.into_iter().collect();
    }

    fn add_losses(&mut self, chunk: &mut Chunk) {
        for ((loss, count), said) in
            Loss::ALL.into_iter().zip(&self.kernel.control().lost).zip(&mut self.said.lost)
        {
            let lost = match loss {
                Loss::EntryWithoutReturn => Lost::MissingReturns,
                Loss::ReturnWithoutEntry => Lost::MissingEntries,
                Loss::EnteredBeforeTracing => Lost::CallsBeforeTracing,
                Loss::CallsWithoutThread => Lost::UncountedCalls,
                Loss::ThreadTableFull => Lost::UntrackedThreadEvents,
                Loss::RingFull => Lost::DroppedRecords,
                Loss::VirtualThreadWaits => Lost::VirtualThreadWaits,
                Loss::Allocations => Lost::Allocations,
            };
            let count = count.load(SeqCst);
            chunk.figures.lost.push((lost, count - replace(said, count)));
        }
    }
}
