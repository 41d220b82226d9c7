//! Corrects a sample's position by the methods that are inlined at its pc.
//!
//! C2 moves an inlined method's work outside the stores that enter and leave its node. So within one
//! compiled frame the thread's position says little, and the JIT's own record decides.

use super::{contexts::Place, samples::Spot};
use crate::{
    hotspot::{
        Jvm, MethodName,
        code::{CodeHeap, Compiled},
    },
    rewrite::probe_class,
};
use probe_common::{
    kernel::Sample,
    mapped::Trees,
    tree::{Arena, Key, NodeId},
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;

/// When this many scopes are cached, the cache starts again.
const MAX_SCOPES: usize = 300_000;

/// A woven method, as the keys that have its name: one for each loader that defines its class.
type Woven = Rc<[Key]>;

struct Scope {
    /// The woven methods among those inlined here, outermost first.
    path: Vec<Woven>,
    is_probe: bool,
}

struct CompiledMethod {
    code: Compiled,
    scopes: FxHashMap<u32, Scope>,
    /// The distinct paths of all its scopes.
    paths: FxHashSet<Vec<Woven>>,
    depth: usize,
}

#[derive(Default)]
pub struct Inlining {
    heaps: Vec<CodeHeap>,
    /// By address and compile id, since addresses are reused.
    methods: FxHashMap<(u64, i32), Option<CompiledMethod>>,
    scopes: usize,
}

impl Inlining {
    /// `None` if the code could not be read.
    pub fn locate(
        &mut self,
        jvm: &Jvm,
        trees: &Trees<'_>,
        keys_of: impl Fn(&MethodName) -> Vec<Key>,
        sample: &Sample,
    ) -> Option<Spot> {
        if self.heaps.is_empty() {
            self.heaps = jvm.code_heaps().unwrap_or_default();
        }
        let place = Place::of(trees, sample.position);
        let Some(nmethod) = jvm.nmethod_at(&self.heaps, sample.pc) else {
            return (!self.heaps.is_empty()).then_some(Spot { place, in_probe: false });
        };
        if self.scopes > MAX_SCOPES {
            (self.methods, self.scopes) = Default::default();
        }
        let method = self.methods.entry(nmethod).or_insert_with(|| {
            let method = CompiledMethod::read(jvm, nmethod.0, keys_of);
            self.scopes += method.as_ref().map_or(0, |method| method.scopes.len()) + 1;
            method
        });
        let method = method.as_ref()?;
        let Some(scope) = method.code.scope_at(sample.pc).and_then(|scope| method.scopes.get(&scope)) else {
            return Some(Spot { place, in_probe: false });
        };
        let place = match place.beyond {
            Some(_) => place.ending_in(&last_keys(&scope.path)),
            None => descend(trees, method.caller(trees, place.node), &scope.path),
        };
        Some(Spot { place, in_probe: scope.is_probe })
    }
}

impl CompiledMethod {
    fn read(jvm: &Jvm, nmethod: u64, keys_of: impl Fn(&MethodName) -> Vec<Key>) -> Option<Self> {
        let code = jvm.compiled(nmethod)?;
        let mut known = FxHashMap::<u64, (Woven, bool)>::default();
        let mut scopes = FxHashMap::default();
        for offset in code.scopes() {
            if scopes.contains_key(&offset) {
                continue;
            }
            let mut scope = Scope { path: Vec::new(), is_probe: false };
            for method in jvm.inlined_methods(&code, offset)? {
                if let std::collections::hash_map::Entry::Vacant(entry) = known.entry(method) {
                    let name = jvm.method_name(method)?;
                    entry.insert((keys_of(&name).into(), name.class.starts_with(probe_class::PREFIX)));
                }
                let (keys, is_probe) = &known[&method];
                scope.path.extend((!keys.is_empty()).then(|| Rc::clone(keys)));
                scope.is_probe |= is_probe;
            }
            scopes.insert(offset, scope);
        }
        let paths: FxHashSet<_> = scopes.values().map(|scope| scope.path.clone()).collect();
        let depth = paths.iter().map(Vec::len).max().unwrap_or(0);
        Some(Self { code, scopes, paths, depth })
    }

    /// The node from which this compiled frame was entered: `node`, less the longest tail that the frame
    /// itself could have added.
    fn caller(&self, trees: &Trees<'_>, mut node: NodeId) -> NodeId {
        let (mut caller, mut tail) = (node, Vec::new());
        // Each constructor can add a delegation node.
        for _ in 0..2 * self.depth {
            let (Some(key), Some(detail)) = (trees.node(node).map(|node| node.key.get()), trees.detail(node))
            else {
                break;
            };
            node = detail.parent.get();
            match key {
                0 => break,
                ..0 => continue,
                _ => tail.insert(0, key),
            }
            let starts_with_tail = |path: &Vec<Woven>| {
                path.len() >= tail.len() && path.iter().zip(&tail).all(|(keys, key)| keys.contains(key))
            };
            if self.paths.iter().any(starts_with_tail) {
                caller = node;
            }
        }
        caller
    }
}

fn last_keys(path: &[Woven]) -> Vec<Key> {
    path[path.len().saturating_sub(2)..].iter().map(|keys| keys[0]).collect()
}

fn descend(trees: &Trees<'_>, mut node: NodeId, path: &[Woven]) -> Place {
    for keys in path {
        let delegation =
            trees.node(node).and_then(|parent| trees.child(node, parent.key.get().wrapping_neg()));
        let parents = || [Some(node), delegation].into_iter().flatten();
        match keys.iter().find_map(|&key| parents().find_map(|parent| trees.child(parent, key))) {
            Some(child) => node = child,
            None if trees.has_room_for_contexts() => {}
            None => return Place { node, beyond: None }.ending_in(&last_keys(path)),
        }
    }
    Place { node, beyond: None }
}
