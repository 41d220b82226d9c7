//! Turns the kernel's records of waits and safepoints into the model's.

use super::Capture;
use crate::{
    hotspot::class_label,
    model::{Activity, Arrival, Lost, Safepoint, State, ThreadId, Wait},
};
use probe_common::{
    events::{self, Event, state},
    meter::CERTAIN,
};
use syscalls::Sysno;

/// The VM thread looks again at least every millisecond. If it took much longer to notice the last thread that
/// we saw arrive, it was waiting for another, which became safe in some other way.
const NOTICE_NS: u64 = 1_500_000;

impl Capture<'_> {
    fn thread_if_any(&mut self, tid: u32) -> Option<ThreadId> {
        (tid != 0).then(|| self.threads.id(tid))
    }

    pub(super) fn activity(&mut self, activity: &events::Activity) -> Activity {
        let state = match activity.state {
            state::RUNNING => State::Running,
            state::RUN_QUEUE => State::RunQueue,
            state::MONITOR => State::Monitor,
            state::PARK => State::Park,
            state::IDLE => State::Idle,
            state::SAFEPOINT => State::Safepoint,
            _ => State::Other,
        };
        let subject = match state {
            State::Monitor | State::Park | State::Idle if activity.class.length() > 0 => {
                self.jvm.bytes(activity.class).map(|name| class_label(&name))
            }
            State::Other => activity
                .system_call
                .checked_sub(1)
                .and_then(|call| Some(Sysno::new(call as usize)?.name().into())),
            _ => None,
        };
        let holder = self.thread_if_any(if state.is_lock() { activity.holder } else { 0 });
        let holder_stack = holder.and_then(|_| self.walked.by_hash(activity.holder_stack));
        Activity { state, subject, stack: self.walked.by_hash(activity.stack), holder, holder_stack }
    }

    pub(super) fn add_wait(&mut self, wait: &events::Wait) {
        let activity = self.activity(&wait.activity);
        if activity.state.is_lock() && activity.stack.is_none() {
            self.chunk.figures.lost.push((Lost::Stacks, 1));
        }
        self.count_wait(wait, activity);
    }

    pub(super) fn count_wait(&mut self, wait: &events::Wait, activity: Activity) {
        // The program that waits for a lock also waits for a CPU afterwards.
        let ns = if activity.state.is_lock() {
            wait.until_ns.saturating_sub(wait.since_ns)
        } else {
            wait.blocked_ns
        };
        let (thread, is_estimate) = (Some(self.threads.id(wait.thread)), wait.chance < CERTAIN);
        let key = (thread, activity.clone(), is_estimate);
        let sum = self.waits.entry(key).or_insert(Wait { thread, activity, is_estimate, ..Wait::default() });
        let count = f64::from(CERTAIN) / f64::from(wait.chance.max(1));
        (sum.count, sum.ns, sum.max_ns) = (sum.count + count, sum.ns + count * ns as f64, sum.max_ns.max(ns));
    }

    pub(super) fn add_safepoint(&mut self, seen: &events::Safepoint) {
        let span = |from: u64, to: u64| (from != 0 && to != 0).then(|| to.saturating_sub(from));
        let probes = &self.plan.safepoints;
        let operation = match probes.operations.is_empty() {
            _ if seen.operation == 0 => None,
            true => self.jvm.memory.c_string(seen.operation),
            false => Some(probes.operations.get(&seen.vtable).cloned().unwrap_or("[unknown]".into())),
        };
        let sync_ns = span(seen.begin_ns, seen.synchronized_ns);
        let has_blocking = probes.variables.waiting_to_block != 0;
        let block_ns =
            sync_ns.filter(|_| has_blocking).map(|_| span(seen.spun_ns, seen.synchronized_ns).unwrap_or(0));
        let cleaned_ns =
            [seen.operation_ns, seen.operated_ns, seen.end_ns].into_iter().find(|&time| time != 0);
        let initially_running = match probes.variables.initially_running {
            0 => probes.has(Event::Arrival).then_some(seen.arrivals),
            _ => Some(seen.initially_running),
        };
        let mut safepoint = Safepoint {
            operation,
            start_ns: self.since_start(seen.begin_ns),
            total_ns: seen.end_ns.saturating_sub(seen.begin_ns),
            sync_ns,
            spin_ns: sync_ns.zip(block_ns).map(|(sync, block)| sync - block.min(sync)),
            block_ns,
            cleanup_ns: span(seen.synchronized_ns, cleaned_ns.unwrap_or(0)).filter(|_| probes.has_cleanup),
            operation_ns: span(seen.operation_ns, seen.operated_ns),
            threads: Some(seen.threads).filter(|&threads| threads > 0),
            initially_running,
            waiting_to_block: has_blocking.then_some(seen.waiting_to_block),
            page_traps: probes.has(Event::PageTrap).then_some(seen.page_traps),
            request_stack: self.walked.by_hash(seen.request_stack),
            ..Safepoint::default()
        };
        safepoint.requested_by = self.thread_if_any(seen.requester);
        if let (Some(delay_ns), Some(rest_ns)) =
            (span(seen.begin_ns, seen.arrived_ns), span(seen.arrived_ns, seen.synchronized_ns))
            && rest_ns <= NOTICE_NS.max(delay_ns)
        {
            let (stack, was_descheduled) =
                (self.walked.by_hash(seen.last_stack), seen.last_queued_ns > delay_ns / 2);
            safepoint.last =
                self.thread_if_any(seen.last).map(|thread| Arrival { thread, stack, was_descheduled });
        }
        self.chunk.figures.safepoints.push(safepoint);
    }
}
