//! Has the kernel walk the untraced callers of outermost traced calls, as long as those are rare.
//!
//! Outside all traced methods, a thread stands at its tree's *gate*, which has no links, so each call takes
//! the slow path. A method that is called too often gets a link, until the gates are next closed.

use crate::{landmark::landmark, lock, memory};
use probe_common::{
    mapped::Trees,
    tree::{Arena, Key, NodeId, bucket, kind},
};
use std::{
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

/// Walks allowed at once, and more each second: for one method on one thread, and for all together.
const EACH: (u64, u64) = (2000, 100);
const ALL: (u64, u64) = (20_000, 500);

static STARTED: Mutex<Option<Instant>> = Mutex::new(None);
static SECONDS: AtomicU64 = AtomicU64::new(0);
static WALKS: AtomicU64 = AtomicU64::new(0);
/// The gates that have links.
static OPEN: Mutex<Vec<NodeId>> = Mutex::new(Vec::new());

landmark!(fn outermost_call(key: Key));

/// Returns the address to probe.
pub fn begin() -> u64 {
    *lock(&STARTED) = Some(Instant::now());
    SECONDS.store(0, Relaxed);
    WALKS.store(0, Relaxed);
    lock(&OPEN).clear();
    outermost_call as *const () as u64
}

fn is(trees: &Trees<'_>, node: NodeId, kind: u16) -> bool {
    trees.detail(node).is_some_and(|detail| detail.kind.get() == kind)
}

/// The gate of `node` if it is a root; otherwise, or if there is no room for one, `node` itself.
pub fn gate(trees: &Trees<'_>, node: NodeId) -> NodeId {
    let known = || trees.node(node).map(|root| root.next.get()).filter(|&gate| gate != NodeId::NONE);
    if is(trees, node, kind::ROOT) { known().or_else(|| trees.new_gate(node)).unwrap_or(node) } else { node }
}

/// The root if `node` is its gate; otherwise `node` itself.
pub fn past_gate(trees: &Trees<'_>, node: NodeId) -> NodeId {
    trees.detail(node).filter(|_| is(trees, node, kind::GATE)).map_or(node, |gate| gate.parent.get())
}

/// `callee` is the node of an outermost call of `key`.
pub fn observe(trees: &Trees<'_>, root: NodeId, callee: NodeId, key: Key) -> Option<()> {
    let walks = &trees.detail(callee).filter(|_| is(trees, callee, kind::CONTEXT))?.owner;
    let allows =
        |(at_once, each_second): (u64, u64), used: u64| used < at_once + each_second * SECONDS.load(Relaxed);
    if allows(EACH, walks.get() as u64) && allows(ALL, WALKS.load(Relaxed)) {
        walks.add(1);
        WALKS.fetch_add(1, Relaxed);
        outermost_call(key);
    } else {
        let gate = gate(trees, root);
        let link = &trees.node(gate)?.children[bucket(key)];
        // A thread whose slot is not its first choice comes here for every call.
        if link.get() == NodeId::NONE {
            link.set(trees.node(root)?.children[bucket(key)].get());
            lock(&OPEN).push(gate);
        }
    }
    Some(())
}

/// A gate's links only repeat its root's, so any thread may clear them.
pub fn close_gates() {
    SECONDS.store(lock(&STARTED).map_or(0, |started| started.elapsed().as_secs()), Relaxed);
    let Some(trees) = memory::trees() else { return };
    for gate in
        lock(&OPEN).drain(..).filter(|&gate| is(&trees, gate, kind::GATE)).filter_map(|gate| trees.node(gate))
    {
        gate.children.iter().for_each(|link| link.set(NodeId::NONE));
    }
}
