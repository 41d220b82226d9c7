//! The paths of methods that walked stacks hold.

use super::frames::{Frames, Named, Seen};
use crate::model::{Frame, Lost, Method, MethodId, StackId};
use probe_common::{tree::Key, walk::outcome};
use rustc_hash::FxHashMap;

/// Keys from here up are methods seen in stacks; those below are woven.
const FIRST_SEEN: Key = 1 << 30;
/// Beyond this many steps, a new path ends at its longest known start.
const MAX_STEPS: usize = 1 << 20;

pub fn key_of(seen: Seen) -> Key {
    FIRST_SEEN + seen as Key
}

pub fn method_of(frames: &Frames, key: Key) -> Option<&Method> {
    frames.get(Seen::try_from(key.checked_sub(FIRST_SEEN)?).ok()?)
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
pub type Path = Option<StackId>;

#[derive(Default)]
pub struct Paths {
    ids: FxHashMap<Frame, StackId>,
    frames: Vec<Frame>,
    /// How many of them have been passed on.
    defined: usize,
}

impl Paths {
    /// Those that are new since the last time.
    pub fn definitions(&mut self) -> Vec<Frame> {
        self.frames[std::mem::replace(&mut self.defined, self.frames.len())..].to_vec()
    }

    /// Each frame's id and method, innermost first.
    pub fn frames(&self, path: Path) -> impl Iterator<Item = (StackId, Key)> {
        let ids = std::iter::successors(path, |&id| self.frames[id as usize].parent);
        ids.map(|id| (id, self.frames[id as usize].method as Key))
    }

    /// `Err` holds the start of a path that there is no room for.
    pub fn intern(&mut self, steps: impl IntoIterator<Item = Step>) -> Result<Path, Path> {
        steps.into_iter().try_fold(None, |parent, Step { key, line }| {
            let (frame, next) = (Frame { parent, method: key as MethodId, line }, self.ids.len());
            if next == MAX_STEPS {
                return self.ids.get(&frame).copied().map(Some).ok_or(parent);
            }
            Ok(Some(*self.ids.entry(frame).or_insert_with(|| {
                self.frames.push(frame);
                next as StackId
            })))
        })
    }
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
