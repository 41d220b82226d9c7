//! Turns the nodes in the kernel's maps into the model's contexts. The JVM may have written anything there.

use super::{samples::Spot, stacks::Step};
use crate::model::{Context, ContextId, Cpu, Entry, Lost, Method, Profile, ThreadId};
use probe_common::{
    mapped::Trees,
    tree::{Arena, Key, NodeId, Position, kind},
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::{collections::BTreeMap, sync::atomic::Ordering::SeqCst};

/// Where time was spent.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Place {
    /// The last node whose whole path is known.
    pub node: NodeId,
    /// If the path goes on from there: its last caller (0 if unknown) and callee.
    pub beyond: Option<(Key, Key)>,
}

impl Place {
    pub fn of(trees: &Trees<'_>, position: Position) -> Self {
        match trees.node(position.node).zip(trees.detail(position.node)) {
            Some((node, detail)) if detail.kind.get() == kind::FLAT => {
                let beyond = (detail.owner.get().wrapping_abs(), node.key.get());
                // A delegation's time is its constructor's.
                let beyond = if beyond.1 < 0 { (0, beyond.0) } else { beyond };
                Self { node: position.cut_at, beyond: Some(beyond) }
            }
            _ => Self { node: position.node, beyond: None },
        }
    }

    /// Whether the thread is in no traced method.
    pub fn is_outside(self, trees: &Trees<'_>) -> bool {
        self.beyond.is_none() && trees.node(self.node).is_none_or(|node| node.key.get() == 0)
    }
}

#[derive(Clone, Copy, Default)]
enum Meaning {
    #[default]
    Nothing,
    Root(Option<ThreadId>),
    Context(ContextId),
}

/// Until [`Self::finish`], a context's `method` is its key.
pub struct Contexts<'a> {
    trees: Trees<'a>,
    contexts: Vec<Context>,
    /// By node index.
    meanings: Vec<Meaning>,
    /// Contexts that have no node of their own, by parent, thread, key and `after_gap`.
    extra: FxHashMap<(Option<ContextId>, Option<ThreadId>, Key, bool), ContextId>,
    lines: FxHashMap<(Key, u32), f64>,
    call_sites: FxHashSet<(Key, Key, u32)>,
    entries: FxHashMap<(Key, Option<Key>), Entry>,
    uncounted_calls: u64,
    calls_without_path: u64,
}

impl<'a> Contexts<'a> {
    /// `thread_of` takes a tid as the JVM numbers it.
    pub fn read(trees: Trees<'a>, thread_of: impl Fn(u32) -> Option<ThreadId>) -> Self {
        let used = trees.used() as usize;
        let mut this = Self {
            trees,
            contexts: Vec::with_capacity(used),
            meanings: vec![Meaning::Nothing; used],
            extra: FxHashMap::default(),
            lines: FxHashMap::default(),
            call_sites: FxHashSet::default(),
            entries: FxHashMap::default(),
            uncounted_calls: trees.header().map_or(0, |header| header.homeless_calls.load(SeqCst)),
            calls_without_path: 0,
        };
        let open_delegations = open_delegations(&trees);
        for index in NodeId::FIRST_INDEX as usize..used {
            let (node, detail) = (&trees.nodes[index], &trees.details[index]);
            let (key, calls) = (node.key.get(), node.calls.get());
            let parent = this.meaning(detail.parent.get());
            let context = match (detail.kind.get(), parent) {
                (kind::ROOT, _) => {
                    this.uncounted_calls = this.uncounted_calls.saturating_add(calls);
                    this.meanings[index] = Meaning::Root(thread_of(detail.owner.get() as u32));
                    continue;
                }
                (kind::GATE, Meaning::Root(_)) => {
                    this.meanings[index] = parent;
                    continue;
                }
                (kind::CONTEXT, Meaning::Context(constructor)) if key < 0 => constructor,
                (kind::CONTEXT, Meaning::Root(_) | Meaning::Context(_)) => this.add(parent, key, false),
                (kind::FLAT, Meaning::Root(_)) => {
                    this.calls_without_path =
                        this.calls_without_path.saturating_add(if key > 0 { calls } else { 0 });
                    let place = Place::of(
                        &trees,
                        Position { node: NodeId::at(index as u32), cut_at: detail.parent.get() },
                    );
                    let is_outermost = detail.owner.get() == 0;
                    let found =
                        if is_outermost { Some(this.shared(parent, key, false)) } else { this.find(place) };
                    let Some(context) = found else { continue };
                    context
                }
                _ => continue,
            };
            this.meanings[index] = Meaning::Context(context);
            let context = &mut this.contexts[context as usize];
            if key < 0 {
                // Each delegation that neither returned nor is still open threw, and so did its constructor.
                let open = open_delegations.get(&NodeId::at(index as u32)).copied().unwrap_or(0);
                context.throws =
                    context.throws.saturating_add((calls as i64).saturating_sub(open).max(0) as u64);
            } else {
                context.calls = context.calls.saturating_add(calls);
                context.throws = context.throws.saturating_add(detail.throws.get());
            }
            context.repaired |= detail.repaired.get() != 0;
            context.cpu.ns += detail.times.cpu_ns.get() as f64;
            context.off_cpu_ns = context.off_cpu_ns.saturating_add(detail.times.off_cpu_ns.get());
        }
        this
    }

    fn meaning(&self, node: NodeId) -> Meaning {
        self.meanings.get(node.index() as usize).copied().unwrap_or_default()
    }

    fn parent_and_thread(&self, parent: Meaning) -> (Option<ContextId>, Option<ThreadId>) {
        match parent {
            Meaning::Context(parent) => (Some(parent), self.contexts[parent as usize].thread),
            Meaning::Root(thread) => (None, thread),
            Meaning::Nothing => (None, None),
        }
    }

    fn add(&mut self, parent: Meaning, key: Key, after_gap: bool) -> ContextId {
        let (parent, thread) = self.parent_and_thread(parent);
        self.contexts.push(Context { parent, thread, method: key as u32, after_gap, ..Context::default() });
        self.contexts.len() as ContextId - 1
    }

    fn shared(&mut self, parent: Meaning, key: Key, after_gap: bool) -> ContextId {
        let (parent_context, thread) = self.parent_and_thread(parent);
        let identity = (parent_context, thread, key, after_gap);
        self.extra.get(&identity).copied().unwrap_or_else(|| {
            let context = self.add(parent, key, after_gap);
            *self.extra.entry(identity).or_insert(context)
        })
    }

    /// `None` outside all traced methods.
    fn find(&mut self, place: Place) -> Option<ContextId> {
        let known = self.meaning(place.node);
        let context = match known {
            Meaning::Context(context) => Some(context),
            Meaning::Root(_) | Meaning::Nothing => None,
        };
        let Some((caller, callee)) = place.beyond else { return context };
        let caller = match context {
            _ if caller == 0 => return Some(self.shared(known, callee, true)),
            Some(context) if self.contexts[context as usize].method == caller as u32 => context,
            _ => self.shared(known, caller, true),
        };
        Some(self.shared(Meaning::Context(caller), callee, false))
    }

    pub fn add_time(&mut self, position: Position, cpu_ns: u64, off_cpu_ns: u64) {
        if let Some(context) = self.find(Place::of(&self.trees, position)) {
            let context = &mut self.contexts[context as usize];
            context.cpu.ns += cpu_ns as f64;
            context.off_cpu_ns = context.off_cpu_ns.saturating_add(off_cpu_ns);
        }
    }

    /// `steps` are the spot's path. `thread` is needed where the spot lies in no tree.
    pub fn add_sample(&mut self, thread: Option<ThreadId>, spot: &Spot, steps: &[Step], cpu: Cpu) {
        let mut at = self.find(spot.place).map_or(Meaning::Root(thread), Meaning::Context);
        for step in steps {
            at = Meaning::Context(self.shared(at, step.key, false));
        }
        if let Meaning::Context(context) = at {
            let context = &mut self.contexts[context as usize];
            context.cpu += cpu;
            context.probes_ns += if spot.in_probe { cpu.ns } else { 0.0 };
        }
        if let Some(&Step { key, line: Some(line) }) = steps.last() {
            *self.lines.entry((key, line)).or_default() += cpu.ns;
        }
        self.call_sites.extend(
            steps.array_windows().filter_map(|[caller, callee]| Some((caller.key, callee.key, caller.line?))),
        );
        if let Some((caller, callee)) = spot.entry {
            self.entry(Some(caller), callee).cpu += cpu;
        }
    }

    pub fn entry(&mut self, caller: Option<Key>, callee: Key) -> &mut Entry {
        self.entries.entry((callee, caller)).or_default()
    }

    pub fn all(&mut self) -> &mut [Context] {
        &mut self.contexts
    }

    pub fn is_cut(&self) -> bool {
        !self.trees.has_room_for_contexts()
    }

    /// Names the methods. A context whose key is unknown is dropped, with all below it, and counted.
    pub fn finish(mut self, profile: &mut Profile, method_of: impl Fn(Key) -> Option<Method>) {
        let mut by_key = FxHashMap::default();
        let mut ids = BTreeMap::new();
        let callers = self.entries.keys().filter_map(|&(_, caller)| caller);
        for key in self.contexts.iter().map(|context| context.method as Key).chain(callers) {
            by_key.entry(key).or_insert_with(|| method_of(key));
        }
        ids.extend(by_key.values().flatten().map(|method| (method, 0)));
        ids.values_mut().zip(0..).for_each(|(id, next)| *id = next);
        let by_key: FxHashMap<_, _> =
            by_key.iter().filter_map(|(key, method)| Some((*key, ids[method.as_ref()?]))).collect();

        let mut moved: Vec<Option<ContextId>> = Vec::with_capacity(self.contexts.len());
        let mut kept = 0;
        self.contexts.retain_mut(|context| {
            let parent = context.parent.map(|parent| moved[parent as usize]);
            let method = by_key.get(&(context.method as Key)).filter(|_| parent != Some(None));
            moved.push(method.map(|_| kept));
            match method {
                Some(&method) => {
                    (context.method, context.parent, kept) = (method, parent.flatten(), kept + 1)
                }
                None => self.uncounted_calls = self.uncounted_calls.saturating_add(context.calls),
            }
            method.is_some()
        });
        let id = |key: Key| by_key.get(&key).copied();
        for (place, ns) in self.lines.into_iter().filter_map(|((key, line), ns)| Some(((id(key)?, line), ns)))
        {
            *profile.lines.entry(place).or_default() += ns;
        }
        profile.call_sites = self
            .call_sites
            .into_iter()
            .filter_map(|(caller, callee, line)| Some((id(caller)?, id(callee)?, line)))
            .collect();
        for ((callee, caller), found) in self.entries {
            if let Some(callee) = id(callee) {
                let entry = profile.entries.entry((callee, caller.and_then(id))).or_default();
                entry.calls += found.calls;
                entry.cpu += found.cpu;
            }
        }
        profile.methods = ids.into_keys().cloned().collect();
        profile.contexts = self.contexts;
        profile.lose(Lost::UncountedCalls, self.uncounted_calls);
        profile.lose(Lost::CallsWithoutPath, self.calls_without_path);
    }
}

/// The calls counted so far.
pub fn calls(trees: &Trees<'_>) -> u64 {
    let nodes = trees.nodes.iter().take(trees.used() as usize).skip(NodeId::FIRST_INDEX as usize);
    nodes.filter(|node| node.key.get() > 0).fold(0, |sum, node| sum.saturating_add(node.calls.get()))
}

/// How many threads are inside each delegation node.
fn open_delegations(trees: &Trees<'_>) -> FxHashMap<NodeId, i64> {
    let mut open = FxHashMap::default();
    // Each tree has one thread at most, so honest paths add up to no more than this.
    let mut steps = 0..trees.capacity();
    for slot in trees.slots.iter().filter(|slot| slot.owner() > 0) {
        let Position { mut node, cut_at } = slot.position();
        while let (Some(current), Some(detail), Some(_)) =
            (trees.node(node), trees.detail(node), steps.next())
        {
            match current.key.get() {
                0 => break,
                ..0 => *open.entry(node).or_default() += 1,
                _ => {}
            }
            node = if trees.is_flat(node) { cut_at } else { detail.parent.get() };
        }
    }
    open
}
