//! The reasons for which something may be missing from a profile.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Lost {
    UncountedCalls,
    CallsWithoutPath,
    MissingReturns,
    MissingEntries,
    CallsBeforeTracing,
    SkippedMethods,
    DroppedRecords,
    UntrackedThreadEvents,
    CutStacks,
    ShortenedStacks,
    FreedCode,
    WalkUnreadable,
    WalkUnknownCode,
    WalkInterpreter,
    WalkTopFrame,
    WalkNoAnchor,
    UnrestoredClasses,
    Safepoints,
    Stacks,
    VirtualThreadWaits,
    ObjectCalls,
    UntimedCalls,
    DroppedMethods,
    Allocations,
}

impl Lost {
    /// Whether every part of a run reports the same count, so that the parts do not add up.
    pub fn is_of_whole_run(self) -> bool {
        matches!(self, Self::SkippedMethods | Self::DroppedMethods)
    }

    /// The key in JSON, and what it means.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::UncountedCalls => {
                ("uncounted_calls", "calls not counted, as a table was full (see --max-contexts)")
            }
            Self::CallsWithoutPath => (
                "calls_without_path",
                "calls counted without their whole path, so wall times run low (see --max-contexts)",
            ),
            Self::MissingReturns => {
                ("repaired_missing_returns", "calls whose return the JVM never reported; stack repaired")
            }
            Self::MissingEntries => {
                ("repaired_missing_entries", "returns whose entry the JVM never reported; ignored")
            }
            Self::CallsBeforeTracing => {
                ("calls_before_tracing", "calls that began before tracing did; not counted")
            }
            Self::SkippedMethods => ("skipped_methods", "matching methods that could not be traced"),
            Self::DroppedRecords => {
                ("dropped_records", "samples, names or thread ends dropped from a full buffer")
            }
            Self::UntrackedThreadEvents => ("untracked_thread_events", "events on threads beyond the limit"),
            Self::CutStacks => ("cut_stacks", "samples whose stack was too deep, and lacks its outer frames"),
            Self::ShortenedStacks => {
                ("shortened_stacks", "samples charged to a caller, as the table of stacks was full")
            }
            Self::FreedCode => {
                ("freed_code", "samples with a frame whose code was freed before it could be named")
            }
            Self::WalkUnreadable => ("broken_walks_unreadable", "stack walks that met unreadable memory"),
            Self::WalkUnknownCode => {
                ("broken_walks_unknown_code", "stack walks that met an unknown return address")
            }
            Self::WalkInterpreter => {
                ("broken_walks_interpreter", "stack walks that met a bad interpreted frame")
            }
            Self::WalkTopFrame => {
                ("broken_walks_top_frame", "stack walks that found no caller of the top frame")
            }
            Self::WalkNoAnchor => {
                ("broken_walks_no_anchor", "stack walks that found no way from native code to Java")
            }
            Self::Safepoints => ("safepoints", "safepoints beyond the limit, left out of the list"),
            Self::Stacks => {
                ("stacks", "waits, allocations or slow calls that are counted without their stack")
            }
            Self::VirtualThreadWaits => (
                "virtual_thread_waits",
                "waits for a monitor during which a virtual thread was unmounted; not timed",
            ),
            Self::Allocations => {
                ("allocations", "allocations, or samples of them, that came while a buffer was in use")
            }
            Self::ObjectCalls => ("object_calls", "calls left out of the objects, as their table was full"),
            Self::UntimedCalls => ("untimed_calls", "calls that could not be timed, as a table was full"),
            Self::DroppedMethods => ("dropped_methods", "methods left out to keep within --budget"),
            Self::UnrestoredClasses => {
                ("unrestored_classes", "classes that keep their idle probes until the JVM exits")
            }
        }
    }
}
