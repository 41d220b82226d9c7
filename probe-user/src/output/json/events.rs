//! The lists of waits, safepoints, allocations, objects and slow calls.

use super::{List, list, percentiles, tid, whole};
use crate::{
    analysis::{
        allocations::{self, allocator},
        locks::{self, Waits},
        safepoints::by_operation,
    },
    model::{Activity, Kind, OpenWait, Profile, State},
};
use serde_json::{Value, json};

/// `rest` is an object, whose fields are added.
fn activity(profile: &Profile, activity: &Activity, mut rest: Value) -> Value {
    let (class, system_call) =
        if activity.state == State::Other { (&None, &activity.subject) } else { (&activity.subject, &None) };
    let kind = match activity.state {
        State::Running => "cpu",
        State::RunQueue => "run_queue",
        State::Monitor => "monitor",
        State::Park => "park",
        State::Idle => "idle",
        State::Safepoint => "safepoint",
        State::Other => "other",
    };
    for (key, value) in [
        ("kind", json!(kind)),
        ("class", json!(class)),
        ("system_call", json!(system_call)),
        ("waiter", json!(profile.application_method(activity.stack))),
        ("stack", json!(activity.stack)),
        ("holder", json!(profile.application_method(activity.holder_stack))),
        ("holder_stack", json!(activity.holder_stack)),
        ("holder_thread", json!(tid(profile, activity.holder))),
    ] {
        rest[key] = value;
    }
    rest
}

fn waits<'a>(profile: &'a Profile, sums: Vec<Waits<'a>>) -> List<'a> {
    list(sums.into_iter().map(|Waits { all, typical, by_thread, .. }| {
        let threads = by_thread.iter().map(|(&thread, own)| {
            json!({"thread": tid(profile, thread), "count": whole(own.count), "wait_ns": whole(own.ns)})
        });
        let figures = json!({
            "count": whole(all.count),
            "wait_ns": whole(all.ns),
            "max_wait_ns": all.max_ns,
            "estimated": all.is_estimate,
            "threads": threads.collect::<Value>(),
        });
        activity(profile, typical, figures)
    }))
}

pub fn locks(profile: &Profile) -> List<'_> {
    waits(profile, locks::contention(profile))
}

pub fn other_waits(profile: &Profile) -> List<'_> {
    waits(profile, locks::other_waits(profile))
}

pub fn open_waits(profile: &Profile) -> List<'_> {
    list(profile.open_waits.iter().map(|wait| {
        let rest = json!({"thread": tid(profile, Some(wait.thread)), "start_ns": wait.since_ns, "deadlocked": wait.deadlock.is_some()});
        activity(profile, &wait.activity, rest)
    }))
}

pub fn deadlocks(profile: &Profile) -> List<'_> {
    let threads = |waits: Vec<&OpenWait>| waits.iter().map(|wait| tid(profile, Some(wait.thread))).collect();
    list(locks::deadlocks(profile).into_iter().map(threads))
}

pub fn safepoints(profile: &Profile) -> Option<List<'_>> {
    Some(list(profile.safepoints.as_ref()?.iter().map(|safepoint| {
        let last = safepoint.last.as_ref();
        json!({
            "operation": safepoint.operation,
            "start_ns": safepoint.start_ns,
            "total_ns": safepoint.total_ns,
            "sync_ns": safepoint.sync_ns,
            "spin_ns": safepoint.spin_ns,
            "block_ns": safepoint.block_ns,
            "cleanup_ns": safepoint.cleanup_ns,
            "operation_ns": safepoint.operation_ns,
            "threads": safepoint.threads,
            "initially_running": safepoint.initially_running,
            "waiting_to_block": safepoint.waiting_to_block,
            "page_traps": safepoint.page_traps,
            "requested_by": tid(profile, safepoint.requested_by),
            "request_stack": safepoint.request_stack,
            "last_thread": tid(profile, last.map(|last| last.thread)),
            "last_thread_stack": last.and_then(|last| last.stack),
            "last_thread_descheduled": last.map(|last| last.was_descheduled),
        })
    })))
}

pub fn safepoint_operations(profile: &Profile) -> Option<List<'_>> {
    Some(list(by_operation(profile.safepoints.as_ref()?).into_iter().map(|operation| {
        let mut summary = percentiles(&operation.pauses);
        (summary["operation"], summary["total_ns"]) = (operation.name.into(), operation.total_ns.into());
        summary["max_sync_ns"] = operation.max_sync_ns.into();
        summary
    })))
}

pub fn allocations(profile: &Profile) -> Option<List<'_>> {
    profile.allocations.as_ref()?;
    let sums = allocations::by(profile, |one| {
        (&one.class, allocator(profile, one), profile.application_method(one.stack), one.thread)
    });
    Some(list(sums.into_iter().map(|((class, method, application_method, thread), sum)| {
        json!({
            "class": class,
            "method": method,
            "application_method": application_method,
            "thread": tid(profile, thread),
            "bytes": whole(sum.bytes),
            "objects": whole(sum.objects),
            "samples": sum.samples,
            "stack": sum.typical.stack,
        })
    })))
}

pub fn object_calls(profile: &Profile) -> Option<List<'_>> {
    Some(list(profile.object_calls.as_ref()?.iter().map(|call| {
        let mut fields = json!(call);
        fields["same_object"] =
            (call.callee_object.is_some() && call.caller_object == call.callee_object).into();
        fields
    })))
}

pub fn slow_calls(profile: &Profile) -> Option<List<'_>> {
    Some(list(profile.slow_calls.as_ref()?.iter().map(|call| {
        let callers = profile.stack(call.stack).skip(1).map(|frame| frame.method);
        let activities =
            call.activities.iter().map(|(doing, ns)| activity(profile, doing, json!({"ns": ns})));
        let mut fields = json!(call.times);
        for (key, value) in [
            ("method", json!(call.method)),
            ("thread", json!(tid(profile, Some(call.thread)))),
            ("start_ns", json!(call.start_ns)),
            ("wall_ns", json!(call.times.wall_ns())),
            ("running", json!(call.is_running)),
            ("threw", json!(call.threw)),
            ("callers", callers.filter(|&id| profile.methods[id as usize].kind == Kind::Java).collect()),
            ("stack", json!(call.stack)),
            ("activities", activities.collect()),
        ] {
            fields[key] = value;
        }
        fields
    })))
}
