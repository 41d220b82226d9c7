//! The lists of threads and of their starting sites.

use super::{List, list, tid, whole};
use crate::{
    analysis::threads::{by_starting_site, methods_by_thread},
    model::{Profile, ThreadId},
};
use rustc_hash::FxHashMap;
use serde_json::json;

pub fn threads(profile: &Profile) -> List<'_> {
    let (mut methods, mut children) = (methods_by_thread(profile), FxHashMap::<_, Vec<_>>::default());
    for thread in &profile.threads {
        children.entry(thread.parent).or_default().push(thread.tid);
    }
    let mut threads: Vec<(ThreadId, _)> = (0..).zip(&profile.threads).collect();
    threads.sort_by_key(|(_, thread)| thread.tid);
    list(threads.into_iter().map(move |(id, thread)| {
        let methods = methods.remove(&id).unwrap_or_default();
        let methods: Vec<_> =
            methods.iter().map(|&(id, ns)| json!({"method": id, "self_cpu_ns": whole(ns)})).collect();
        json!({
            "tid": thread.tid,
            "name": thread.name,
            "group": thread.group,
            "daemon": thread.daemon,
            "alive": thread.ended_ns.is_none(),
            "older_than_run": thread.started_ns.is_none(),
            "start_ns": thread.started_ns,
            "end_ns": thread.ended_ns,
            "parent": tid(profile, thread.parent),
            "children": children.remove(&Some(id)).unwrap_or_default(),
            "started_by": profile.application_method(thread.start),
            "start_stack": thread.start,
            "cpu_ns": thread.times.cpu_ns,
            "run_queue_ns": thread.times.run_queue_ns,
            "blocked_ns": thread.times.blocked_ns(),
            "lock_ns": thread.times.lock_ns,
            "safepoint_ns": thread.times.safepoint_ns,
            "methods": methods,
        })
    }))
}

pub fn starts(profile: &Profile) -> List<'_> {
    list(by_starting_site(profile).into_iter().map(|brood| {
        json!({
            "started_by": profile.application_method(brood.start),
            "stack": brood.start,
            "threads": brood.count,
            "alive": brood.alive,
            "cpu_ns": brood.cpu_ns,
        })
    }))
}
