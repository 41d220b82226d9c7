//! The `usdt` source: names what the kernel counted.

use super::helper::Helper;
use crate::{
    hotspot::{Jvm, MethodName, Site},
    model::{Method, Probe},
};
use probe_common::{
    events::Event,
    kernel::{Sample, tag},
    tree::Key,
};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// A pc this close to a site is in the function that HotSpot calls to fire it.
const PROBE_FUNCTION_BYTES: u64 = 512;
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
}

impl Usdt {
    pub fn new(sites: &[Site]) -> Self {
        let of_methods =
            sites.iter().filter(|site| matches!(site.event, Event::MethodEntry | Event::MethodReturn));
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

    /// The probe that a sample fell in, if any.
    pub fn probe_at(&self, sample: &Sample) -> Option<Probe> {
        let in_probe = self.sites.iter().any(|site| site.abs_diff(sample.pc) < PROBE_FUNCTION_BYTES);
        in_probe.then_some(if sample.after_return == 0 { Probe::Entry } else { Probe::Return })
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
}
