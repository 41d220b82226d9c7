//! Explains each slow call by what its thread was seen to do meanwhile.

use super::{Capture, stacks};
use crate::model::{Activity, Method, MethodId, SlowCall, StackId, State, Times};
use probe_common::{
    events::{self, Moment},
    kernel::Thread,
    open_calls::Passenger,
    tree::Key,
};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};

/// For one thread, and for all. Beyond these the oldest go, and their time has no stack.
const MAX_MOMENTS: usize = 100_000;
const MAX_IN_ALL: usize = 400_000;

struct Seen {
    at_ns: u64,
    activity: Activity,
    /// Nanoseconds, or 1 for a CPU sample.
    amount: u64,
}

/// What each thread has done in its outermost traced call.
#[derive(Default)]
pub struct Moments {
    by_thread: FxHashMap<u32, VecDeque<Seen>>,
    count: usize,
}

impl Moments {
    pub fn forget(&mut self, tid: u32) {
        self.count -= self.by_thread.remove(&tid).map_or(0, |moments| moments.len());
    }

    /// The wait that a thread is in at the end of the run.
    pub fn add_last(&mut self, tid: u32, activity: &Activity, amount: u64, at_ns: u64) {
        self.add(tid, Seen { at_ns, activity: activity.clone(), amount }, 0);
    }

    fn add(&mut self, tid: u32, seen: Seen, horizon_ns: u64) {
        let moments = self.by_thread.entry(tid).or_default();
        self.count -= moments.len();
        let stale = moments.partition_point(|old| old.at_ns < horizon_ns);
        let is_full = moments.len() >= MAX_MOMENTS || self.count + moments.len() >= MAX_IN_ALL;
        moments.drain(..stale.max(is_full.into()).min(moments.len()));
        // A thread that waits for a monitor wakes now and then, and learns of the holder only the last time.
        let is_same_wait = |old: &&mut Seen| {
            old.activity == Activity { holder: None, holder_stack: None, ..seen.activity.clone() }
        };
        if seen.activity.holder.is_some() {
            let earlier = moments.iter_mut().rev().filter(|old| old.activity.state != State::RunQueue);
            earlier.take_while(is_same_wait).for_each(|old| old.activity = seen.activity.clone());
        }
        moments.push_back(seen);
        self.count += moments.len();
    }

    fn during(&self, call: &events::SlowCall) -> BTreeMap<Activity, u64> {
        let mut sums = BTreeMap::new();
        if let Some(moments) = self.by_thread.get(&call.subject) {
            let first = moments.partition_point(|seen| seen.at_ns < call.start_ns);
            for seen in moments.range(first..).take_while(|seen| seen.at_ns <= call.end_ns) {
                *sums.entry(seen.activity.clone()).or_default() += seen.amount;
            }
        }
        sums
    }
}

/// Makes the activities add up to each part. CPU samples share theirs; what was not seen of a wait has no stack.
fn fit(seen: &BTreeMap<Activity, u64>, times: Times) -> Vec<(Activity, u64)> {
    let parts: [(&[State], u64); 5] = [
        (&[State::Running], times.cpu_ns),
        (&[State::RunQueue], times.run_queue_ns),
        (&[State::Monitor, State::Park], times.lock_ns),
        (&[State::Safepoint], times.safepoint_ns),
        (&[State::Other, State::Idle], times.other_wait_ns),
    ];
    let mut activities = Vec::new();
    for (states, ns) in parts {
        let of_part = || seen.iter().filter(|(activity, _)| states.contains(&activity.state));
        let mut amount: u64 = of_part().map(|(_, amount)| amount).sum();
        let mut left_ns = if states == [State::Running] && amount > 0 { ns } else { ns.min(amount) };
        let state = of_part().next().map_or(states[0], |(activity, _)| activity.state);
        activities.push((Activity { state, ..Activity::default() }, ns - left_ns));
        for (activity, &own) in of_part().filter(|(_, own)| **own > 0) {
            let share_ns = (u128::from(left_ns) * u128::from(own) / u128::from(amount)) as u64;
            (left_ns, amount) = (left_ns - share_ns, amount - own);
            activities.push((activity.clone(), share_ns));
        }
    }
    activities.retain(|&(_, ns)| ns > 0);
    activities
}

impl Capture<'_> {
    pub(super) fn add_moment(&mut self, moment: &Moment) {
        let activity = self.activity(&moment.activity);
        let queued = Activity { state: State::RunQueue, stack: activity.stack, ..Activity::default() };
        for (activity, amount) in [(activity, moment.ns), (queued, moment.queued_ns)] {
            if amount > 0 {
                self.moments.add(
                    moment.subject,
                    Seen { at_ns: moment.at_ns, activity, amount },
                    moment.horizon_ns,
                );
            }
        }
    }

    pub(super) fn add_slow_call(&mut self, call: &events::SlowCall, is_running: bool) {
        let events::Away { run_queue_ns, lock_ns, safepoint_ns, other_ns } = call.away;
        let away = Times { cpu_ns: 0, run_queue_ns, lock_ns, safepoint_ns, other_wait_ns: other_ns };
        // The JVM can write to the trees, and so make a call seem to begin anywhere.
        let Some(cpu_ns) = call
            .end_ns
            .checked_sub(call.start_ns.max(self.started_ns))
            .and_then(|ns| ns.checked_sub(away.wall_ns()))
        else {
            return;
        };
        let times = Times { cpu_ns, ..away };
        let activities = fit(&self.moments.during(call), times);
        let slow_call = SlowCall {
            method: call.method as MethodId,
            thread: self.threads.id(call.thread),
            start_ns: self.since_start(call.start_ns),
            times,
            is_running,
            threw: [false, true].get(call.ending as usize).copied().filter(|_| self.weave.is_some()),
            stack: self.frame_of(call.method, &activities),
            activities,
        };
        self.chunk.figures.slow_calls.push(slow_call);
    }

    /// The innermost frame of the method that all stacks of the call go through, whatever its line.
    fn frame_of(&self, key: Key, activities: &[(Activity, u64)]) -> Option<StackId> {
        let traced = self.traced_method(key)?;
        let is_traced = |found: &Method| {
            (&found.class, &found.name, &found.descriptor)
                == (&traced.class, &traced.name, &traced.descriptor)
        };
        let frames = |(activity, _): &(Activity, u64)| {
            let all = self.walked.paths.frames(activity.stack);
            let own =
                all.filter(|&(_, key)| stacks::method_of(&self.walked.frames, key).is_some_and(is_traced));
            Some(own.map(|(id, _)| id).collect::<Vec<_>>()).filter(|own| !own.is_empty())
        };
        activities.iter().filter_map(frames).min_by_key(Vec::len).map(|own| own[0])
    }

    /// `threads` have their times up to the end of the run.
    pub(super) fn add_running_calls(&mut self, threads: &[Thread], ended_ns: u64) {
        let Some(limits) = self.run.slow else { return };
        let mut watched: Vec<_> = threads
            .iter()
            .map(|thread| (thread.inner_tid, thread.inner_tid, thread.watch, thread.away))
            .collect();
        for (index, passenger) in
            (0..).zip(self.kernel.passengers.iter()).filter(|(_, passenger)| passenger.get().carrier != 0)
        {
            let mut passenger = passenger.get();
            let carrier = threads.binary_search_by_key(&passenger.carrier, |thread| thread.inner_tid);
            passenger.catch_up(
                &carrier.map_or(passenger.carrier_away, |carrier| threads[carrier].away),
                0,
                ended_ns,
            );
            watched.push((passenger.carrier, Passenger::MARK | index, passenger.watch, passenger.away));
        }
        for (thread, subject, mut watch, away) in watched {
            let mut calls = Vec::new();
            watch.end_all(ended_ns);
            while watch.step(&self.kernel, &away, |call| calls.push(*call)) {}
            for call in calls
                .into_iter()
                .filter(|call| call.end_ns.saturating_sub(call.start_ns) >= limits.threshold_ns)
            {
                self.add_slow_call(&events::SlowCall { thread, subject, ..call }, true);
            }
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
        fn activities_add_up_to_each_part(rows in prop::collection::vec((0..3usize, 0..1000u64), 0..20), cpu_ns in 0..5000u64, lock_ns in 0..5000u64) {
            let states = [State::Running, State::Monitor, State::Park];
            let seen = (0..).zip(rows).map(|(stack, (state, amount))| (Activity { state: states[state], stack: Some(stack), ..Activity::default() }, amount));
            let fitted = fit(&seen.collect(), Times { cpu_ns, lock_ns, ..Times::default() });
            let sum = |is_lock| fitted.iter().filter(|(activity, _)| activity.state.is_lock() == is_lock).map(|(_, ns)| ns).sum::<u64>();
            prop_assert_eq!((sum(false), sum(true)), (cpu_ns, lock_ns));
        }
    }
}
