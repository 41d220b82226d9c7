//! Turns the ids of a run into those of a profile, which holds only the methods and stacks that it uses.

use super::Ledger;
use crate::model::{Activity, Frame, Kind, Method, MethodId, Profile, StackId, ThreadId};
use rustc_hash::FxHashMap;
use std::{collections::BTreeMap, mem::take};

pub struct Ids<'a> {
    ledger: &'a Ledger,
    /// A method that is seen in a stack is the traced one of its name.
    traced: FxHashMap<(&'a str, &'a str, &'a str), &'a Method>,
    /// Until the end, methods are numbered as they come.
    methods: FxHashMap<&'a Method, MethodId>,
    by_key: FxHashMap<MethodId, Option<MethodId>>,
    frames: Vec<Frame>,
    stacks: FxHashMap<StackId, Option<StackId>>,
    frame_ids: FxHashMap<Frame, StackId>,
}

fn names(method: &Method) -> (&str, &str, &str) {
    (&method.class, &method.name, &method.descriptor)
}

impl<'a> Ids<'a> {
    pub fn new(ledger: &'a Ledger) -> Self {
        let mut traced = FxHashMap::default();
        for method in ledger.methods.values().filter(|method| method.traced) {
            traced.entry(names(method)).and_modify(|first| *first = method.min(*first)).or_insert(method);
        }
        let (methods, by_key, frames, stacks, frame_ids) = Default::default();
        Self { ledger, traced, methods, by_key, frames, stacks, frame_ids }
    }

    pub fn method(&mut self, key: MethodId) -> Option<MethodId> {
        *self.by_key.entry(key).or_insert_with(|| {
            let method = self.ledger.methods.get(&key)?;
            let namesake =
                self.traced.get(&names(method)).filter(|_| !method.traced && method.kind == Kind::Java);
            let next = self.methods.len() as MethodId;
            Some(*self.methods.entry(namesake.unwrap_or(&method)).or_insert(next))
        })
    }

    pub fn thread(&self, thread: Option<ThreadId>) -> Option<ThreadId> {
        thread.filter(|&thread| (thread as usize) < self.ledger.threads.len())
    }

    pub fn stack(&mut self, stack: Option<StackId>) -> Option<StackId> {
        let (new, mut parent) = self.ledger.unknown_frames(stack, |id| self.stacks.get(&id).copied());
        for (id, frame) in new {
            if let Some(method) = self.method(frame.method) {
                let frame = Frame { parent: parent.flatten(), method, line: frame.line };
                parent = Some(Some(*self.frame_ids.entry(frame).or_insert_with(|| {
                    self.frames.push(frame);
                    self.frames.len() as StackId - 1
                })));
            }
            self.stacks.insert(id, parent.flatten());
        }
        parent.flatten()
    }

    pub fn activity(&mut self, activity: &Activity) -> Activity {
        Activity {
            stack: self.stack(activity.stack),
            holder: self.thread(activity.holder),
            holder_stack: self.stack(activity.holder_stack),
            ..activity.clone()
        }
    }

    /// Sorts the methods, and renumbers all that refers to them.
    pub fn finish(self, profile: &mut Profile) {
        let mut methods: Vec<_> = self.methods.into_iter().collect();
        methods.sort_unstable();
        let mut sorted = vec![0; methods.len()];
        (0..).zip(&methods).for_each(|(new, &(_, old))| sorted[old as usize] = new);
        let id = |old: MethodId| sorted[old as usize];
        profile.methods = methods.into_iter().map(|(method, _)| method.clone()).collect();
        profile.frames = self.frames;

        let objects = profile.object_calls.iter_mut().flatten();
        (profile.contexts.iter_mut().map(|context| &mut context.method))
            .chain(profile.frames.iter_mut().map(|frame| &mut frame.method))
            .chain(profile.slow_calls.iter_mut().flatten().map(|call| &mut call.method))
            .chain(objects.flat_map(|call| call.caller.iter_mut().chain([&mut call.callee])))
            .for_each(|method| *method = id(*method));
        rekey(&mut profile.lines, |(method, line)| (id(method), line));
        rekey(&mut profile.entries, |(callee, caller)| (id(callee), caller.map(id)));
        rekey(&mut profile.slow_counts, id);
        rekey(&mut profile.latencies, id);
        profile.call_sites =
            profile.call_sites.iter().map(|&(caller, callee, line)| (id(caller), id(callee), line)).collect();
        let used = |key| self.by_key.get(&key).copied().flatten().map(id);
        profile.bridges = self
            .ledger
            .bridges
            .iter()
            .filter_map(|&(caller, callee)| used(caller).zip(used(callee)))
            .collect();
    }
}

fn rekey<K: Ord, V>(map: &mut BTreeMap<K, V>, change: impl Fn(K) -> K) {
    *map = take(map).into_iter().map(|(key, value)| (change(key), value)).collect();
}

impl Ledger {
    /// The frames of `stack` above the innermost one that is `known`, outermost first, and what is known of that.
    pub(super) fn unknown_frames<T>(
        &self,
        mut stack: Option<StackId>,
        known: impl Fn(StackId) -> Option<T>,
    ) -> (Vec<(StackId, Frame)>, Option<T>) {
        let (mut frames, mut found) = (Vec::new(), None);
        while let Some((id, &frame)) = stack.and_then(|id| Some((id, self.frames.get(id as usize)?))) {
            found = known(id);
            if found.is_some() {
                break;
            }
            frames.push((id, frame));
            stack = frame.parent;
        }
        frames.reverse();
        (frames, found)
    }
}
