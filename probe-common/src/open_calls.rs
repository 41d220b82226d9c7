//! Times calls from outside, so that no call reads a clock.
//!
//! A thread is observed at each timer tick and whenever it leaves the CPU. A node on its path, with that node's
//! count of calls, identifies one call. A call that is new on the path began since the last observation, and one
//! that is gone has ended since: in both cases while the thread was on a CPU, for one tick at most.

use crate::{
    Shared,
    events::{Away, SlowCall},
    kernel::tag,
    tree::{Arena, NodeId, Position},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The start of the latest call that was seen in a node.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Stamp {
    calls: u64,
    throws: u64,
    start_ns: u64,
    away: Away,
}

pub trait Stamps: Arena {
    fn stamp(&self, node: NodeId) -> Option<&Shared<Stamp>>;
}

/// Where a thread was last observed.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Watch {
    pub node: NodeId,
    /// While an observation is under way: how far up it has come on the new path and on the old one.
    new: NodeId,
    old: NodeId,
    padding: u32,
    /// Also moved on when the thread gets a CPU again.
    pub observed_ns: u64,
    /// The best guess at when the path changed.
    changed_ns: u64,
    pub outermost_ns: u64,
}

/// A virtual thread, which the scheduler does not know. It is also observed as it mounts and unmounts.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Passenger {
    /// That of its slot.
    pub owner: i64,
    pub watch: Watch,
    /// Its own time off the CPU, and its carrier's when it was last observed.
    pub away: Away,
    pub carrier_away: Away,
    /// The inner tid of its last carrier.
    pub carrier: u32,
    pub is_mounted: u32,
}

impl Passenger {
    /// Added to its slot's index, this stands for it where a tid stands for a platform thread.
    pub const MARK: u32 = 1 << 31;

    /// Brings its times up to `now_ns`, on a carrier with these.
    #[inline(always)]
    pub fn catch_up(&mut self, carrier_away: &Away, carrier_observed_ns: u64, now_ns: u64) {
        if self.is_mounted != 0 {
            self.away = self.away.since(&self.carrier_away.since(carrier_away));
            self.watch.observed_ns = self.watch.observed_ns.max(carrier_observed_ns);
        } else if self.watch.observed_ns != 0 {
            self.away.other_ns =
                self.away.other_ns.wrapping_add(now_ns.saturating_sub(self.watch.observed_ns));
            self.watch.observed_ns = now_ns;
        }
        (self.carrier_away, self.is_mounted) = (*carrier_away, 1);
    }
}

/// Roots and gates count as no node.
#[inline(always)]
fn call_at(trees: &impl Arena, id: NodeId) -> NodeId {
    if id != NodeId::NONE && trees.node(id).is_some_and(|node| node.key.get() != 0) {
        id
    } else {
        NodeId::NONE
    }
}

#[inline(always)]
fn caller_of(trees: &impl Arena, id: NodeId) -> NodeId {
    let parent = trees.detail(id).map(|detail| detail.parent.get()).filter(|&parent| parent < id);
    call_at(trees, parent.unwrap_or(NodeId::NONE))
}

impl Watch {
    /// Starts an observation. Call [`Self::step`] until it returns false.
    #[inline(always)]
    pub fn observe(&mut self, trees: &impl Arena, position: Position, now_ns: u64) {
        let node = call_at(trees, if trees.is_flat(position.node) { position.cut_at } else { position.node });
        (self.old, self.new, self.node) = (self.node, node, node);
        let since_ns = if self.observed_ns == 0 { 0 } else { now_ns.wrapping_sub(self.observed_ns) };
        (self.changed_ns, self.observed_ns) = (now_ns.wrapping_sub(since_ns / 2), now_ns);
    }

    /// A child always lies after its parent, so the later of the two nodes is not on the other path.
    #[inline(always)]
    pub fn step(&mut self, trees: &impl Stamps, away: &Away, ended: impl FnOnce(&mut SlowCall)) -> bool {
        let id = self.new.max(self.old);
        let (Some(node), Some(detail), Some(stamp)) = (trees.node(id), trees.detail(id), trees.stamp(id))
        else {
            return false;
        };
        let (method, calls, throws, before) =
            (node.key.get(), node.calls.get(), detail.throws.get(), stamp.get());
        // The counter of a constructor's delegation also goes down, so it identifies nothing.
        if id == NodeId::NONE || (self.new == self.old && method > 0 && before.calls == calls) {
            return false;
        }
        let caller = caller_of(trees, id);
        if id == self.old {
            self.old = caller;
            if method > 0 {
                let ending = if throws == before.throws {
                    0
                } else if calls == before.calls {
                    1
                } else {
                    2
                };
                let (start_ns, end_ns, away) = (before.start_ns, self.changed_ns, away.since(&before.away));
                ended(&mut SlowCall {
                    tag: tag::SLOW_CALL,
                    thread: 0,
                    subject: 0,
                    padding: 0,
                    method,
                    ending,
                    start_ns,
                    end_ns,
                    away,
                });
            }
        }
        if id == self.new {
            self.new = caller;
            stamp.set(Stamp { calls, throws, start_ns: self.changed_ns, away: *away });
            if caller == NodeId::NONE {
                self.outermost_ns = self.changed_ns;
            }
        }
        true
    }

    /// Starts an observation that ends every open call at `now_ns`.
    pub fn end_all(&mut self, now_ns: u64) {
        (self.old, self.new, self.changed_ns) = (self.node, NodeId::NONE, now_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        testing::{TestArena, seeded},
        tree::{Detail, Key, Node},
    };
    use proptest::prelude::*;

    struct Stamped(TestArena, Vec<Shared<Stamp>>);

    impl Arena for Stamped {
        fn capacity(&self) -> u32 {
            self.0.capacity()
        }
        fn node(&self, id: NodeId) -> Option<&Node> {
            self.0.node(id)
        }
        fn detail(&self, id: NodeId) -> Option<&Detail> {
            self.0.detail(id)
        }
    }

    impl Stamps for Stamped {
        fn stamp(&self, node: NodeId) -> Option<&Shared<Stamp>> {
            self.1.get(node.index() as usize)
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        /// Each step takes 2 ns, and every `tick`th is observed.
        #[test]
        fn every_call_that_spans_a_tick_is_timed_to_within_one(
            steps in prop::collection::vec(prop::option::weighted(0.5, 1..3 as Key), 0..500),
            tick in 1..20u64,
        ) {
            let trees = Stamped(TestArena::new(4096), (0..4096).map(|_| Shared::default()).collect());
            let root = trees.plant(1, NodeId::NONE).unwrap();
            let (mut watch, mut open, mut truth, mut found) = (Watch::default(), vec![], vec![], vec![]);
            let returns = std::iter::repeat_n(None, steps.len() + tick as usize);
            let idle = std::iter::repeat_n(None, tick as usize);
            for (time, step) in (1..).zip(idle.chain(steps).chain(returns)) {
                let here = |open: &[(Position, Key, u64)]| open.last().map_or(Position { node: root, ..Position::default() }, |call| call.0);
                match step {
                    Some(key) => open.push((trees.enter(root, here(&open), key), key, time)),
                    None => truth.extend(open.pop().filter(|call| call.2.next_multiple_of(tick) < time).map(|call| (call.1, call.2, time))),
                }
                if time % tick == 0 {
                    watch.observe(&trees, here(&open), 2 * time);
                    while watch.step(&trees, &Away::default(), |call| found.push(*call)) {}
                }
            }
            prop_assert_eq!(found.len(), truth.len());
            for (call, (method, start, end)) in found.iter().zip(truth) {
                prop_assert_eq!(call.method, method);
                prop_assert!(call.start_ns.abs_diff(2 * start) <= tick && call.end_ns.abs_diff(2 * end) <= tick);
            }
        }
    }
}
