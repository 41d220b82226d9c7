//! The waits that are still open at the end of a run: their stacks, their holders, and deadlocks.

use super::Capture;
use crate::{
    hotspot::class_label,
    model::{Activity, OpenWait, State, ThreadId},
};
use probe_common::{
    events::state,
    heap::{Awaited, Heap},
    kernel::Thread,
    meter::CERTAIN,
    walk::{MAX_STEPS, Walk},
};
use rustc_hash::FxHashMap;
use zerocopy::FromZeros;

/// The JVM may list threads that do not exist.
const MAX_THREADS: usize = 1 << 15;

/// What each sleeping thread was seen to wait for, by its tid; and since when it had slept, or 0 if unknown.
pub type Survey = FxHashMap<u32, (u64, Activity)>;

fn is_waiting(thread: &Thread) -> bool {
    thread.wait.activity.state != state::RUNNING && thread.left_ns != 0
}

impl Capture<'_> {
    /// Looks at the JVM while the kernel still watches it, which then tells who has slept throughout.
    pub(super) fn survey_sleepers(&mut self) -> Survey {
        let since = |thread: &Thread| is_waiting(thread).then_some(thread.wait.since_ns);
        let seen: FxHashMap<_, _> =
            self.kernel.live_threads().iter().map(|thread| (thread.inner_tid, since(thread))).collect();
        self.jvm.memory.refresh();
        let (mut survey, mut holders) = (Survey::default(), FxHashMap::default());
        for java_thread in self.jvm.java_threads().take(MAX_THREADS).collect::<Vec<_>>() {
            if let Some((tid, heap)) = self.jvm.tid_of(java_thread).zip(self.walked.heap)
                && let Some(since_ns) = seen.get(&tid).copied().unwrap_or(Some(0))
            {
                survey.insert(tid, (since_ns, self.look_at(&heap, java_thread, &mut holders)));
            }
        }
        survey
    }

    fn look_at(
        &mut self,
        heap: &Heap,
        java_thread: u64,
        holders: &mut FxHashMap<u64, Option<u64>>,
    ) -> Activity {
        let stack = self.walk_from_here(java_thread);
        let memory = &self.jvm.memory;
        let Some(awaited) = heap.awaited(memory, java_thread) else {
            return Activity { state: State::Other, stack, ..Activity::default() };
        };
        let object = match awaited {
            Awaited::Monitor(monitor) | Awaited::Notification(monitor) => {
                heap.monitor_object(memory, monitor)
            }
            Awaited::Blocker(object) => Some(object),
        };
        let class = object.and_then(|object| heap.class_of(memory, object));
        let state = match awaited {
            Awaited::Monitor(_) => State::Monitor,
            Awaited::Blocker(_) if class.is_some_and(|class| heap.is_lock(memory, class)) => State::Park,
            _ => State::Idle,
        };
        let subject = class
            .and_then(|class| self.jvm.bytes(heap.name_of(memory, class)?))
            .map(|name| class_label(&name));
        let lock = object.filter(|_| state.is_lock());
        let holding =
            lock.and_then(|lock| *holders.entry(lock).or_insert_with(|| self.jvm.holder(heap, awaited)));
        let holder = holding.and_then(|holding| self.jvm.tid_of(holding)).map(|tid| self.threads.id(tid));
        Activity {
            state,
            subject,
            stack,
            holder,
            holder_stack: holding.and_then(|holding| self.walk_from_here(holding)),
        }
    }

    /// `None` for a thread that is running Java code, or has none.
    fn walk_from_here(&mut self, java_thread: u64) -> super::stacks::Path {
        let (layout, mut walk) = (self.walked.layout?, Walk::new_zeroed());
        walk.start_at_anchor(&layout, &self.jvm.memory, java_thread)?;
        (0..MAX_STEPS).find(|_| !walk.step(&layout, &self.jvm.memory));
        let header = walk.record.header;
        let stack =
            self.walked.name(self.target, &self.jvm, &walk.record.frames[..header.frames as usize], false);
        self.walked.event_path(&stack, header.outcome)
    }

    /// Adds the threads that never ran to `threads`, and ends each one's wait at `ended_ns`.
    pub(super) fn end_waits(&mut self, threads: &mut Vec<Thread>, mut survey: Survey, ended_ns: u64) {
        let seen: rustc_hash::FxHashSet<_> = threads.iter().map(|thread| thread.inner_tid).collect();
        for inner_tid in self.threads.live().filter(|tid| !seen.contains(tid)) {
            let mut thread = Thread { inner_tid, left_ns: self.started_ns, ..Thread::default() };
            (thread.wait.thread, thread.wait.activity.state) = (inner_tid, state::UNKNOWN);
            threads.push(thread);
        }
        threads.sort_by_key(|thread| thread.inner_tid);
        let mut open = Vec::new();
        for thread in threads {
            let is_old = thread.wait.since_ns <= self.started_ns;
            let surveyed =
                survey.remove(&thread.inner_tid).filter(|&(since_ns, _)| since_ns == thread.wait.since_ns);
            if let Some(activity) = self.end_wait(thread, surveyed.map(|(_, activity)| activity), ended_ns) {
                let since_ns = (!is_old).then(|| self.since_start(thread.wait.since_ns));
                open.push(OpenWait {
                    thread: self.threads.id(thread.inner_tid),
                    activity,
                    since_ns,
                    deadlock: None,
                });
            }
        }
        mark_deadlocks(&mut open);
        self.chunk.figures.open_waits = open;
    }

    /// Returns the activity of a thread that is still waiting for a lock.
    fn end_wait(
        &mut self,
        thread: &mut Thread,
        surveyed: Option<Activity>,
        ended_ns: u64,
    ) -> Option<Activity> {
        let is_asleep = thread.left_ns != 0 && thread.ready_ns == 0;
        let away_ns = if thread.left_ns == 0 { 0 } else { ended_ns.saturating_sub(thread.left_ns) };
        let queued_ns = if is_asleep { 0 } else { ended_ns.saturating_sub(thread.ready_ns).min(away_ns) };
        thread.away.add(state::RUN_QUEUE, queued_ns);
        let wait = &mut thread.wait;
        if wait.activity.state == state::RUNNING {
            return None;
        }
        let mut activity = self.activity(&wait.activity);
        let is_unknown = wait.activity.state == state::UNKNOWN;
        let surveyed = surveyed.filter(|found| found.state == activity.state || is_unknown);
        let is_open = surveyed.is_some() || is_asleep;
        if let Some(found) = surveyed {
            activity = Activity {
                subject: found.subject.or(activity.subject),
                stack: found.stack.or(activity.stack),
                ..found
            };
        }
        let unaccounted_ns = away_ns - queued_ns + if is_unknown { wait.blocked_ns } else { 0 };
        thread.away.add(if activity.state.is_lock() { state::MONITOR } else { state::OTHER }, unaccounted_ns);
        wait.since_ns = wait.since_ns.max(self.started_ns);
        wait.until_ns = if thread.left_ns == 0 { wait.until_ns } else { ended_ns };
        (wait.blocked_ns, wait.chance) = (wait.blocked_ns + away_ns - queued_ns, CERTAIN);
        self.count_wait(wait, activity.clone());
        self.moments.add_last(thread.inner_tid, &activity, away_ns - queued_ns, ended_ns);
        let is_lock = activity.state.is_lock();
        thread.lock_waits += u64::from(is_lock);
        thread.lock_wait_ns += if is_lock { wait.until_ns.saturating_sub(wait.since_ns) } else { 0 };
        (is_lock && is_open).then_some(activity)
    }
}

/// Each thread waits for one other at most, so following them from any thread ends or comes round.
fn mark_deadlocks(waits: &mut [OpenWait]) {
    let by_thread: FxHashMap<ThreadId, usize> =
        waits.iter().enumerate().map(|(index, wait)| (wait.thread, index)).collect();
    let next = |wait: &OpenWait| by_thread.get(&wait.activity.holder?).copied();
    let (mut reached_from, mut deadlocks) = (vec![None; waits.len()], 0);
    for start in 0..waits.len() {
        let mut at = Some(start);
        while let Some(index) = at.filter(|&index| reached_from[index].is_none()) {
            (reached_from[index], at) = (Some(start), next(&waits[index]));
        }
        at = at.filter(|&index| reached_from[index] == Some(start));
        deadlocks += u32::from(at.is_some());
        while let Some(index) = at.filter(|&index| waits[index].deadlock.is_none()) {
            (waits[index].deadlock, at) = (Some(deadlocks), next(&waits[index]));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn a_deadlock_is_a_thread_that_waits_for_itself(holders in prop::collection::vec(prop::option::of(0..14u32), 0..12)) {
            let wait = |(thread, &holder)| OpenWait { thread, activity: Activity { holder, ..Activity::default() }, since_ns: None, deadlock: None };
            let mut waits: Vec<_> = (0..).zip(&holders).map(wait).collect();
            mark_deadlocks(&mut waits);
            let reaches = |from: u32, to: u32| std::iter::successors(holders[from as usize], |&at| *holders.get(at as usize)?).take(12).any(|at| at == to);
            for wait in &waits {
                prop_assert_eq!(wait.deadlock.is_some(), reaches(wait.thread, wait.thread));
                for other in waits.iter().filter(|other| other.deadlock.is_some() && wait.deadlock.is_some()) {
                    prop_assert_eq!(wait.deadlock == other.deadlock, reaches(wait.thread, other.thread));
                }
            }
        }
    }
}
