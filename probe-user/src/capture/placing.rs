//! Finds a walked stack's place in a thread's tree of woven calls.
//!
//! The thread's own position is not enough: C2 moves an inlined method's work outside the stores that enter
//! and leave its node. The JIT's record of what is inlined at the pc decides.

use super::{
    frames::{Frames, Named},
    nodes::Place,
    stacks::{Step, key_of},
    weaver::Weaver,
};
use crate::{
    hotspot::intrinsics::is_generated,
    model::{Kind, MethodId, Probe},
    rewrite::probe_class,
};
use probe_common::{
    mapped::Trees,
    tree::{Arena, Key, NodeId, Position, kind},
};
use std::iter::successors;

pub struct Placed {
    pub place: Place,
    /// What runs above the place: untraced methods, and woven ones that have no node.
    pub rest: Vec<Step>,
    pub probe: Option<Probe>,
    /// The outermost woven call, and its caller.
    pub entry: Option<(MethodId, MethodId)>,
}

/// A stack without the probes on top of it, with the keys of each frame: none unless it is woven, and
/// several if several loaders define its class.
pub struct WovenStack<'a> {
    frames: &'a Frames,
    stack: &'a [Named],
    keys: Vec<Vec<Key>>,
    in_probe: bool,
}

impl<'a> WovenStack<'a> {
    pub fn new(frames: &'a Frames, weaver: &Weaver, stack: &'a [Named]) -> Self {
        let probe =
            stack.iter().position(|named| frames.method(named.method).class.starts_with(probe_class::PREFIX));
        let stack = &stack[..probe.unwrap_or(stack.len())];
        let keys = stack.iter().map(|named| weaver.keys(frames.method(named.method))).collect();
        Self { frames, stack, keys, in_probe: probe.is_some() }
    }

    /// The method that called the frame at `index`. The classes that the JVM makes for lambdas are passed over.
    fn caller_of(&self, index: usize) -> Option<Key> {
        let is_written = |named: &Named| {
            let method = self.frames.method(named.method);
            method.kind == Kind::Java && !is_generated(&method.class)
        };
        self.stack[..index].iter().rposition(is_written).map(|caller| self.key_at(caller))
    }

    fn key_at(&self, index: usize) -> Key {
        self.keys[index].first().copied().unwrap_or(key_of(self.stack[index].method))
    }

    /// The caller of `callee`, which should be on top. The inner `None` is for a thread's first method.
    pub fn caller(&self, callee: Key, is_whole: bool) -> Option<Option<Key>> {
        let top = self.keys.len().checked_sub(1).filter(|&top| self.keys[top].contains(&callee))?;
        Some(self.caller_of(top)).filter(|caller| caller.is_some() || is_whole)
    }

    /// `None` outside all traced methods.
    pub fn place(&self, trees: &Trees<'_>, position: Position, is_whole: bool) -> Option<Placed> {
        let known = Place::of(trees, position);
        let ancestors = || {
            successors(Some(known.node), |&node| {
                Some(trees.detail(node)?.parent.get()).filter(|&parent| parent < node)
            })
        };
        let first = self.keys.iter().position(|keys| !keys.is_empty());
        let start = match first {
            _ if is_whole => ancestors()
                .find(|&node| trees.detail(node).is_some_and(|detail| detail.kind.get() == kind::ROOT)),
            Some(first) => ancestors().find(|&node| child(trees, node, &self.keys[first]).is_some()),
            None => None,
        };

        let mut place = match start {
            Some(node) => Place { node, beyond: None },
            None if is_whole => Place::default(),
            None => known,
        };
        let (mut unplaced, mut entry) = (if is_whole { first? } else { 0 }, None);
        for (index, keys) in
            self.keys.iter().enumerate().filter(|(_, keys)| !keys.is_empty() && start.is_some())
        {
            match child(trees, place.node, keys) {
                Some((key, node)) => {
                    if is_whole && Some(place.node) == start {
                        entry = self.caller_of(index).map(|caller| (key as MethodId, caller as MethodId));
                    }
                    (place.node, unplaced) = (node, index + 1);
                }
                // A call that began before tracing has no node, and its callees are outermost.
                None if trees.has_room_for_contexts() => {}
                None => break,
            }
        }

        // Between traced methods, untraced ones are left out.
        let last_woven = self.keys.iter().rposition(|keys| !keys.is_empty());
        // With no node at all, the outer calls began before tracing, and their callees are outermost.
        let has_no_node = is_whole && trees.has_room_for_contexts() && place.is_outside(trees);
        let kept = (unplaced..self.stack.len())
            .filter(|&index| has_no_node || Some(index) > last_woven || !self.keys[index].is_empty());
        let rest = kept.map(|index| Step { key: self.key_at(index), line: None }).collect();
        Some(Placed { place, rest, probe: self.in_probe.then_some(Probe::Entry), entry })
    }
}

/// A constructor's callee may hang from its delegation node.
fn child(trees: &Trees<'_>, parent: NodeId, keys: &[Key]) -> Option<(Key, NodeId)> {
    let delegation = || trees.child(parent, trees.node(parent)?.key.get().wrapping_neg());
    keys.iter()
        .find_map(|&key| Some((key, trees.child(parent, key).or_else(|| trees.child(delegation()?, key))?)))
}
