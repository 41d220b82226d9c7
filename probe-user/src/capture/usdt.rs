//! The `usdt` source: names what the kernel counted, and takes the probes' own cost out of the times.

use super::{
    contexts::{Contexts, Place},
    helper::Helper,
    kernel::Kernel,
    samples::{Samples, Spot},
};
use crate::{
    hotspot::{Jvm, MethodName, Site},
    model::{Context, Cpu, Method},
    plan::{METHOD_ENTRY, METHOD_RETURN},
};
use probe_common::{
    kernel::{Sample, tag},
    tree::{Arena, Key, NodeId},
};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// A pc this close to a site is in the function that HotSpot calls to fire it.
const PROBE_FUNCTION_BYTES: u64 = 512;
/// A method's measured time is used if it exceeds the probes' share of it by this factor.
const MEASURABLE: f64 = 2.0;
/// Bounds our memory against a JVM that makes up names without end.
const MAX_NAME_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Usdt {
    sites: Vec<u64>,
    /// Class name, method name and descriptor.
    symbols: FxHashMap<Key, [Option<Vec<u8>>; 3]>,
    name_bytes: usize,
    undescribed: BTreeSet<Vec<u8>>,
    described: FxHashMap<MethodName, Method>,
    /// Samples inside traced calls, and those of them in a probe: after an entry, and after a return.
    samples_in_calls: u64,
    samples_in_probes: [u64; 2],
}

impl Usdt {
    pub fn new(sites: &[Site]) -> Self {
        let of_methods = sites.iter().filter(|site| [METHOD_ENTRY, METHOD_RETURN].contains(&site.probe));
        Self { sites: of_methods.map(|site| site.address).collect(), ..Self::default() }
    }

    pub fn name(&mut self, tag: u32, key: Key, text: Vec<u8>) {
        self.name_bytes += text.len() + 64;
        if self.name_bytes < MAX_NAME_BYTES {
            if tag == tag::CLASS_NAME {
                self.undescribed.insert(text.clone());
            }
            self.symbols.entry(key).or_default()[(tag - tag::CLASS_NAME) as usize] = Some(text);
        }
    }

    /// Asks the helper about new classes, before they can be unloaded.
    pub fn describe(&mut self, jvm: &Jvm, helper: &Helper) {
        let names = std::mem::take(&mut self.undescribed);
        let names = names.iter().map(|class| MethodName::from_symbols(class, b"", b"").class);
        for class in helper.describe(names).unwrap_or_default() {
            for found in class.methods.filter(|_| self.name_bytes < MAX_NAME_BYTES).into_iter().flatten() {
                let name = MethodName {
                    class: class.id.name.clone(),
                    name: found.name,
                    descriptor: found.descriptor,
                };
                let size = 256 + name.class.len() + name.name.len() + name.descriptor.len();
                let method = self.described.entry(name).or_insert_with(|| {
                    self.name_bytes += size;
                    Method {
                        loader: Some(class.id.loader.clone()),
                        source_file: class.source_file.clone(),
                        line: found.line,
                        partial: jvm.is_intrinsic(found.jmethod_id),
                        ..Method::default()
                    }
                });
                // The probes give names only, so the classes of several loaders are counted as one.
                if method.loader.as_ref() != Some(&class.id.loader) {
                    method.loader = None;
                }
            }
        }
    }

    pub fn locate(&mut self, kernel: &Kernel, sample: &Sample) -> Spot {
        let trees = kernel.trees();
        let in_probe = self.sites.iter().any(|site| site.abs_diff(sample.pc) < PROBE_FUNCTION_BYTES);
        let node = sample.position.node;
        if node != NodeId::NONE && trees.node(node).is_some_and(|node| node.key.get() != 0) {
            self.samples_in_calls += 1;
            self.samples_in_probes[usize::from(sample.after_return != 0)] += u64::from(in_probe);
        }
        Spot::at(Place::of(&trees, sample.position), in_probe)
    }

    /// Replaces the times between probes with the methods' own.
    pub fn correct(&self, contexts: &mut Contexts<'_>, samples: &Samples, unstolen_share: f64) {
        let measured = match contexts.is_cut() {
            // Calls are then not counted where their time is, so their cost cannot be subtracted.
            true => Vec::new(),
            false => self.without_probes(contexts.all()),
        };
        contexts.all().iter_mut().for_each(|context| context.cpu = Cpu::default());
        for (_, spot, cpu) in samples.weighted().filter(|(_, spot, _)| !spot.in_probe) {
            contexts.add_sample(None, &spot, &[], cpu);
        }
        for (context, measured) in contexts.all().iter_mut().zip(measured) {
            if let Some(cpu) = measured {
                context.cpu = Cpu { ns: cpu.ns * unstolen_share, ..cpu };
            }
        }
    }

    pub fn method(&self, key: Key) -> Option<Method> {
        let [class, name, descriptor] = self.symbols.get(&key)?.each_ref().map(Option::as_deref);
        let name = MethodName::from_symbols(class?, name?, descriptor?);
        let extras = self.described.get(&name).cloned().unwrap_or_default();
        Some(Method {
            class: name.class,
            name: name.name,
            descriptor: name.descriptor,
            traced: true,
            ..extras
        })
    }

    /// Each context's measured CPU time less the probes' cost; `None` where too little would be left to tell.
    ///
    /// The cost is calibrated on the run itself: the share of samples that fell in the probes, spread over
    /// the probes that fired. Each call pays for its entry, and its caller for its return.
    fn without_probes(&self, contexts: &[Context]) -> Vec<Option<Cpu>> {
        let mut probes: Vec<[f64; 2]> = contexts.iter().map(|context| [context.calls as f64, 0.0]).collect();
        for context in contexts {
            if let Some(parent) = context.parent {
                probes[parent as usize][1] += context.calls as f64;
            }
        }
        let ns_per_sample =
            contexts.iter().map(|context| context.cpu.ns).sum::<f64>() / self.samples_in_calls.max(1) as f64;
        let cost_of_one = [0, 1].map(|kind| {
            let fired: f64 = probes.iter().map(|probes| probes[kind]).sum();
            self.samples_in_probes[kind] as f64 * ns_per_sample / fired.max(1.0)
        });
        log::debug!("a probe costs {cost_of_one:.0?} ns at entry and return");
        let costs: Vec<_> =
            probes.iter().map(|probes| probes[0] * cost_of_one[0] + probes[1] * cost_of_one[1]).collect();

        let mut surplus = FxHashMap::<u32, f64>::default();
        for (context, cost) in contexts.iter().zip(&costs) {
            *surplus.entry(context.method).or_default() += context.cpu.ns - MEASURABLE * cost;
        }
        // The cost of a probe varies by about a tenth with the state of the caches.
        let corrected = |(context, cost): (&Context, &f64)| {
            let cpu = Cpu { ns: (context.cpu.ns - cost).max(0.0), variance: (cost / 10.0).powi(2) };
            (surplus[&context.method] >= 0.0).then_some(cpu)
        };
        contexts.iter().zip(&costs).map(corrected).collect()
    }
}
