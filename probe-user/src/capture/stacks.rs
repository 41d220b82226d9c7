//! The loader's side of the kernel's cache of stacks, and the paths of methods that those stacks hold.

use super::{
    frames::{Frames, Named, Seen},
    samples::Spot,
};
use crate::model::{Lost, Method};
use probe_common::{tree::Key, walk::outcome};
use rustc_hash::FxHashMap;
use std::num::NonZeroU32;

/// Keys from here up are methods seen in stacks; those below are woven.
const FIRST_SEEN: Key = 1 << 30;
/// Beyond this many steps, a new path ends at its longest known start.
const MAX_STEPS: usize = 1 << 20;

pub fn key_of(seen: Seen) -> Key {
    FIRST_SEEN + seen as Key
}

pub fn method_of(frames: &Frames, key: Key) -> Option<Method> {
    key.checked_sub(FIRST_SEEN)
        .and_then(|seen| Seen::try_from(seen).ok())
        .and_then(|seen| frames.get(seen))
        .cloned()
}

/// A method, and the line that it is at.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Step {
    pub key: Key,
    pub line: Option<u32>,
}

impl From<&Named> for Step {
    fn from(named: &Named) -> Self {
        Self { key: key_of(named.method), line: named.line }
    }
}

/// A sequence of steps, which may be empty.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Path(Option<NonZeroU32>);

#[derive(Default)]
pub struct Paths {
    /// Each with the path that it continues.
    steps: Vec<(Path, Step)>,
    ids: FxHashMap<(Path, Step), Path>,
}

impl Paths {
    /// `Err` holds the start of a path that there is no room for.
    pub fn intern(&mut self, mut steps: impl Iterator<Item = Step>) -> Result<Path, Path> {
        steps.try_fold(Path::default(), |path, step| {
            if let Some(&known) = self.ids.get(&(path, step)) {
                return Ok(known);
            }
            if self.steps.len() == MAX_STEPS {
                return Err(path);
            }
            self.steps.push((path, step));
            Ok(*self.ids.entry((path, step)).or_insert(Path(NonZeroU32::new(self.steps.len() as u32))))
        })
    }

    /// Outermost first.
    pub fn steps(&self, path: Path) -> Vec<Step> {
        let entry = |path: Path| path.0.map(|id| self.steps[id.get() as usize - 1]);
        let mut steps: Vec<_> =
            std::iter::successors(entry(path), |&(before, _)| entry(before)).map(|(_, step)| step).collect();
        steps.reverse();
        steps
    }
}

/// What each count of a stack means.
#[derive(Clone, Copy)]
pub enum Meaning {
    Sample {
        thread: u32,
        spot: Spot,
        flaw: Option<Lost>,
    },
    /// An outermost call of a woven method, from an untraced caller or from the start of its thread.
    Call {
        caller: Option<Key>,
        callee: Key,
    },
    Nothing,
}

/// What is wrong with a walk that ended so, and the name under which its CPU time is kept.
pub fn flaw(ending: u32) -> Option<(Lost, &'static str)> {
    Some(match ending {
        outcome::WHOLE | outcome::NOT_JAVA => return None,
        outcome::TOO_DEEP => (Lost::CutStacks, "[stack cut: too deep]"),
        outcome::UNREADABLE => (Lost::WalkUnreadable, "[broken walk: unreadable memory]"),
        outcome::BAD_INTERPRETED_FRAME => (Lost::WalkInterpreter, "[broken walk: bad interpreted frame]"),
        outcome::TOP_FRAME => (Lost::WalkTopFrame, "[broken walk: top frame in transition]"),
        outcome::NO_ANCHOR => (Lost::WalkNoAnchor, "[broken walk: no way from native code to Java]"),
        _ => (Lost::WalkUnknownCode, "[broken walk: unknown return address]"),
    })
}
