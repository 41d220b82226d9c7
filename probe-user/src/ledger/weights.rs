//! Weighs CPU samples so that each thread's add up to the scheduler's count.

use super::Sums;
use crate::model::{Cpu, Spot, ThreadId};
use rustc_hash::FxHashMap;

/// Threads with fewer samples are weighted together: alone, one that was never sampled would count for nothing.
const ENOUGH_SAMPLES: f64 = 20.0;

pub fn weighted(sums: &Sums) -> Vec<(Spot, u64, Cpu)> {
    let mut totals = FxHashMap::<Option<ThreadId>, f64>::default();
    for (spot, &count) in &sums.samples {
        *totals.entry(spot.thread).or_default() += count as f64;
    }
    let is_overfull = totals.contains_key(&None);
    let (mut pooled_ns, mut pooled_samples) = (0.0, totals.values().sum::<f64>());
    let mut weights = FxHashMap::default();
    for (&thread, figures) in &sums.times {
        let cpu_ns = figures.times.cpu_ns as f64;
        match totals.get(&Some(thread)) {
            Some(&count) if count >= ENOUGH_SAMPLES && !is_overfull => {
                weights.insert(Some(thread), cpu_ns / count);
                pooled_samples -= count;
            }
            _ => pooled_ns += cpu_ns,
        }
    }
    let pooled = pooled_ns / pooled_samples.max(1.0);
    let weigh = |(&spot, &count): (&Spot, &u64)| {
        (spot, count, Cpu::sampled(count, weights.get(&spot.thread).copied().unwrap_or(pooled)))
    };
    sums.samples.iter().map(weigh).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_threads_keep_the_time_of_those_never_sampled() {
        let mut sums = Sums::default();
        let spot = |thread, node| Spot { thread: Some(thread), node: Some(node), ..Spot::default() };
        sums.samples.extend([(spot(0, 0), 75), (spot(0, 1), 25)]);
        sums.samples.extend((1..=10).map(|thread| (spot(thread, 2), 1)));
        for thread in 0..=100 {
            sums.times.entry(thread).or_default().times.cpu_ns = if thread == 0 { 200_000 } else { 100 };
        }
        let mut times = [0.0; 3];
        weighted(&sums).iter().for_each(|(spot, _, cpu)| times[spot.node.unwrap() as usize] += cpu.ns);
        assert_eq!(times, [150_000.0, 50_000.0, 10_000.0]);
    }
}
