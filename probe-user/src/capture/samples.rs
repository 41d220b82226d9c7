//! CPU samples, weighted so that each thread's add up to the scheduler's count.

use super::{contexts::Place, stacks::Path};
use crate::model::Cpu;
use probe_common::tree::Key;
use rustc_hash::FxHashMap;

/// Threads with fewer samples are weighted together: alone, one that was never sampled would count for nothing.
const ENOUGH_SAMPLES: u64 = 20;
/// Beyond this many pairs of thread and place, new pairs forget their thread.
const MAX_ENTRIES: usize = 1 << 20;
const POOLED: u32 = u32::MAX;

/// Where a sample fell.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Spot {
    pub place: Place,
    /// What ran above the place.
    pub path: Path,
    pub in_probe: bool,
    /// The caller of the outermost woven method, and that method.
    pub entry: Option<(Key, Key)>,
}

impl Spot {
    pub fn at(place: Place, in_probe: bool) -> Self {
        Self { place, path: Path::default(), in_probe, entry: None }
    }
}

#[derive(Default)]
pub struct Samples {
    /// By a thread's serial.
    counts: FxHashMap<(u32, Spot), u64>,
    weights: FxHashMap<u32, f64>,
}

impl Samples {
    pub fn add(&mut self, thread: u32, spot: Spot, count: u64) {
        let thread = match self.counts.len() < MAX_ENTRIES || self.counts.contains_key(&(thread, spot)) {
            true => thread,
            false => POOLED,
        };
        *self.counts.entry((thread, spot)).or_default() += count;
    }

    /// `threads` gives each serial with its CPU time.
    pub fn weigh(&mut self, threads: impl Iterator<Item = (u32, u64)>) {
        let mut totals = FxHashMap::<u32, u64>::default();
        for (&(thread, _), count) in &self.counts {
            *totals.entry(thread).or_default() += count;
        }
        let is_overfull = totals.contains_key(&POOLED);
        let (mut pooled_ns, mut pooled_samples) = (0, totals.values().sum::<u64>());
        for (thread, cpu_ns) in threads {
            match totals.get(&thread) {
                Some(&count) if count >= ENOUGH_SAMPLES && !is_overfull => {
                    self.weights.insert(thread, cpu_ns as f64 / count as f64);
                    pooled_samples -= count;
                }
                _ => pooled_ns += cpu_ns,
            }
        }
        self.weights.insert(POOLED, pooled_ns as f64 / pooled_samples.max(1) as f64);
    }

    /// Each with its thread's serial.
    pub fn weighted(&self) -> impl Iterator<Item = (u32, Spot, Cpu)> {
        self.counts.iter().map(|(&(thread, spot), &count)| {
            let weight = self.weights.get(&thread).or(self.weights.get(&POOLED));
            (thread, spot, Cpu::sampled(count, weight.copied().unwrap_or(0.0)))
        })
    }

    pub fn in_probes_ns(&self) -> u64 {
        self.weighted().filter(|(_, spot, _)| spot.in_probe).map(|(_, _, cpu)| cpu.ns).sum::<f64>() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use probe_common::tree::NodeId;

    #[test]
    fn short_threads_keep_the_time_of_those_never_sampled() {
        let mut samples = Samples::default();
        let spot = |index, in_probe| Spot::at(Place { node: NodeId::at(index), beyond: None }, in_probe);
        samples.add(0, spot(2, false), 75);
        samples.add(0, spot(2, true), 25);
        (1..=10).for_each(|thread| samples.add(thread, spot(3, false), 1));
        samples.weigh([(0, 200_000)].into_iter().chain((1..=100).map(|thread| (thread, 100))));

        let time = |index| {
            samples
                .weighted()
                .filter(|(_, at, _)| *at == spot(index, false))
                .map(|(_, _, cpu)| cpu.ns)
                .sum::<f64>()
        };
        assert_eq!((time(2), time(3), samples.in_probes_ns()), (150_000.0, 10_000.0, 50_000));
    }
}
