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
    hotspot::{Jvm, class_label},
    model::{Allocation, Chunk, Kind, Lost, MethodId, Spot, ThreadId, Walks},
    rewrite::probe_class,
    target::Target,
};
use probe_common::{
    heap::Heap,
    kernel::{StackHeader, Tally, purpose},
    tree::Key,
    walk::{Frame, Layout, kind, outcome},
};
use rustc_hash::FxHashMap;
use std::{
    mem::{replace, take},
    rc::Rc,
};

/// When this many stacks are known by their hash, only those in the kernel's cache stay known.
const MAX_HASHES: usize = 500_000;

/// What each count of a stack means.
#[derive(Clone)]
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
    Allocation {
        thread: ThreadId,
        class: Rc<str>,
        stack: Path,
    },
    Nothing,
}

/// A stack in the kernel's cache.
struct Cached {
    hash: u64,
    meaning: Meaning,
    /// How much of its count has been taken.
    taken: Tally,
}

#[derive(Default)]
pub struct Walked {
    /// `None` until the JVM is far enough into its start.
    pub layout: Option<Layout>,
    pub heap: Option<Heap>,
    /// Whether records refer to the stacks of CPU samples.
    pub keeps_samples: bool,
    by_hash: FxHashMap<u64, Path>,
    allocations: FxHashMap<(ThreadId, Rc<str>, Path), Tally>,
    pub frames: Frames,
    pub paths: Paths,
    /// By slot.
    cache: FxHashMap<u32, Cached>,
    samples: FxHashMap<(Place, Spot), u64>,
    /// By callee and caller.
    outermost_calls: FxHashMap<(Key, Option<Key>), u64>,
    flaws: FxHashMap<Lost, u64>,
    walks: Walks,
}

impl Walked {
    /// Tells the kernel how the JVM's frames and objects are laid out, as soon as it has them.
    pub fn prepare(&mut self, jvm: &Jvm, kernel: &Kernel) -> bool {
        if self.heap.is_none() {
            jvm.memory.refresh();
            self.layout =
                self.layout.or_else(|| jvm.layout().inspect(|&layout| kernel.layout[0].set(layout)));
            self.heap = self.layout.and_then(|_| jvm.heap()).inspect(|&heap| kernel.heap[0].set(heap));
        }
        self.heap.is_some()
    }

    /// The stack that a record refers to.
    pub fn by_hash(&self, hash: u64) -> Path {
        self.by_hash.get(&hash).copied().flatten()
    }

    /// A stack for an event. The frames through which Java code reached the kernel or a probe say nothing.
    pub fn event_path(&mut self, stack: &[Named], ending: u32) -> Path {
        let is_java = |named: &Named| self.frames.method(named.method).kind == Kind::Java;
        let stack = self.before_probes(stack);
        let end = stack.iter().rposition(is_java).map_or(stack.len(), |last| last + 1);
        self.whole_path(&stack[..end], ending).unwrap_or_else(|start| start)
    }

    fn before_probes<'a>(&self, stack: &'a [Named]) -> &'a [Named] {
        let is_probe =
            |named: &Named| self.frames.method(named.method).class.starts_with(probe_class::PREFIX);
        stack.split(is_probe).next().unwrap_or_default()
    }

    pub fn name(&mut self, target: &Target, jvm: &Jvm, frames: &[Frame], is_unlock: bool) -> Vec<Named> {
        let layout = self.layout.unwrap_or_default();
        let top = frames.iter().position(|frame| frame.kind() >= kind::COMPILED);
        let Some(top) = top.filter(|&top| is_unlock && frames[top].kind() == kind::COMPILED) else {
            return self.frames.name(target, jvm, &layout, frames);
        };
        [
            self.frames.name(target, jvm, &layout, &frames[top + 1..]),
            self.frames.unlocking(jvm, &layout, frames[top]),
        ]
        .concat()
    }

    /// A stack has taken a slot.
    pub fn absorb(
        &mut self,
        header: &StackHeader,
        thread: ThreadId,
        stack: &[Named],
        weave: Option<&Weave>,
        (jvm, kernel): (&Jvm, &Kernel),
    ) {
        if self.by_hash.len() >= MAX_HASHES {
            self.by_hash =
                self.cache.values().filter_map(|cached| self.by_hash.remove_entry(&cached.hash)).collect();
        }
        let meaning = match header.purpose {
            purpose::ALLOCATION => {
                let class =
                    jvm.bytes(header.class).map_or("[unknown]".into(), |name| class_label(&name)).into();
                Meaning::Allocation { thread, class, stack: self.event_path(stack, header.outcome) }
            }
            purpose::EVENT | purpose::UNLOCK => Meaning::Nothing,
            _ => self.interpret(header, thread, stack, weave, kernel),
        };
        // The event of a CPU sample has its thread, and the kernel's frames.
        let is_sample =
            header.purpose == purpose::SAMPLE || (header.purpose == purpose::EVENT && header.thread != 0);
        if is_sample && self.keeps_samples {
            let path =
                self.whole_path(self.before_probes(stack), header.outcome).unwrap_or_else(|start| start);
            self.by_hash.insert(header.hash, path);
        } else if matches!(header.purpose, purpose::EVENT | purpose::UNLOCK) {
            let path = self.event_path(stack, header.outcome);
            self.by_hash.insert(header.hash, path);
        }
        let cached = Cached { hash: header.hash, meaning, taken: Tally::default() };
        if let Some(evicted) = self.cache.insert(header.slot, cached) {
            self.count(evicted.meaning, header.evicted.combine(evicted.taken, u64::saturating_sub));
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
            let tally = kernel.tally(slot, cached.hash).filter(|tally| tally.count > cached.taken.count)?;
            Some((
                cached.meaning.clone(),
                tally.combine(replace(&mut cached.taken, tally), u64::saturating_sub),
            ))
        });
        for (meaning, tally) in grown.collect::<Vec<_>>() {
            self.count(meaning, tally);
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
        for ((thread, class, stack), Tally { count, bytes, objects }) in self.allocations.drain() {
            let (bytes, objects) = (bytes as f64, objects as f64 / Tally::PARTS as f64);
            let (thread, class) = (Some(thread), class.to_string());
            figures.allocations.push(Allocation { thread, class, stack, bytes, objects, samples: count });
        }
        figures.lost.extend(self.flaws.drain());
        figures.walks = take(&mut self.walks);
        chunk.definitions.frames = self.paths.definitions();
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

    fn count(&mut self, meaning: Meaning, tally: Tally) {
        let count = tally.count;
        match meaning {
            _ if count == 0 => {}
            Meaning::Allocation { thread, class, stack } => {
                let sum = self.allocations.entry((thread, class, stack)).or_default();
                *sum = sum.combine(tally, u64::saturating_add);
            }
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
