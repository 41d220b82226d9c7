//! Stacks, threads and activities in words.

use super::Report;
use crate::{
    model::{Activity, Frame, StackId, State, ThreadId},
    output::names::{printable, shorten},
};
use std::io::{self, Write};

const FRAMES: usize = 4;
/// Leaves room for the rest of a sentence or a row.
const NAME_WIDTH: usize = 60;

pub fn simple_class(class: &str) -> String {
    printable(class.rsplit('.').next().unwrap_or(class))
}

impl Report<'_> {
    pub(super) fn thread_name(&self, thread: ThreadId) -> String {
        format!("\"{}\"", shorten(&printable(&self.profile.threads[thread as usize].name), NAME_WIDTH))
    }

    pub(super) fn frame(&self, frame: &Frame) -> String {
        let method = self.method(frame.method);
        // A line tells overloads apart.
        let with_line = |line| {
            format!(
                "{}:{line}",
                shorten(&format!("{}.{}", simple_class(&method.class), printable(&method.name)), NAME_WIDTH)
            )
        };
        frame.line.map_or_else(|| self.names.short(frame.method, NAME_WIDTH), with_line)
    }

    /// From the first frame outside the JDK, if there is one.
    fn frames(&self, stack: Option<StackId>) -> impl Iterator<Item = &Frame> {
        let is_own = |frame: &Frame| self.method(frame.method).is_application();
        let start = self.profile.stack(stack).position(is_own).unwrap_or(0);
        self.profile
            .stack(stack)
            .skip(start)
            .filter(|frame| !self.method(frame.method).class.contains("$$Lambda"))
    }

    pub(super) fn place(&self, stack: Option<StackId>) -> String {
        self.frames(stack).next().map_or("an unknown place".into(), |frame| self.frame(frame))
    }

    /// A stack's first frames, on as few lines as they fit.
    pub(super) fn stack(
        &self,
        out: &mut dyn Write,
        indent: &str,
        lead: &str,
        stack: Option<StackId>,
    ) -> io::Result<()> {
        let mut frames: Vec<_> = self.frames(stack).take(FRAMES + 1).map(|frame| self.frame(frame)).collect();
        if let Some(last) = frames.get_mut(FRAMES) {
            *last = "…".into();
        }
        let frames = if frames.is_empty() { self.place(None) } else { frames.join(" < ") };
        let below = format!("{indent}    ");
        let options = textwrap::Options::new(self.width).initial_indent(indent).subsequent_indent(&below);
        writeln!(
            out,
            "{}",
            textwrap::fill(
                &format!("{lead} {frames}"),
                options.word_splitter(textwrap::WordSplitter::NoHyphenation)
            )
        )
    }

    /// What is waited for: "synchronized Shop", "ReentrantLock".
    pub(super) fn lock_name(&self, activity: &Activity) -> String {
        let class = activity.subject.as_deref().map_or("lock".into(), simple_class);
        match activity.state {
            State::Monitor => format!("synchronized {class}"),
            _ => class
                .rsplit_once('$')
                .filter(|(_, inner)| inner.ends_with("Sync"))
                .map_or(&*class, |(outer, _)| outer)
                .into(),
        }
    }

    pub(super) fn activity(&self, activity: &Activity) -> String {
        let subject = activity.subject.as_deref().map(simple_class);
        match activity.state {
            State::Running => "running".into(),
            State::RunQueue => "waiting for a CPU".into(),
            State::Safepoint => "stopped for a safepoint".into(),
            State::Idle => format!("waiting on {}", subject.unwrap_or("an object".into())),
            State::Other => subject.map_or("asleep".into(), |call| format!("asleep in {call}")),
            State::Monitor | State::Park => {
                let holder = activity.holder.map(|holder| format!(", held by {}", self.thread_name(holder)));
                let place = activity.holder_stack.map(|stack| format!(" in {}", self.place(Some(stack))));
                format!(
                    "waiting for {}{}{}",
                    self.lock_name(activity),
                    holder.unwrap_or_default(),
                    place.unwrap_or_default()
                )
            }
        }
    }
}
