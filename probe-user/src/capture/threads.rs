//! Joins what the kernel, the probes and the helper each know about a thread.
//!
//! Threads are found by their tid in the JVM's pid namespace, from their first record to the harvest after their last.

use crate::{
    hotspot::{Jvm, ThreadDescription},
    model::{Chunk, StackId, Thread, ThreadFigures, ThreadId, Times},
    target::{Namespace, Task},
};
use probe_common::{
    events::Away,
    heap::Heap,
    kernel,
    protocol::{JavaThread, OsThread},
};
use rustc_hash::FxHashMap;
use std::mem::replace;

/// All threads after this many are reported as one.
const MAX_THREADS: ThreadId = 250_000;
/// Twice what the kernel has room for. The JVM may name threads that do not exist.
const MAX_LIVE: usize = 1 << 16;
/// Longer names are cut.
const MAX_NAME: usize = 1024;

#[derive(Default)]
struct Known {
    id: ThreadId,
    thread: Thread,
    /// The kernel's 15 bytes of the name, and what the JVM says.
    comm: String,
    description: Option<ThreadDescription>,
    was_met: bool,
    is_defined: bool,
    /// Now, and as far as chunks have told.
    figures: ThreadFigures,
    said: ThreadFigures,
    dropped_samples: u64,
}

pub struct Threads {
    is_same_namespace: bool,
    known: FxHashMap<u32, Known>,
    /// Those whose tid has been taken again.
    replaced: Vec<Known>,
    count: ThreadId,
}

fn bounded(mut name: String) -> String {
    name.truncate(name.floor_char_boundary(MAX_NAME));
    name
}

impl Known {
    fn describe(&mut self, ThreadDescription { name, group, daemon, may_be_stale }: ThreadDescription) {
        let group = group.map(bounded).or_else(|| self.description.as_ref()?.group.clone());
        let description = Some(ThreadDescription { name: bounded(name), group, daemon, may_be_stale });
        let is_credible =
            !may_be_stale || self.description.is_none() || self.agrees_with_kernel(description.as_ref());
        if is_credible && description != self.description {
            (self.description, self.is_defined) = (description, false);
        }
    }

    /// The kernel has the start of the name, except for the thread that the launcher made.
    fn agrees_with_kernel(&self, description: Option<&ThreadDescription>) -> bool {
        let start = self.comm.trim_end_matches(char::REPLACEMENT_CHARACTER);
        description
            .is_some_and(|found| found.name.starts_with(start) || (start == "java" && !found.name.is_empty()))
    }

    fn definition(&self) -> Thread {
        let thread = self.thread.clone();
        match self
            .description
            .clone()
            .filter(|found| !found.may_be_stale || self.agrees_with_kernel(Some(found)))
        {
            _ if self.id == MAX_THREADS => {
                Thread { name: "(all further threads)".into(), ..Thread::default() }
            }
            Some(ThreadDescription { name, group, daemon, .. }) => {
                Thread { name, group, daemon: Some(daemon), ..thread }
            }
            None => Thread { name: self.comm.clone(), ..thread },
        }
    }
}

impl Threads {
    pub fn new(namespace: &Namespace) -> Self {
        Self {
            is_same_namespace: namespace.is_ours,
            known: FxHashMap::default(),
            replaced: Vec::new(),
            count: 0,
        }
    }

    fn known(&mut self, tid: u32) -> &mut Known {
        let tid = if self.known.len() >= 2 * MAX_LIVE && !self.known.contains_key(&tid) { 0 } else { tid };
        self.known.entry(tid).or_insert_with(|| {
            let id = self.count;
            self.count = (id + 1).min(MAX_THREADS);
            Known { id, ..Known::default() }
        })
    }

    pub fn id(&mut self, tid: u32) -> ThreadId {
        self.known(tid).id
    }

    pub fn started(&mut self, tid: u32, parent: u32, start: Option<StackId>, at_ns: u64) {
        if self.known.get(&tid).is_some_and(|known| known.thread.ended_ns.is_some()) {
            self.replaced.extend(self.known.remove(&tid));
        }
        let parent = (parent != 0).then(|| self.id(parent));
        let known = self.known(tid);
        known.thread = Thread { parent, start, started_ns: Some(at_ns), ..known.thread.clone() };
        known.is_defined = false;
    }

    pub fn ended(&mut self, tid: u32, at_ns: u64) {
        let known = self.known(tid);
        (known.thread.ended_ns, known.is_defined) = (Some(at_ns), false);
    }

    pub fn describe(&mut self, tid: u32, description: ThreadDescription) {
        self.known(tid).describe(description);
    }

    pub fn set_group(&mut self, tid: u32, group: String) {
        let known = self.known(tid);
        if let Some(description) = known.description.clone() {
            known.describe(ThreadDescription { group: Some(group), ..description });
        }
    }

    /// Their tids, of those that are alive.
    pub fn live(&self) -> impl Iterator<Item = u32> {
        self.known
            .iter()
            .filter(|(_, known)| known.thread.ended_ns.is_none() && known.thread.tid != 0)
            .map(|(&tid, _)| tid)
    }

    pub fn hear_from_helper(&mut self, jvm: &Jvm, threads: Vec<JavaThread>) {
        for JavaThread { os_thread, name, group, daemon } in threads {
            let tid = match os_thread {
                OsThread::Tid(tid) => Some(tid),
                OsThread::Native(address) => jvm.tid_of(address),
            };
            if let Some(tid) = tid.filter(|tid| self.known.contains_key(tid)) {
                self.describe_first(tid, ThreadDescription { name, group, daemon, may_be_stale: false });
            }
        }
    }

    /// The launcher's thread ends as "main", and comes back as "DestroyJavaVM".
    fn describe_first(&mut self, tid: u32, description: ThreadDescription) {
        let known = self.known(tid);
        if description.name != "DestroyJavaVM" || known.description.is_none() {
            known.describe(description);
        }
    }

    /// Reads the name of a thread that was seen at work, the first time, since it may not live to the end.
    pub fn meet(&mut self, jvm: &Jvm, heap: &Heap, tid: u32, java_thread: u64) {
        let known = self.known(tid);
        if !known.was_met && known.description.is_none() && jvm.tid_of(java_thread) == Some(tid) {
            known.was_met = true;
            self.read_description(jvm, heap, tid, java_thread);
        }
    }

    fn read_description(&mut self, jvm: &Jvm, heap: &Heap, tid: u32, java_thread: u64) {
        if let Some(description) = jvm.describe_thread(heap, java_thread) {
            self.describe_first(tid, description);
        }
    }

    /// Adds the threads that have not run while we watched, and reads the names of all.
    pub fn survey(&mut self, jvm: &Jvm, heap: &Heap, tasks: Vec<Task>) {
        for Task { tid, inner_tid, name } in tasks {
            let known = self.known(inner_tid);
            if (known.thread.tid, &known.comm) != (tid, &name) {
                (known.thread.tid, known.comm, known.is_defined) = (tid, name, false);
            }
        }
        for java_thread in jvm.java_threads().take(MAX_LIVE) {
            if let Some(tid) = jvm.tid_of(java_thread).filter(|tid| self.known.contains_key(tid)) {
                self.read_description(jvm, heap, tid, java_thread);
            }
        }
    }

    /// Returns how many of the thread's samples were dropped since the last time.
    pub fn update(&mut self, record: &kernel::Thread) -> u64 {
        let tid = if self.is_same_namespace { record.inner_tid } else { record.tid };
        let known = self.known(record.inner_tid);
        let comm = String::from_utf8_lossy(record.comm.split(|&byte| byte == 0).next().unwrap_or_default());
        if known.thread.tid == 0 || (!comm.is_empty() && comm != known.comm) {
            let tid = if known.thread.tid == 0 { tid } else { known.thread.tid };
            (known.thread.tid, known.comm, known.is_defined) = (tid, comm.into(), false);
        }
        let on_cpu_ns = record.seen_ns.saturating_sub(record.first_seen_ns).saturating_sub(record.off_cpu_ns);
        let Away { run_queue_ns, lock_ns, safepoint_ns, other_ns } = record.away;
        let cpu_ns = record.runtime_ns.saturating_sub(record.first_runtime_ns);
        let figures = ThreadFigures {
            times: Times { cpu_ns, run_queue_ns, lock_ns, safepoint_ns, other_wait_ns: other_ns },
            lock_waits: record.lock_waits,
            lock_wait_ns: record.lock_wait_ns,
            on_cpu_ns: if record.stack.base == 0 { 0 } else { on_cpu_ns },
        };
        known.figures = known.figures.combine(figures, u64::max);
        record.dropped_samples.saturating_sub(replace(&mut known.dropped_samples, record.dropped_samples))
    }

    pub fn harvest(&mut self, chunk: &mut Chunk) {
        for known in self.known.values_mut().chain(&mut self.replaced) {
            if !replace(&mut known.is_defined, true) {
                chunk.definitions.threads.push((known.id, known.definition()));
            }
            let said = replace(&mut known.said, known.figures);
            if said != known.figures {
                chunk.figures.times.push((known.id, known.figures.combine(said, u64::saturating_sub)));
            }
        }
        chunk.definitions.threads.sort_by_key(|&(id, _)| id);
        chunk.figures.times.sort_by_key(|&(id, _)| id);
        self.replaced.clear();
        self.known.retain(|_, known| known.thread.ended_ns.is_none());
    }
}
