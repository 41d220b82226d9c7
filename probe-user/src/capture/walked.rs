//! Takes in the samples and the stacks that the kernel walked, and follows the kernel's cache of stacks.

use super::{
    frames::{Frames, Named},
    kernel::Kernel,
    nodes::{Nodes, Place},
    placing::WovenStack,
    stacks::{Path, Paths, Step, flaw},
    weave::Weave,
};
use crate::{
    hotspot::Jvm,
    model::{Chunk, Kind, Lost, MethodId, Spot, ThreadId, Walks},
    target::Target,
};
use probe_common::{
    kernel::{StackHeader, purpose},
    tree::Key,
    walk::{Frame, Layout, outcome},
};
use rustc_hash::FxHashMap;
use std::mem::{replace, take};

/// What each count of a stack means.
#[derive(Clone, Copy)]
enum Meaning {
    /// The spot's node is that of the place.
    Sample {
        place: Place,
        spot: Spot,
        flaw: Option<Lost>,
        outcome: u32,
    },
    /// An outermost call of a woven method, from an untraced caller or from the start of its thread.
    Call {
        caller: Option<Key>,
        callee: Key,
    },
    Nothing,
}

/// A stack in the kernel's cache.
struct Cached {
    hash: u64,
    meaning: Meaning,
    /// How much of its count has been taken.
    taken: u64,
}

#[derive(Default)]
pub struct Walked {
    /// `None` until the JVM is far enough into its start.
    pub layout: Option<Layout>,
    pub frames: Frames,
    paths: Paths,
    /// By slot.
    cache: FxHashMap<u32, Cached>,
    samples: FxHashMap<(Place, Spot), u64>,
    /// By callee and caller.
    outermost_calls: FxHashMap<(Key, Option<Key>), u64>,
    flaws: FxHashMap<Lost, u64>,
    walks: Walks,
}

impl Walked {
    /// Gives the kernel the layout, as soon as the JVM has one.
    pub fn prepare(&mut self, jvm: &Jvm, kernel: &Kernel) -> bool {
        if self.layout.is_none() {
            jvm.memory.refresh();
            self.layout = jvm.layout().inspect(|layout| kernel.set_layout(layout));
        }
        self.layout.is_some()
    }

    pub fn name(&mut self, target: &Target, jvm: &Jvm, frames: &[Frame]) -> Vec<Named> {
        self.frames.name(target, jvm, &self.layout.unwrap_or_default(), frames)
    }

    /// A stack has taken a slot.
    pub fn absorb(
        &mut self,
        header: &StackHeader,
        thread: ThreadId,
        stack: &[Named],
        weave: Option<&Weave>,
        kernel: &Kernel,
    ) {
        let meaning = self.interpret(header, thread, stack, weave, kernel);
        if let Some(evicted) = self.cache.insert(header.slot, Cached { hash: header.hash, meaning, taken: 0 })
        {
            self.count(evicted.meaning, header.evicted.saturating_sub(evicted.taken));
        }
    }

    pub fn add_sample(&mut self, place: Place, spot: Spot, count: u64) {
        *self.samples.entry((place, spot)).or_default() += count;
    }

    /// Samples that were lost still stand for their share of the thread's time.
    pub fn add_dropped(&mut self, thread: ThreadId, count: u64, is_weaving: bool) {
        let stack = if is_weaving { None } else { self.marker("[samples dropped from a full buffer]") };
        self.add_sample(Place::default(), Spot { thread: Some(thread), stack, ..Spot::default() }, count);
    }

    fn marker(&mut self, name: &str) -> Path {
        let marker = Named { method: self.frames.marker(name), line: None };
        self.paths.intern([Step::from(&marker)]).unwrap_or_default()
    }

    /// The nodes must have been read since the last stack came.
    pub fn harvest(&mut self, kernel: &Kernel, nodes: &mut Nodes, chunk: &mut Chunk) {
        let grown = self.cache.iter_mut().filter_map(|(&slot, cached)| {
            let count = kernel.stack_count(slot, cached.hash).filter(|&count| count > cached.taken)?;
            Some((cached.meaning, count - replace(&mut cached.taken, count)))
        });
        for (meaning, count) in grown.collect::<Vec<_>>() {
            self.count(meaning, count);
        }
        let figures = &mut chunk.figures;
        let samples = self
            .samples
            .drain()
            .map(|((place, spot), count)| (Spot { node: nodes.find(place), ..spot }, count));
        figures.samples.extend(samples);
        figures.samples.sort_unstable();
        for ((callee, caller), calls) in self.outermost_calls.drain() {
            figures.entries.push((callee as MethodId, caller.map(|caller| caller as MethodId), calls));
        }
        figures.lost.extend(self.flaws.drain());
        figures.walks = take(&mut self.walks);
        chunk.definitions.frames = take(&mut self.paths.new);
    }

    /// A broken walk starts at a marker that says why.
    fn whole_path(&mut self, stack: &[Named], ending: u32) -> Result<Path, Path> {
        let reason = flaw(ending).map(|(_, reason)| reason).or(stack.is_empty().then_some("[unknown]"));
        let root = reason.map(|reason| Named { method: self.frames.marker(reason), line: None });
        self.paths.intern(root.iter().chain(stack).map(Step::from))
    }

    fn interpret(
        &mut self,
        header: &StackHeader,
        thread: ThreadId,
        stack: &[Named],
        weave: Option<&Weave>,
        kernel: &Kernel,
    ) -> Meaning {
        let has_gone = stack.iter().any(|named| named.method == self.frames.gone);
        let flaw = flaw(header.outcome).map(|(lost, _)| lost).or(has_gone.then_some(Lost::FreedCode));
        let (mut place, mut spot) = (Place::default(), Spot { thread: Some(thread), ..Spot::default() });
        let path = if let Some(weave) = weave {
            let is_whole = flaw.is_none()
                && stack.iter().all(|named| self.frames.method(named.method).kind != Kind::Marker);
            let woven = WovenStack::new(&self.frames, &weave.weaver(), stack);
            if header.purpose == purpose::CALL {
                let callee = header.callee;
                return woven
                    .caller(callee, is_whole)
                    .map_or(Meaning::Nothing, |caller| Meaning::Call { caller, callee });
            }
            let steps =
                woven.place(&kernel.trees(), header.position, is_whole).map_or(Vec::new(), |placed| {
                    (place, spot.entry, spot.probe) = (placed.place, placed.entry, placed.probe);
                    // A broken walk outside all traced methods is of no interest.
                    if place.is_outside(&kernel.trees()) && !is_whole { Vec::new() } else { placed.rest }
                });
            self.paths.intern(steps)
        } else {
            // Every sample must land somewhere, or the others would be weighed too heavily.
            self.whole_path(stack, header.outcome)
        };
        spot.stack = path.unwrap_or_else(|start| start);
        let flaw = flaw.or(path.is_err().then_some(Lost::ShortenedStacks));
        Meaning::Sample { place, spot, flaw, outcome: header.outcome }
    }

    fn count(&mut self, meaning: Meaning, count: u64) {
        match meaning {
            _ if count == 0 => {}
            Meaning::Sample { place, spot, flaw, outcome } => {
                self.add_sample(place, spot, count);
                flaw.into_iter().for_each(|flaw| *self.flaws.entry(flaw).or_default() += count);
                self.walks.samples += count;
                self.walks.java += if outcome == outcome::NOT_JAVA { 0 } else { count };
                self.walks.whole += if outcome == outcome::WHOLE { count } else { 0 };
            }
            Meaning::Call { caller, callee } => {
                *self.outermost_calls.entry((callee, caller)).or_default() += count
            }
            Meaning::Nothing => {}
        }
    }
}
