//! Reads what has changed in the trees of the kernel's maps. The JVM may have written anything there.

use crate::model::{Chunk, Counts, Lost, Node, NodeIndex, ThreadId};
use probe_common::{
    mapped::Trees,
    tree::{Arena, Key, NodeId, Position, kind},
};
use rustc_hash::FxHashMap;
use std::sync::atomic::Ordering::SeqCst;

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
    Root(u32),
    Node(NodeIndex),
}

/// A node of the kernel's, and its counters when they were last read.
#[derive(Clone, Copy, Default)]
struct Read {
    meaning: Meaning,
    /// Calls, throws, CPU time and off-CPU time.
    counters: [u64; 4],
}

#[derive(Default)]
pub struct Nodes {
    read: Vec<Read>,
    nodes: Vec<Node>,
    /// How many of them have been passed on.
    defined: usize,
    /// Those that stand for flat nodes.
    shared: FxHashMap<Node, NodeIndex>,
    owners: FxHashMap<u32, i32>,
    homeless_calls: u64,
}

impl Nodes {
    /// `thread_of` takes a tid as the JVM numbers it.
    pub fn read(&mut self, trees: &Trees<'_>, mut thread_of: impl FnMut(u32) -> ThreadId, chunk: &mut Chunk) {
        let used = trees.used() as usize;
        self.read.resize(used.max(self.read.len()), Read::default());
        let open_delegations = open_delegations(trees);
        let homeless = trees.header().map_or(0, |header| header.homeless_calls.load(SeqCst));
        let mut uncounted = homeless.saturating_sub(std::mem::replace(&mut self.homeless_calls, homeless));
        let mut without_path = 0u64;
        for index in NodeId::FIRST_INDEX as usize..used {
            let (id, node, detail) = (NodeId::at(index as u32), &trees.nodes[index], &trees.details[index]);
            if matches!(self.read[index].meaning, Meaning::Nothing) {
                self.read[index].meaning = self.interpret(trees, id).unwrap_or_default();
            }
            let (mut calls, mut throws) = (node.calls.get(), detail.throws.get());
            if node.key.get() < 0 {
                // Each delegation that neither returned nor is still open threw, and so did its constructor.
                let open = open_delegations.get(&id).copied().unwrap_or(0);
                (calls, throws) = (0, (calls as i64).saturating_sub(open).max(0) as u64);
            }
            let read = &mut self.read[index];
            let now = [calls, throws, detail.times.cpu_ns.get(), detail.times.off_cpu_ns.get()];
            let grown = |counter: usize| now[counter].saturating_sub(read.counters[counter]);
            match read.meaning {
                Meaning::Root(tree) if tree == index as u32 => {
                    uncounted = uncounted.saturating_add(grown(0));
                    let owner = detail.owner.get();
                    if self.owners.insert(tree, owner) != Some(owner) {
                        chunk.definitions.trees.push((tree, (owner != 0).then(|| thread_of(owner as u32))));
                    }
                }
                Meaning::Node(node) if now != read.counters => {
                    let counts = Counts {
                        calls: grown(0),
                        throws: throws.wrapping_sub(read.counters[1]) as i64,
                        cpu_ns: grown(2),
                        off_cpu_ns: grown(3),
                        repaired: detail.repaired.get() != 0,
                    };
                    without_path =
                        without_path.saturating_add(if trees.is_flat(id) { counts.calls } else { 0 });
                    chunk.figures.counts.push((node, counts));
                }
                _ => continue,
            }
            read.counters = now;
        }
        chunk
            .figures
            .lost
            .extend([(Lost::UncountedCalls, uncounted), (Lost::CallsWithoutPath, without_path)]);
        chunk.definitions.is_cut = used > NodeId::FIRST_INDEX as usize && !trees.has_room_for_contexts();
    }

    /// `None` also for a node that is still being made.
    fn interpret(&mut self, trees: &Trees<'_>, id: NodeId) -> Option<Meaning> {
        let detail = trees.detail(id)?;
        let kind = detail.kind.get();
        let (key, parent) = (trees.node(id)?.key.get(), self.meaning(detail.parent.get()));
        Some(match (kind, parent) {
            (kind::ROOT, _) => Meaning::Root(id.index()),
            (kind::GATE, Meaning::Root(_)) => parent,
            (kind::CONTEXT, Meaning::Node(_)) if key < 0 => parent,
            (kind::CONTEXT, Meaning::Root(_) | Meaning::Node(_)) => {
                self.nodes.push(self.child(parent, key, false));
                Meaning::Node(self.nodes.len() as NodeIndex - 1)
            }
            (kind::FLAT, Meaning::Root(_)) if detail.owner.get() == 0 => {
                Meaning::Node(self.share(parent, key, false))
            }
            (kind::FLAT, Meaning::Root(_)) => Meaning::Node(
                self.find(Place::of(trees, Position { node: id, cut_at: detail.parent.get() }))?,
            ),
            _ => return None,
        })
    }

    fn meaning(&self, node: NodeId) -> Meaning {
        self.read.get(node.index() as usize).map(|read| read.meaning).unwrap_or_default()
    }

    fn child(&self, parent: Meaning, key: Key, after_gap: bool) -> Node {
        let (tree, parent) = match parent {
            Meaning::Node(parent) => (self.nodes[parent as usize].tree, Some(parent)),
            Meaning::Root(tree) => (tree, None),
            Meaning::Nothing => (0, None),
        };
        Node { tree, parent, method: key as u32, after_gap }
    }

    fn share(&mut self, parent: Meaning, key: Key, after_gap: bool) -> NodeIndex {
        let node = self.child(parent, key, after_gap);
        *self.shared.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            self.nodes.len() as NodeIndex - 1
        })
    }

    /// `None` outside all traced methods.
    pub fn find(&mut self, place: Place) -> Option<NodeIndex> {
        let known = self.meaning(place.node);
        let node = if let Meaning::Node(node) = known { Some(node) } else { None };
        // A JVM that scribbles could make up pairs without end.
        let Some((caller, callee)) = place.beyond.filter(|_| self.shared.len() < 4 * self.read.len() + 1024)
        else {
            return node;
        };
        let caller = match node {
            _ if caller == 0 => return Some(self.share(known, callee, true)),
            Some(node) if self.nodes[node as usize].method == caller as u32 => node,
            _ => self.share(known, caller, true),
        };
        Some(self.share(Meaning::Node(caller), callee, false))
    }

    /// The node's method, and its caller's.
    pub fn edge(&self, node: NodeIndex) -> (Option<Key>, Key) {
        let node = self.nodes[node as usize];
        (
            node.parent.filter(|_| !node.after_gap).map(|parent| self.nodes[parent as usize].method as Key),
            node.method as Key,
        )
    }

    pub fn edges(&self) -> impl Iterator<Item = (Option<Key>, Key)> {
        (0..self.nodes.len() as NodeIndex).map(|node| self.edge(node))
    }

    /// Those that are new since the last time.
    pub fn definitions(&mut self) -> Vec<Node> {
        self.nodes[std::mem::replace(&mut self.defined, self.nodes.len())..].to_vec()
    }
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
