//! Calling-context trees: one node for each distinct path of calls, one tree for each thread.
//!
//! Nodes come from a fixed arena. Once paths have taken their share of it, a call on a new path is counted
//! in a *flat* node, of which a tree has one for each pair of caller and callee. Counts and edges thus
//! stay exact, and only the middle of the path is forgotten.

use crate::Shared;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const BUCKETS: u32 = 12;
/// The JVM reserves address space for this many nodes, once.
pub const MAX_CAPACITY: u32 = 1 << 21;

/// A node's byte offset in the arena, so that woven code can use it as an address.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable,
)]
#[repr(transparent)]
pub struct NodeId(pub u32);

impl NodeId {
    /// No node. As a thread's position: inside a call that could not be counted.
    pub const NONE: Self = Self(0);
    /// Where the arena keeps its [`Header`].
    pub const HEADER: Self = Self::at(1);
    pub const FIRST_INDEX: u32 = 2;

    pub const fn at(index: u32) -> Self {
        Self(index.wrapping_mul(size_of::<Node>() as u32))
    }

    pub const fn index(self) -> u32 {
        self.0 / size_of::<Node>() as u32
    }
}

/// A method's id, from 1. Its negation stands for that constructor's call of `super(...)`.
pub type Key = i32;

#[inline(always)]
pub const fn bucket(key: Key) -> usize {
    ((key & i32::MAX) as u32 % BUCKETS) as usize
}

/// All that a call touches, on one cache line.
#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Node {
    pub key: Shared<Key>,
    /// The next child of the same parent in the same bucket. In a root: its gate.
    pub next: Shared<NodeId>,
    /// In a root: the calls that could not be counted. Under a negative key: the calls not yet returned.
    pub calls: Shared<u64>,
    pub children: [Shared<NodeId>; BUCKETS as usize],
}

pub mod kind {
    pub const ROOT: u16 = 1;
    pub const CONTEXT: u16 = 2;
    pub const FLAT: u16 = 3;
    /// Part of a tree's index of flat nodes.
    pub const INDEX: u16 = 4;
    /// Stands in for its parent, a root. Only calls that it has a link for stay on the fast path.
    pub const GATE: u16 = 5;
}

/// The rest of a node, in a parallel array.
#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Detail {
    /// The calling context; for a flat node, the root.
    pub parent: Shared<NodeId>,
    /// In a flat node: the caller's key. In a root: the thread's id, or 0 if threads shared the tree.
    /// In an outermost call: how often its callers were walked.
    pub owner: Shared<i32>,
    pub kind: Shared<u16>,
    /// Set if a return went missing here, so that a callee may have been given the wrong caller.
    pub repaired: Shared<u16>,
    /// In a root: the index of its flat nodes.
    pub index: Shared<NodeId>,
    pub throws: Shared<u64>,
    pub times: Times,
}

#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Times {
    pub cpu_ns: Shared<u64>,
    pub off_cpu_ns: Shared<u64>,
}

#[derive(Default)]
#[repr(C)]
pub struct Header {
    /// Nonzero while woven code should count.
    pub live: Shared<u32>,
    pub allocated: AtomicU32,
    /// Calls on threads that got no tree.
    pub homeless_calls: AtomicU64,
}

const _: () = assert!(size_of::<Node>() == 64 && size_of::<Header>() <= size_of::<Node>());

/// Where a thread is. `cut_at` matters only in a flat node: it is the last context known in full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Position {
    pub node: NodeId,
    pub cut_at: NodeId,
}

/// Storage for nodes. Only a tree's own thread changes it; anything read may have been scribbled on.
pub trait Arena {
    fn capacity(&self) -> u32;
    fn node(&self, id: NodeId) -> Option<&Node>;
    fn detail(&self, id: NodeId) -> Option<&Detail>;

    /// Allows some 12,000 distinct callees of one caller.
    #[inline(always)]
    fn longest_chain(&self) -> u32 {
        1024
    }

    #[inline(always)]
    fn header(&self) -> Option<&Header> {
        let node: *const Node = self.node(NodeId::HEADER)?;
        // SAFETY: a header is no larger or more aligned than a node, and both are plain mutable words.
        Some(unsafe { &*node.cast() })
    }

    /// One past the last index in use.
    #[inline(always)]
    fn used(&self) -> u32 {
        let allocated = self.header().map_or(0, |header| peek(&header.allocated));
        allocated.saturating_add(NodeId::FIRST_INDEX).min(self.capacity())
    }

    /// The rest is for flat nodes. A large arena is for many threads, each of which needs its own.
    #[inline(always)]
    fn room_for_contexts(&self) -> u32 {
        (self.capacity() / 4 * 3).min(MAX_CAPACITY / 2)
    }

    #[inline(always)]
    fn has_room_for_contexts(&self) -> bool {
        self.used() < self.room_for_contexts()
    }

    #[inline(always)]
    fn is_flat(&self, id: NodeId) -> bool {
        self.detail(id).is_some_and(|detail| detail.kind.get() == kind::FLAT)
    }

    /// A root for `thread`: a new one, or `retired` if space is short or the thread has no id of its own.
    #[inline(always)]
    fn plant(&self, thread: u32, retired: NodeId) -> Option<NodeId> {
        if retired != NodeId::NONE && (thread == 0 || self.used() > self.room_for_contexts() / 3 * 2) {
            self.detail(retired)?.owner.set(0);
            return Some(retired);
        }
        allocate(self, kind::ROOT, 0, NodeId::NONE, thread as i32)
    }

    #[inline(always)]
    fn new_gate(&self, root: NodeId) -> Option<NodeId> {
        let gate = allocate(self, kind::GATE, 0, root, 0)?;
        self.node(root)?.next.set(gate);
        Some(gate)
    }

    /// The node for calls of `key` from `parent`, if there is one.
    #[inline(always)]
    fn child(&self, parent: NodeId, key: Key) -> Option<NodeId> {
        match search(self, parent, key)? {
            Search::Found(child) => Some(child),
            Search::Missing(_) => None,
        }
    }

    /// Counts a call of `key` made at `from`, and returns the callee's position.
    #[inline(always)]
    fn enter(&self, root: NodeId, from: Position, key: Key) -> Position {
        let callee = descend(self, root, from, key).unwrap_or(Position { node: NodeId::NONE, ..from });
        if callee.node != NodeId::NONE || key > 0 {
            let counter = if callee.node == NodeId::NONE { root } else { callee.node };
            if let Some(node) = self.node(counter) {
                node.calls.add(1);
            }
        }
        callee
    }

    /// The node that [`Self::enter`] gave to a call of `key` from `parent`.
    #[inline(always)]
    fn entered(&self, root: NodeId, parent: NodeId, key: Key) -> Option<NodeId> {
        self.child(parent, key).or_else(|| self.child(row(self, root, self.node(parent)?.key.get())?, key))
    }
}

enum Search<'a> {
    Found(NodeId),
    /// The link that ends the chain.
    Missing(&'a Shared<NodeId>),
}

#[inline(always)]
fn search<A: Arena + ?Sized>(arena: &A, parent: NodeId, key: Key) -> Option<Search<'_>> {
    if parent == NodeId::NONE {
        return None;
    }
    let mut link = arena.node(parent)?.children.get(opaque(bucket(key)))?;
    for _ in 0..arena.longest_chain() {
        let id = link.get();
        if id == NodeId::NONE {
            return Some(Search::Missing(link));
        }
        let node = arena.node(id)?;
        if node.key.get() == key {
            return Some(Search::Found(id));
        }
        link = &node.next;
    }
    None
}

/// A plain load; see [`Shared`].
#[inline(always)]
pub fn peek(counter: &AtomicU32) -> u32 {
    // SAFETY: an aligned word that is live for as long as the reference.
    unsafe { counter.as_ptr().read_volatile() }
}

/// Keeps a bounds check that the compiler could prove needless but the kernel's verifier cannot.
#[inline(always)]
pub fn opaque(value: usize) -> usize {
    // SAFETY: reads a live local.
    unsafe { core::ptr::read_volatile(&value) }
}

#[inline(always)]
fn allocate<A: Arena + ?Sized>(arena: &A, kind: u16, key: Key, parent: NodeId, owner: i32) -> Option<NodeId> {
    let has_room =
        if kind == kind::CONTEXT { arena.has_room_for_contexts() } else { arena.used() < arena.capacity() };
    if !has_room {
        return None;
    }
    let id = NodeId::at(arena.header()?.allocated.fetch_add(1, SeqCst).wrapping_add(NodeId::FIRST_INDEX));
    let detail = arena.detail(id)?;
    arena.node(id)?.key.set(key);
    detail.parent.set(parent);
    detail.owner.set(owner);
    detail.kind.set(kind);
    Some(id)
}

/// The child of `under` for `key`; `create` supplies it if there is none.
#[inline(always)]
fn find_or<A: Arena + ?Sized>(
    arena: &A,
    under: NodeId,
    key: Key,
    create: impl FnOnce() -> Option<NodeId>,
) -> Option<NodeId> {
    match search(arena, under, key)? {
        Search::Found(child) => Some(child),
        Search::Missing(link) => create().inspect(|&child| link.set(child)),
    }
}

#[inline(always)]
fn descend<A: Arena + ?Sized>(arena: &A, root: NodeId, from: Position, key: Key) -> Option<Position> {
    let parent = from.node;
    let context =
        || if arena.is_flat(parent) { None } else { allocate(arena, kind::CONTEXT, key, parent, 0) };
    if let Some(node) = find_or(arena, parent, key, context) {
        return Some(Position { node, ..from });
    }
    if parent == NodeId::NONE {
        return None;
    }

    let caller = arena.node(parent)?.key.get();
    let row = row(arena, root, caller)?;
    let node = find_or(arena, row, key, || allocate(arena, kind::FLAT, key, root, caller))?;
    if !arena.is_flat(parent) {
        return Some(Position { node, cut_at: parent });
    }
    // Chains grow only at the tail, so every flat node of this caller can share the row's head.
    let bucket = opaque(bucket(key));
    arena.node(parent)?.children.get(bucket)?.set(arena.node(row)?.children.get(bucket)?.get());
    Some(Position { node, ..from })
}

/// The node whose children are the flat nodes of `caller`, reached through the digits of its key.
#[inline(always)]
fn row<A: Arena + ?Sized>(arena: &A, root: NodeId, caller: Key) -> Option<NodeId> {
    let create = |key| allocate(arena, kind::INDEX, key, root, 0);
    let index = &arena.detail(root)?.index;
    if index.get() == NodeId::NONE {
        index.set(create(0)?);
    }
    let number = caller as u32;
    let mut at = index.get();
    for digit in [number % BUCKETS, number / BUCKETS % BUCKETS, number / (BUCKETS * BUCKETS)] {
        at = find_or(arena, at, digit as Key, || create(digit as Key))?;
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{TestArena, seeded};
    use proptest::prelude::*;
    use std::collections::BTreeMap;

    /// Runs calls (`Some`) and returns (`None`); gives the true count of each edge.
    fn run(arena: &TestArena, root: NodeId, steps: &[Option<Key>]) -> BTreeMap<(Key, Key), u64> {
        let mut truth = BTreeMap::new();
        let mut stack = vec![(0, Position { node: root, cut_at: NodeId::NONE })];
        for step in steps {
            let (caller, from) = *stack.last().unwrap();
            match *step {
                Some(key) => {
                    *truth.entry((caller, key)).or_default() += 1;
                    let position = arena.enter(root, from, key);
                    if position.node != NodeId::NONE {
                        assert_eq!(arena.entered(root, from.node, key), Some(position.node));
                    }
                    stack.push((key, position));
                }
                None if stack.len() > 1 => drop(stack.pop()),
                None => {}
            }
        }
        truth
    }

    fn steps(methods: Key) -> impl Strategy<Value = Vec<Option<Key>>> {
        // Multiples of six crowd into two buckets.
        prop::collection::vec(prop::option::weighted(0.55, (1..=methods).prop_map(|key| key * 6)), 0..3000)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn edges_stay_exact_when_contexts_run_out(steps in steps(6)) {
            let arena = TestArena::new(256);
            let root = arena.plant(7, NodeId::NONE).unwrap();
            let truth = run(&arena, root, &steps);
            prop_assert_eq!(arena.edges(), truth);
        }

        #[test]
        fn counted_plus_lost_is_the_total(steps in steps(40), capacity in 4..200u32) {
            let arena = TestArena::new(capacity);
            let root = arena.plant(7, NodeId::NONE).unwrap();
            let truth = run(&arena, root, &steps);
            let edges = arena.edges();
            prop_assert!(edges.iter().all(|(edge, calls)| calls <= &truth[edge]));
            let lost = arena.node(root).unwrap().calls.get();
            prop_assert_eq!(edges.values().sum::<u64>() + lost, truth.values().sum::<u64>());
        }
    }

    #[test]
    fn a_retired_tree_is_reused_only_when_needed() {
        let arena = TestArena::new(16);
        let first = arena.plant(7, NodeId::NONE).unwrap();
        assert_ne!(arena.plant(8, first), Some(first));
        run(&arena, first, &[1, 2, 3, 4, 5, 6].map(Some));
        assert_eq!(arena.plant(9, first), Some(first));
        assert_eq!(arena.detail(first).unwrap().owner.get(), 0);
    }
}
