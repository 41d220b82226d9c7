//! An arena in ordinary memory.

use crate::{
    kernel::Loss,
    shadow::{Frame, Frames},
    tree::{Arena, Detail, Key, Node, NodeId, kind},
};
use proptest::test_runner::{Config, RngSeed};
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Config::default() }
}

pub struct TestArena {
    nodes: Vec<(Node, Detail)>,
    frames: Vec<Frame>,
    frames_used: Cell<u32>,
    losses: RefCell<BTreeMap<Loss, u64>>,
}

impl TestArena {
    pub fn new(capacity: u32) -> Self {
        Self::with_frames(capacity, 64)
    }

    pub fn with_frames(capacity: u32, frames: usize) -> Self {
        Self {
            nodes: (0..capacity).map(|_| Default::default()).collect(),
            frames: (0..frames).map(|_| Frame::default()).collect(),
            frames_used: Cell::new(0),
            losses: RefCell::default(),
        }
    }

    pub fn edges(&self) -> BTreeMap<(Key, Key), u64> {
        let mut edges = BTreeMap::new();
        for (node, detail) in &self.nodes {
            let caller = match detail.kind.get() {
                kind::CONTEXT => self.node(detail.parent.get()).unwrap().key.get(),
                kind::FLAT => detail.owner.get(),
                _ => continue,
            };
            *edges.entry((caller, node.key.get())).or_default() += node.calls.get();
        }
        edges
    }

    pub fn losses(&self) -> BTreeMap<Loss, u64> {
        self.losses.borrow().clone()
    }
}

impl Arena for TestArena {
    fn capacity(&self) -> u32 {
        self.nodes.len() as u32
    }

    fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id.index() as usize).map(|(node, _)| node)
    }

    fn detail(&self, id: NodeId) -> Option<&Detail> {
        self.nodes.get(id.index() as usize).map(|(_, detail)| detail)
    }
}

impl Frames for TestArena {
    fn frame(&self, index: u32) -> Option<&Frame> {
        self.frames.get(index as usize)
    }

    fn new_frame(&self) -> Option<u32> {
        self.frames_used.update(|used| used + 1);
        self.frame(self.frames_used.get()).map(|_| self.frames_used.get())
    }

    fn lose(&self, what: Loss, count: u64) {
        *self.losses.borrow_mut().entry(what).or_default() += count;
    }
}
