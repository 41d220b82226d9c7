//! Takes in the stacks that the kernel walked, for the `sample` and `weave` sources.

use super::{
    contexts::Place,
    frames::{Frames, Named},
    kernel::Kernel,
    placing::WovenStack,
    samples::{Samples, Spot},
    stacks::{Meaning, Paths, Step, flaw},
    weave::Weave,
};
use crate::{
    hotspot::Jvm,
    model::{Kind, Lost, Walks},
    target::Target,
};
use probe_common::{
    kernel::{StackHeader, Thread},
    tree::Key,
    walk::{Frame, Layout, outcome},
};
use rustc_hash::FxHashMap;

pub struct Walked {
    /// `None` until the JVM is far enough into its start.
    pub layout: Option<Layout>,
    pub frames: Frames,
    pub paths: Paths,
    /// By slot of the kernel's cache.
    meanings: FxHashMap<u32, (Meaning, u32)>,
    /// By caller and callee.
    pub outermost_calls: FxHashMap<(Option<Key>, Key), u64>,
    pub flaws: FxHashMap<Lost, u64>,
    pub walks: Walks,
}

impl Walked {
    pub fn new() -> Self {
        let (paths, meanings, outermost_calls, flaws, walks) = Default::default();
        Self { layout: None, frames: Frames::new(), paths, meanings, outermost_calls, flaws, walks }
    }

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
        stack: &[Named],
        weave: Option<&Weave>,
        kernel: &Kernel,
        samples: &mut Samples,
    ) {
        let meaning = self.interpret(header, stack, weave, kernel);
        if let Some(evicted) = self.meanings.insert(header.slot, (meaning, header.outcome)) {
            self.count(evicted, header.evicted, samples);
        }
    }

    /// Collects the counts that are still in the kernel.
    pub fn flush(&mut self, kernel: &Kernel, samples: &mut Samples) {
        let mut meanings: Vec<_> = self.meanings.drain().collect();
        meanings.sort_by_key(|&(slot, _)| slot);
        for (slot, meaning) in meanings {
            self.count(meaning, kernel.stack_count(slot), samples);
        }
    }

    /// Samples that were lost still stand for their share of the thread's time.
    pub fn add_dropped(&mut self, thread: &Thread, is_weaving: bool, samples: &mut Samples) {
        if thread.dropped_samples > 0 {
            let marker =
                Named { method: self.frames.marker("[samples dropped from a full buffer]"), line: None };
            let path = self
                .paths
                .intern([Step::from(&marker)].into_iter().filter(|_| !is_weaving))
                .unwrap_or_default();
            samples.add(
                thread.serial,
                Spot { path, ..Spot::at(Place::default(), false) },
                thread.dropped_samples,
            );
        }
    }

    fn interpret(
        &mut self,
        header: &StackHeader,
        stack: &[Named],
        weave: Option<&Weave>,
        kernel: &Kernel,
    ) -> Meaning {
        let broken = flaw(header.outcome);
        let has_gone = stack.iter().any(|named| named.method == self.frames.gone);
        let flaw = broken.map(|(lost, _)| lost).or(has_gone.then_some(Lost::FreedCode));
        let mut spot = Spot::at(Place::default(), false);
        let steps: Vec<Step> = if let Some(weave) = weave {
            let is_whole = flaw.is_none()
                && stack.iter().all(|named| self.frames.method(named.method).kind != Kind::Marker);
            let woven = WovenStack::new(&self.frames, &weave.weaver(), stack);
            if header.callee != 0 {
                let caller = woven.caller(header.callee, is_whole);
                return caller
                    .map_or(Meaning::Nothing, |caller| Meaning::Call { caller, callee: header.callee });
            }
            woven.place(&kernel.trees(), header.position, is_whole).map_or(Vec::new(), |placed| {
                spot = Spot { entry: placed.entry, ..Spot::at(placed.place, placed.in_probe) };
                // A broken walk outside all traced methods is of no interest.
                if placed.place.is_outside(&kernel.trees()) && !is_whole { Vec::new() } else { placed.rest }
            })
        } else {
            // Every sample must land somewhere, or the others would be weighed too heavily.
            let reason = broken.map(|(_, reason)| reason).or(stack.is_empty().then_some("[unknown]"));
            let root = reason.map(|reason| Named { method: self.frames.marker(reason), line: None });
            root.iter().chain(stack).map(Step::from).collect()
        };
        let path = self.paths.intern(steps.into_iter());
        spot.path = path.unwrap_or_else(|start| start);
        Meaning::Sample {
            thread: header.thread,
            spot,
            flaw: flaw.or(path.is_err().then_some(Lost::ShortenedStacks)),
        }
    }

    fn count(&mut self, (meaning, ending): (Meaning, u32), count: u64, samples: &mut Samples) {
        match meaning {
            Meaning::Sample { thread, spot, flaw } => {
                samples.add(thread, spot, count);
                flaw.into_iter().for_each(|flaw| *self.flaws.entry(flaw).or_default() += count);
                self.walks.samples += count;
                self.walks.java += if ending == outcome::NOT_JAVA { 0 } else { count };
                self.walks.whole += if ending == outcome::WHOLE { count } else { 0 };
            }
            Meaning::Call { caller, callee } => {
                *self.outermost_calls.entry((caller, callee)).or_default() += count
            }
            Meaning::Nothing => {}
        }
    }
}
