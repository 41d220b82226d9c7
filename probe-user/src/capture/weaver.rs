//! Rewrites the classes that the JVM sends, and remembers which method has which key.

use crate::{
    hotspot::{MethodName, intrinsics},
    model::{Dropped, Method, Skipped},
    plan::Selection,
    rewrite::{Facts, Probe, Skip, probe_class, rewrite},
};
use probe_common::{
    protocol::{ClassId, Extras, Loader, Woven},
    tree::Key,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

/// Bounds our memory against a JVM that generates classes without end.
const MAX_NAME_BYTES: usize = 128 << 20;
/// Counted against that limit for each method, beside its names.
const RECORD_BYTES: usize = 256;

/// A loader's label and a source file's name are copied into every method of a class.
const MAX_LABEL_BYTES: usize = 512;

pub struct Entry {
    pub method: Method,
    pub facts: Facts,
    /// Whether the budget took its probes out, and when; or never let it have any.
    pub dropped: Option<Option<u64>>,
    /// Why it has no probes.
    skipped: Option<String>,
}

#[derive(Default)]
pub struct Weaver {
    selection: Selection,
    /// The probe class's internal name.
    probe: String,
    extras: Extras,
    /// Those that are too hot to be woven at all.
    pub left_out: FxHashSet<MethodName>,
    /// Indexed by key, less one.
    entries: Vec<Entry>,
    /// A name has several keys if several loaders define its class.
    keys: FxHashMap<MethodName, Vec<Key>>,
    seen: FxHashSet<ClassId>,
    unreadable: BTreeMap<String, u64>,
    name_bytes: usize,
    pub has_changed: bool,
}

pub fn is_off_limits(class: &str) -> bool {
    class.starts_with(probe_class::PREFIX) || intrinsics::is_generated(class)
}

/// Keeps the end, where a loader has its serial number.
fn shortened(label: String) -> String {
    label[label.ceil_char_boundary(label.len().saturating_sub(MAX_LABEL_BYTES))..].to_owned()
}

impl Weaver {
    pub fn new(selection: Selection, extras: Extras) -> Self {
        Self { selection, extras, ..Self::default() }
    }

    pub fn use_probe_class(&mut self, name: &str) {
        self.probe = name.replace('.', "/");
    }

    pub fn weave(&mut self, Loader { label, sees_probe }: Loader, bytes: &[u8]) -> Option<Woven> {
        if self.name_bytes > MAX_NAME_BYTES {
            *self.unreadable.entry("jvmprobe's table of methods is full".into()).or_default() += 1;
            return None;
        }
        let (class, extras, loader) = (self.probe.clone(), self.extras, shortened(label));

        let select = |name: &MethodName| {
            let key = self.key_for(name, &loader)?;
            Some((key, self.entries[key as usize - 1].dropped.is_none()))
        };
        let rewritten = match rewrite(bytes, Probe { class: &class, extras }, select) {
            Ok(rewritten) => rewritten,
            Err(reason) => {
                *self.unreadable.entry(reason.to_string()).or_default() += 1;
                return None;
            }
        };
        if !rewritten.methods.is_empty() {
            self.has_changed = true;
            self.seen.insert(ClassId { name: rewritten.class, loader });
        }
        let source_file = rewritten.source_file.map(shortened);
        for (key, outcome) in rewritten.methods {
            let outcome = if sees_probe { outcome } else { Err(Skip::Sandboxed) };
            let entry = &mut self.entries[key as usize - 1];
            entry.method.source_file.clone_from(&source_file);
            entry.skipped = outcome.as_ref().err().map(ToString::to_string);
            let old = std::mem::replace(&mut entry.facts, outcome.unwrap_or_default());
            self.name_bytes += size_of_val(&*entry.facts.calls).saturating_sub(size_of_val(&*old.calls));
            entry.method.line = entry.facts.line;
        }
        rewritten.woven.filter(|_| sees_probe)
    }

    /// A method keeps its key when its class comes by again, as it does when another agent retransforms it.
    fn key_for(&mut self, name: &MethodName, loader: &str) -> Option<Key> {
        if is_off_limits(&name.class) || !self.selection.selects(&format!("{}.{}", name.class, name.name)) {
            return None;
        }
        let keys = self.keys.entry(name.clone()).or_default();
        let is_same = |key: &&Key| self.entries[**key as usize - 1].method.loader.as_deref() == Some(loader);
        keys.iter().rfind(is_same).copied().or_else(|| {
            let dropped = self.left_out.contains(name).then_some(None);
            let MethodName { class, name, descriptor } = name.clone();
            self.name_bytes += RECORD_BYTES + class.len() + name.len() + descriptor.len() + loader.len();
            let method = Method {
                class,
                name,
                descriptor,
                loader: Some(loader.into()),
                traced: true,
                ..Method::default()
            };
            self.entries.push(Entry {
                method,
                facts: Facts::default(),
                dropped,
                skipped: Some("its class could not be read".into()),
            });
            keys.push(self.entries.len() as Key);
            keys.last().copied()
        })
    }

    pub fn has_seen(&self, class: &ClassId) -> bool {
        self.seen.contains(class)
    }

    pub fn refused(&mut self, classes: Vec<(ClassId, String)>) {
        self.has_changed = true;
        let reasons: FxHashMap<_, _> =
            classes.into_iter().map(|(class, why)| ((class.name, Some(class.loader)), why)).collect();
        for entry in self.entries.iter_mut().filter(|_| !reasons.is_empty()) {
            if let Some(why) = reasons.get(&(entry.method.class.clone(), entry.method.loader.clone())) {
                entry.skipped = Some(format!("the JVM refused to retransform its class ({why})"));
            }
        }
    }

    /// The keys of the woven methods that have this one's names.
    pub fn keys(&self, method: &Method) -> Vec<Key> {
        let Method { class, name, descriptor, .. } = method.clone();
        let keys = self.keys.get(&MethodName { class, name, descriptor }).into_iter().flatten();
        keys.copied()
            .filter(|&key| {
                self.entry(key).is_some_and(|entry| entry.skipped.is_none() && entry.dropped.is_none())
            })
            .collect()
    }

    pub fn entry(&self, key: Key) -> Option<&Entry> {
        self.entries.get(usize::try_from(key).ok()?.checked_sub(1)?)
    }

    pub fn entries(&self) -> impl Iterator<Item = (Key, &Entry)> {
        (1..).zip(&self.entries)
    }

    /// `None` unless the method has had probes.
    pub fn method(&self, key: Key) -> Option<&Method> {
        self.entry(key)
            .filter(|entry| entry.skipped.is_none() && entry.dropped != Some(None))
            .map(|entry| &entry.method)
    }

    pub fn woven(&self) -> impl Iterator<Item = &Method> {
        self.entries().filter_map(|(key, _)| self.method(key))
    }

    /// The method has no probes from the next time that its class comes by. Returns that class.
    pub fn drop_method(&mut self, key: Key, at_ns: u64) -> String {
        let entry = &mut self.entries[key as usize - 1];
        (entry.dropped, entry.method.partial, self.has_changed) = (Some(Some(at_ns)), true, true);
        entry.method.class.clone()
    }

    pub fn dropped(&self) -> Vec<Dropped> {
        let dropped = |entry: &Entry| {
            Some(Dropped {
                at_ns: entry.dropped?,
                method: entry.method.qualified_name() + &entry.method.descriptor,
            })
        };
        let mut dropped: Vec<_> = self.entries.iter().filter_map(dropped).collect();
        dropped.sort_by(|a, b| a.method.cmp(&b.method));
        dropped
    }

    pub fn matched(&self) -> impl Iterator<Item = &Method> {
        self.entries.iter().map(|entry| &entry.method)
    }

    pub fn skipped(&self) -> Vec<Skipped> {
        let methods = self.entries.iter().filter_map(|Entry { method, skipped, .. }| {
            Some(Skipped { method: method.qualified_name() + &method.descriptor, reason: skipped.clone()? })
        });
        let mut skipped: Vec<_> = methods.collect();
        skipped.sort();
        skipped
    }

    /// Classes that were left alone without a look at their methods.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.unreadable
            .iter()
            .map(|(reason, count)| format!("{count} classes were not searched for methods: {reason}."))
    }
}
