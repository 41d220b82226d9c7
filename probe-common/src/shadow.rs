//! A thread's call stack, rebuilt from HotSpot's method entry and return probes, which do not always pair up.

use crate::{
    Shared,
    kernel::Loss,
    tree::{Arena, Key, NodeId, Position},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How far down a repair looks.
const REPAIR_DEPTH: u32 = 512;
/// C1 inlines 9 levels by default; stale frames can double that.
const INLINED_DEPTH: u32 = 32;

/// Addresses of the interned class name, method name and descriptor.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Symbols {
    pub class: u64,
    pub name: u64,
    pub descriptor: u64,
}

/// Frames form a two-way list, so that a thread reuses the ones it has and depth has no limit of its own.
#[derive(Default, FromBytes)]
#[repr(C)]
pub struct Frame {
    class: Shared<u64>,
    name: Shared<u64>,
    descriptor: Shared<u64>,
    stack_pointer: Shared<u64>,
    /// Known only for a call that shares its caller's stack pointer, as one inlined by C1 does.
    call_site: Shared<u64>,
    node: Shared<NodeId>,
    cut_at: Shared<NodeId>,
    /// 0 in a thread's base frame, whose node is the root.
    below: Shared<u32>,
    above: Shared<u32>,
    /// With `--latency`: the clock, and the thread's time off the CPU, at the entry.
    pub entered: Shared<[u64; 2]>,
}

impl Frame {
    #[inline(always)]
    pub fn position(&self) -> Position {
        Position { node: self.node.get(), cut_at: self.cut_at.get() }
    }

    #[inline(always)]
    pub fn runs(&self, method: &Symbols) -> bool {
        self.name.get() == method.name
            && self.class.get() == method.class
            && self.descriptor.get() == method.descriptor
    }
}

pub trait Frames: Arena {
    fn frame(&self, index: u32) -> Option<&Frame>;
    /// The index of an unused frame, from 1.
    fn new_frame(&self) -> Option<u32>;
    fn lose(&self, what: Loss, count: u64);
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Stack {
    /// 0 until the thread's first call.
    pub base: u32,
    pub top: u32,
    pub root: NodeId,
    /// Open calls above `top` that got no frame.
    pub unrecorded: u32,
}

impl Stack {
    /// A stack for `thread`, made from the base frame of an ended thread unless `retired` is 0.
    #[inline(always)]
    pub fn new(frames: &impl Frames, thread: u32, retired: u32) -> Option<Self> {
        let base = if retired == 0 { frames.new_frame()? } else { retired };
        let frame = frames.frame(base)?;
        let root = frames.plant(thread, frame.node.get())?;
        frame.node.set(root);
        Some(Self { base, top: base, root, unrecorded: 0 })
    }

    #[inline(always)]
    pub fn position(&self, frames: &impl Frames) -> Position {
        match frames.frame(self.top) {
            Some(frame) if self.unrecorded == 0 => frame.position(),
            _ => Position::default(),
        }
    }

    /// `key` is 0 for a method that has no id. `call_site` is read only when it is needed.
    #[inline(always)]
    pub fn enter(
        &mut self,
        frames: &impl Frames,
        method: &Symbols,
        key: Key,
        stack_pointer: u64,
        call_site: impl FnOnce() -> u64,
    ) {
        let inlined = frames.frame(self.top).is_some_and(|top| top.stack_pointer.get() == stack_pointer);
        let call_site = if inlined { call_site() } else { 0 };
        if call_site != 0 {
            self.drop_earlier_call(frames, stack_pointer, call_site);
        }
        let from = if key == 0 { Position::default() } else { self.position(frames) };
        let Some(frame) = self.push(frames) else {
            self.unrecorded = self.unrecorded.wrapping_add(1);
            frames.enter(self.root, Position::default(), 1);
            return;
        };
        let position = frames.enter(self.root, from, key.max(1));
        frame.class.set(method.class);
        frame.name.set(method.name);
        frame.descriptor.set(method.descriptor);
        frame.stack_pointer.set(stack_pointer);
        frame.call_site.set(call_site);
        frame.node.set(position.node);
        frame.cut_at.set(position.cut_at);
    }

    #[inline(always)]
    pub fn leave(&mut self, frames: &impl Frames, method: &Symbols) {
        if self.unrecorded > 0 {
            self.unrecorded -= 1;
        } else if self.top == self.base {
            frames.lose(Loss::EnteredBeforeTracing, 1);
        } else if let Some(found) = self.find(frames, REPAIR_DEPTH, |frame| Some(frame.runs(method))) {
            self.pop_through(frames, found, false);
        } else {
            frames.lose(Loss::ReturnWithoutEntry, 1);
        }
    }

    #[inline(always)]
    fn push<'a>(&mut self, frames: &'a impl Frames) -> Option<&'a Frame> {
        let top = frames.frame(self.top).filter(|_| self.unrecorded == 0)?;
        if top.above.get() == 0 {
            top.above.set(frames.new_frame()?);
        }
        let frame = frames.frame(top.above.get())?;
        frame.below.set(self.top);
        self.top = top.above.get();
        Some(frame)
    }

    /// An exception leaves a method inlined by C1 without a return. If that happens in a loop, the same
    /// call site comes round again in the same physical frame, which proves the earlier call over.
    #[inline(always)]
    fn drop_earlier_call(&mut self, frames: &impl Frames, stack_pointer: u64, call_site: u64) {
        let is_earlier_call = |frame: &Frame| {
            (frame.stack_pointer.get() == stack_pointer).then(|| frame.call_site.get() == call_site)
        };
        if let Some(found) = self.find(frames, INLINED_DEPTH, is_earlier_call) {
            self.pop_through(frames, found, true);
        }
    }

    /// The nearest frame for which `test` is true. It returns `None` to give up.
    #[inline(always)]
    fn find(&self, frames: &impl Frames, depth: u32, test: impl Fn(&Frame) -> Option<bool>) -> Option<u32> {
        let mut index = self.top;
        for _ in 0..depth {
            let frame = frames.frame(index).filter(|_| index != self.base)?;
            if test(frame)? {
                return Some(index);
            }
            index = frame.below.get();
        }
        None
    }

    /// Pops `last` and all above it. Those above never returned; nor did `last` if it is `stale`.
    #[inline(always)]
    fn pop_through(&mut self, frames: &impl Frames, last: u32, stale: bool) {
        let Some(below) = frames.frame(last).map(|frame| frame.below.get()) else { return };
        let survivor = if stale { below } else { last };
        if self.top != survivor {
            for _ in 0..=REPAIR_DEPTH {
                let Some(frame) = frames.frame(self.top) else { break };
                if let Some(detail) = frames.detail(frame.node.get()) {
                    detail.repaired.set(1);
                }
                if self.top == survivor {
                    break;
                }
                frames.lose(Loss::EntryWithoutReturn, 1);
                self.top = frame.below.get();
            }
        }
        self.top = below;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{TestArena, seeded};
    use proptest::prelude::*;
    use std::collections::BTreeMap;

    fn symbols(key: Key) -> Symbols {
        Symbols { class: 1, name: key as u64, descriptor: 2 }
    }

    fn call(stack: &mut Stack, arena: &TestArena, key: Key, stack_pointer: u64) {
        stack.enter(arena, &symbols(key), key, stack_pointer, || 1000 + key as u64);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn balanced_calls_need_no_repair(
            steps in prop::collection::vec(prop::option::weighted(0.55, 1..5), 0..1000),
            frames in prop::sample::select(vec![4, 2000]),
        ) {
            let arena = TestArena::with_frames(4096, frames);
            let mut stack = Stack::new(&arena, 1, 0).unwrap();
            let (mut open, mut truth, mut too_deep) = (vec![], BTreeMap::<_, u64>::new(), 0);
            for step in steps {
                if let Some(key) = step {
                    // Frame 0 is never used, and frame 1 is the base.
                    if open.len() + 2 < frames {
                        *truth.entry((open.last().copied().unwrap_or(0), key)).or_default() += 1;
                    } else {
                        too_deep += 1;
                    }
                    open.push(key);
                    call(&mut stack, &arena, key, 100_000 - open.len() as u64);
                } else if let Some(key) = open.pop() {
                    stack.leave(&arena, &symbols(key));
                }
            }
            prop_assert_eq!(arena.edges(), truth);
            prop_assert_eq!(arena.node(stack.root).unwrap().calls.get(), too_deep);
            prop_assert!(arena.losses().is_empty());
        }
    }

    #[test]
    fn missing_returns_are_popped_and_counted() {
        let arena = TestArena::new(64);
        let mut stack = Stack::new(&arena, 1, 0).unwrap();
        for key in 1..=4 {
            call(&mut stack, &arena, key, 100 - key as u64);
        }
        stack.leave(&arena, &symbols(9));
        stack.leave(&arena, &symbols(2));
        call(&mut stack, &arena, 5, 98);
        for key in [5, 1, 8] {
            stack.leave(&arena, &symbols(key));
        }
        assert_eq!(arena.edges()[&(1, 5)], 1);
        let expected =
            [(Loss::EntryWithoutReturn, 2), (Loss::ReturnWithoutEntry, 1), (Loss::EnteredBeforeTracing, 1)];
        assert_eq!(arena.losses(), expected.into());
    }

    #[test]
    fn an_inlined_method_that_throws_in_a_loop_does_not_pile_up() {
        let arena = TestArena::new(64);
        let mut stack = Stack::new(&arena, 1, 0).unwrap();
        call(&mut stack, &arena, 1, 100);
        for _ in 0..1000 {
            call(&mut stack, &arena, 2, 100);
            call(&mut stack, &arena, 3, 100);
        }
        stack.leave(&arena, &symbols(1));
        assert_eq!(arena.edges(), [((0, 1), 1), ((1, 2), 1000), ((2, 3), 1000)].into());
        assert_eq!(arena.losses(), [(Loss::EntryWithoutReturn, 2000)].into());
    }
}
