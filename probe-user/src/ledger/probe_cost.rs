//! Takes the cost of HotSpot's method probes out of the times that were measured between them.
//!
//! The cost is calibrated on the run itself: the share of samples that fell in the probes, spread over the
//! probes that fired. Each call pays for its entry, and its caller for its return.

use super::Ledger;
use crate::model::{Context, Cpu, MethodId, Probe, Spot};
use rustc_hash::FxHashMap;

/// A method's measured time is used if it exceeds the probes' share of it by this factor.
const MEASURABLE: f64 = 2.0;
/// The scheduler's count of CPU time lags by up to a tick, which would swamp a short run.
const LAG_NS: f64 = 1e7;

/// Each context's own CPU time; `None` where too little would be left to tell.
pub fn subtract(ledger: &Ledger, contexts: &[Context], samples: &[(Spot, u64, Cpu)]) -> Vec<Option<Cpu>> {
    if ledger.is_cut {
        // Calls are then not counted where their time is.
        return Vec::new();
    }
    let mut probes: Vec<[f64; 2]> = contexts.iter().map(|context| [context.calls as f64, 0.0]).collect();
    for context in contexts {
        if let Some(parent) = context.parent {
            probes[parent as usize][1] += context.calls as f64;
        }
    }
    let count = |is_wanted: &dyn Fn(&Spot) -> bool| {
        let wanted = samples.iter().filter(|(spot, ..)| spot.node.is_some() && is_wanted(spot));
        wanted.map(|&(_, count, _)| count as f64).sum::<f64>()
    };
    let ns_per_sample =
        contexts.iter().map(|context| context.cpu.ns).sum::<f64>() / count(&|_| true).max(1.0);
    let cost_of_one = [Probe::Entry, Probe::Return].map(|probe| {
        let fired: f64 = probes.iter().map(|probes| probes[probe as usize]).sum();
        count(&|spot| spot.probe == Some(probe)) * ns_per_sample / fired.max(1.0)
    });
    log::debug!("a probe costs {cost_of_one:.0?} ns at entry and return");

    let costs: Vec<_> =
        probes.iter().map(|probes| probes[0] * cost_of_one[0] + probes[1] * cost_of_one[1]).collect();
    let mut surplus = FxHashMap::<MethodId, f64>::default();
    for (context, cost) in contexts.iter().zip(&costs) {
        *surplus.entry(context.method).or_default() += context.cpu.ns - MEASURABLE * cost;
    }
    let unstolen = unstolen_share(ledger);
    // The cost of a probe varies by about a tenth with the state of the caches.
    let corrected = |(context, cost): (&Context, &f64)| {
        let cpu = Cpu { ns: (context.cpu.ns - cost).max(0.0) * unstolen, variance: (cost / 10.0).powi(2) };
        (surplus[&context.method] >= 0.0).then_some(cpu)
    };
    contexts.iter().zip(&costs).map(corrected).collect()
}

/// The share of measured on-CPU time that the scheduler counts as the threads' own.
fn unstolen_share(ledger: &Ledger) -> f64 {
    let probed = || ledger.sums.times.values().filter(|figures| figures.on_cpu_ns > 0);
    let counted: f64 = probed().map(|figures| figures.times.cpu_ns as f64).sum();
    ((counted + LAG_NS) / probed().map(|figures| figures.on_cpu_ns as f64).sum::<f64>()).min(1.0)
}
