//! Sums waits, allocations and the other events, within limits.

use super::{Ledger, grow, ids::Ids};
use crate::model::{
    Activity, Allocation, Arrival, Figures, Latency, Lost, MethodId, Object, ObjectCall, OpenWait, Profile,
    Safepoint, SlowCall, SlowLimits, StackId, State, ThreadId, Wait,
};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Beyond this many distinct waits or allocations, new ones forget their thread; beyond twice that, their stack.
const MAX_ENTRIES: usize = 200_000;
const MAX_SAFEPOINTS: usize = 200_000;
/// Beyond this many activities in all, each method keeps only its very slowest calls.
const MAX_SLOW_ACTIVITIES: usize = 500_000;
const FEWEST_KEPT: usize = 10;

type Sum = (f64, f64, u64);
/// By wall time, start and thread.
type Slowest = BTreeMap<(u64, u64, ThreadId), SlowCall>;
type ObjectPair = (Option<MethodId>, MethodId, Option<Object>, Option<Object>);

#[derive(Default)]
pub struct Events {
    /// Count, time and longest, by thread, activity and whether they are estimates.
    waits: BTreeMap<(Option<ThreadId>, Activity, bool), Sum>,
    open_waits: Vec<OpenWait>,
    safepoints: Vec<Safepoint>,
    /// Bytes, objects and samples.
    allocations: BTreeMap<(Option<ThreadId>, Option<StackId>, String), Sum>,
    object_calls: BTreeMap<ObjectPair, u64>,
    /// Each method's count, and its slowest calls.
    slow_calls: BTreeMap<MethodId, (u64, Slowest)>,
    slow_activities: usize,
    latencies: BTreeMap<MethodId, Latency>,
}

impl Events {
    /// Takes the events out of `figures`, and adds to its losses.
    pub fn add(&mut self, figures: &mut Figures, slow: Option<SlowLimits>) {
        for Wait { thread, activity, count, ns, max_ns, is_estimate } in figures.waits.drain(..) {
            let mut key = (thread, activity, is_estimate);
            if self.waits.len() >= MAX_ENTRIES && !self.waits.contains_key(&key) {
                (key.0, key.1.holder) = (None, None);
                if self.waits.len() >= 2 * MAX_ENTRIES && !self.waits.contains_key(&key) {
                    key.1 = Activity { state: key.1.state, ..Activity::default() };
                    figures.lost.push((Lost::Stacks, count as u64));
                }
            }
            let sum = self.waits.entry(key).or_default();
            *sum = (sum.0 + count, sum.1 + ns, sum.2.max(max_ns));
        }
        for Allocation { thread, class, stack, bytes, objects, samples } in figures.allocations.drain(..) {
            let mut key = (thread, stack, class);
            if self.allocations.len() >= MAX_ENTRIES && !self.allocations.contains_key(&key) {
                key.0 = None;
                if self.allocations.len() >= 2 * MAX_ENTRIES && !self.allocations.contains_key(&key) {
                    key.1 = None;
                    figures.lost.push((Lost::Stacks, samples));
                }
            }
            let sum = self.allocations.entry(key).or_default();
            *sum = (sum.0 + bytes, sum.1 + objects, sum.2.saturating_add(samples));
        }
        self.open_waits.append(&mut figures.open_waits);
        self.safepoints.append(&mut figures.safepoints);
        figures.lost.push((Lost::Safepoints, self.safepoints.len().saturating_sub(MAX_SAFEPOINTS) as u64));
        self.safepoints.truncate(MAX_SAFEPOINTS);
        for ObjectCall { caller, callee, caller_object, callee_object, calls } in
            figures.object_calls.drain(..)
        {
            let pair = (caller, callee, caller_object, callee_object);
            if self.object_calls.len() < MAX_ENTRIES || self.object_calls.contains_key(&pair) {
                grow(self.object_calls.entry(pair).or_default(), calls);
            } else {
                figures.lost.push((Lost::ObjectCalls, calls));
            }
        }
        for call in figures.slow_calls.drain(..) {
            self.keep(call, slow.map_or(0, |limits| limits.kept as usize));
        }
        for (method, latency) in figures.latencies.drain(..) {
            let sum = self.latencies.entry(method).or_default();
            sum.wall.add(&latency.wall);
            sum.cpu.add(&latency.cpu);
        }
    }

    fn keep(&mut self, call: SlowCall, limit: usize) {
        self.slow_activities += call.activities.len();
        let (count, kept) = self.slow_calls.entry(call.method).or_default();
        *count += 1;
        kept.insert((call.times.wall_ns(), call.start_ns, call.thread), call);
        let limit = if self.slow_activities > MAX_SLOW_ACTIVITIES { limit.min(FEWEST_KEPT) } else { limit };
        if kept.len() > limit
            && let Some((_, fastest)) = kept.pop_first()
        {
            self.slow_activities -= fastest.activities.len();
        }
    }

    pub fn report(&self, ledger: &Ledger, ids: &mut Ids<'_>, profile: &mut Profile) {
        profile.waits = self.scaled_waits(ledger);
        for wait in &mut profile.waits {
            (wait.thread, wait.activity) = (ids.thread(wait.thread), ids.activity(&wait.activity));
        }
        let open_wait = |wait: &OpenWait| {
            Some(OpenWait {
                thread: ids.thread(Some(wait.thread))?,
                activity: ids.activity(&wait.activity),
                ..*wait
            })
        };
        profile.open_waits = self.open_waits.iter().filter_map(open_wait).collect();

        let safepoint = |safepoint: &Safepoint| Safepoint {
            requested_by: ids.thread(safepoint.requested_by),
            request_stack: ids.stack(safepoint.request_stack),
            last: safepoint.last.as_ref().and_then(|last| {
                Some(Arrival {
                    thread: ids.thread(Some(last.thread))?,
                    stack: ids.stack(last.stack),
                    ..*last
                })
            }),
            ..safepoint.clone()
        };
        profile.safepoints =
            ledger.run.has_safepoints.then(|| self.safepoints.iter().map(safepoint).collect());

        let allocations =
            self.allocations.iter().map(|((thread, stack, class), &(bytes, objects, samples))| {
                let (thread, stack) = (ids.thread(*thread), ids.stack(*stack));
                Allocation { thread, class: class.clone(), stack, bytes, objects, samples }
            });
        profile.allocations = ledger.run.allocations.map(|_| allocations.collect());

        let object_calls = self.object_calls.iter().filter_map(|(pair, &calls)| {
            let (caller, callee, caller_object, callee_object) = pair.clone();
            let (caller, callee) = (caller.and_then(|caller| ids.method(caller)), ids.method(callee)?);
            Some(ObjectCall { caller, callee, caller_object, callee_object, calls })
        });
        profile.object_calls = ledger.run.has_objects.then(|| object_calls.collect());

        for (method, latency) in self.latencies.iter().filter_map(|(&key, all)| Some((ids.method(key)?, all)))
        {
            let sum = profile.latencies.entry(method).or_default();
            sum.wall.add(&latency.wall);
            sum.cpu.add(&latency.cpu);
        }
        profile.slow_calls = ledger.run.slow.map(|_| self.slow_calls(ids, &mut profile.slow_counts));
    }

    fn slow_calls(&self, ids: &mut Ids<'_>, counts: &mut BTreeMap<MethodId, u64>) -> Vec<SlowCall> {
        let mut calls = Vec::new();
        for (&key, (count, kept)) in &self.slow_calls {
            let Some(method) = ids.method(key) else { continue };
            *counts.entry(method).or_default() += count;
            for call in kept.values() {
                let Some(thread) = ids.thread(Some(call.thread)) else { continue };
                let activities =
                    call.activities.iter().map(|(doing, ns)| (ids.activity(doing), *ns)).collect();
                calls.push(SlowCall { method, thread, stack: ids.stack(call.stack), activities, ..*call });
            }
        }
        calls.sort_by_key(|call| (call.start_ns, call.thread, std::cmp::Reverse(call.times.wall_ns())));
        calls
    }

    /// Each thread's waits for locks, and its other waits, are known exactly in sum. What the waits that were
    /// certain to be seen leave of that sum is shared among the sampled ones.
    fn scaled_waits(&self, ledger: &Ledger) -> Vec<Wait> {
        let wait = |((thread, activity, is_estimate), &(count, ns, max_ns)): (&(_, Activity, _), _)| Wait {
            thread: *thread,
            activity: activity.clone(),
            count,
            ns,
            max_ns,
            is_estimate: *is_estimate,
        };
        let mut waits: Vec<_> = self.waits.iter().map(wait).collect();
        // Threads that wait seldom may have no sample, so locks are shared out over all threads.
        let group =
            |thread: Option<ThreadId>, state: State| (state.is_lock(), thread.filter(|_| !state.is_lock()));
        // Count and time: what is left, and what was estimated.
        let mut groups = FxHashMap::<_, [[f64; 2]; 2]>::default();
        for (&thread, figures) in &ledger.sums.times {
            let [left, _] = groups.entry(group(None, State::Monitor)).or_default();
            *left = [left[0] + figures.lock_waits as f64, left[1] + figures.lock_wait_ns as f64];
            groups.entry(group(Some(thread), State::Other)).or_default()[0][1] =
                (figures.times.blocked_ns() - figures.times.lock_ns) as f64;
        }
        for wait in &waits {
            let sign = if wait.is_estimate { 1.0 } else { -1.0 };
            let sum = &mut groups.entry(group(wait.thread, wait.activity.state)).or_default()
                [usize::from(wait.is_estimate)];
            *sum = [sum[0] + sign * wait.count, sum[1] + sign * wait.ns];
        }
        for wait in waits.iter_mut().filter(|wait| wait.is_estimate) {
            let [left, estimated] = groups[&group(wait.thread, wait.activity.state)];
            for (index, figure) in [&mut wait.count, &mut wait.ns].into_iter().enumerate() {
                if left[index] > 0.0 && estimated[index] > 0.0 {
                    *figure *= left[index] / estimated[index];
                }
            }
        }
        waits
    }
}
