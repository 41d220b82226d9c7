//! Joins what the kernel, the probes and the helper each know about a thread.

use crate::{
    hotspot::{Heap, Jvm, ThreadDescription},
    model::{Thread, ThreadId},
    target::{Namespace, Task},
};
use probe_common::{
    kernel,
    protocol::{JavaThread, OsThread},
};
use rustc_hash::{FxHashMap, FxHashSet};

/// Threads that end after this many are reported as one.
const MAX_ENDED: usize = 500_000;
/// Longer names are cut, and so are the descriptions of threads that the kernel never reports.
const MAX_NAME: usize = 1024;
const MAX_PENDING: usize = 1 << 17;

struct Known {
    serial: Option<u32>,
    inner_tid: u32,
    thread: Thread,
}

pub struct Threads {
    is_same_namespace: bool,
    known: Vec<Known>,
    /// From the helper, by inner tid; and from the probes, by serial.
    described: FxHashMap<u32, ThreadDescription>,
    named: FxHashMap<u32, ThreadDescription>,
    met: FxHashSet<u32>,
    heap: Option<Heap>,
    /// Time that the scheduler counted, and time between its switches. A hypervisor steals the difference.
    counted_ns: u64,
    elapsed_ns: u64,
}

fn bounded(mut name: String) -> String {
    name.truncate(name.floor_char_boundary(MAX_NAME));
    name
}

impl Threads {
    pub fn new(namespace: &Namespace) -> Self {
        let (known, described, named, met, heap) = Default::default();
        Self {
            is_same_namespace: namespace.is_ours,
            known,
            described,
            named,
            met,
            heap,
            counted_ns: 0,
            elapsed_ns: 0,
        }
    }

    pub fn describe(&mut self, jvm: &Jvm, threads: Vec<JavaThread>) {
        for JavaThread { os_thread, name, group, daemon } in threads {
            let tid = match os_thread {
                OsThread::Tid(tid) => Some(tid),
                OsThread::Native(address) => jvm.tid_of(address),
            };
            if let Some(tid) = tid.filter(|_| self.described.len() < MAX_PENDING) {
                // The launcher's thread ends as "main", and comes back as "DestroyJavaVM".
                let description = ThreadDescription {
                    name: bounded(name),
                    group: group.map(bounded),
                    daemon,
                    may_be_stale: false,
                };
                self.described.entry(tid).or_insert(description);
            }
        }
    }

    pub fn name(&mut self, serial: u32, name: String, daemon: bool) {
        let group = self.named.remove(&serial).and_then(|known| known.group);
        self.named
            .insert(serial, ThreadDescription { name: bounded(name), group, daemon, may_be_stale: false });
    }

    /// Reads the name of a thread that was sampled, the first time, since it may not live to the end.
    pub fn meet(&mut self, jvm: &Jvm, serial: u32, java_thread: u64) {
        if self.met.insert(serial)
            && let Some(description) = self.heap(jvm).and_then(|heap| jvm.describe_thread(heap, java_thread))
        {
            self.named.insert(serial, description);
        }
    }

    /// Reads the names of all live threads.
    pub fn survey(&mut self, jvm: &Jvm) {
        for java_thread in jvm.java_threads().take(MAX_PENDING) {
            let description = self.heap(jvm).and_then(|heap| jvm.describe_thread(heap, java_thread));
            self.described.extend(jvm.tid_of(java_thread).zip(description));
        }
    }

    fn heap(&mut self, jvm: &Jvm) -> Option<&Heap> {
        self.heap = self.heap.take().or_else(|| jvm.heap());
        self.heap.as_ref()
    }

    pub fn add(&mut self, record: &kernel::Thread, alive: bool) {
        let cpu_ns = record.runtime_ns.saturating_sub(record.first_runtime_ns);
        if record.stack.base != 0 {
            self.counted_ns += cpu_ns;
            self.elapsed_ns +=
                record.seen_ns.saturating_sub(record.first_seen_ns).saturating_sub(record.off_cpu_ns);
        }
        self.met.remove(&record.serial);
        let comm = record.comm.split(|&byte| byte == 0).next().unwrap_or_default();
        let tid = if self.is_same_namespace { record.inner_tid } else { record.tid };
        let thread =
            Thread { tid, name: String::from_utf8_lossy(comm).into(), alive, cpu_ns, ..Thread::default() };
        self.push(Some(record.serial), record.inner_tid, thread);
    }

    /// Adds the threads that never ran while we watched.
    pub fn add_idle(&mut self, tasks: Vec<Task>) {
        let seen: FxHashSet<_> = self.known.iter().map(|known| known.inner_tid).collect();
        for Task { tid, inner_tid, name } in tasks.into_iter().filter(|task| !seen.contains(&task.inner_tid))
        {
            self.push(None, inner_tid, Thread { tid, name, alive: true, ..Thread::default() });
        }
    }

    fn push(&mut self, serial: Option<u32>, inner_tid: u32, mut thread: Thread) {
        let named = serial.and_then(|serial| self.named.remove(&serial));
        // The kernel has the first 15 bytes of the name, except for the thread that the launcher made.
        let start = thread.name.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let is_credible = |found: &ThreadDescription| {
            !found.may_be_stale
                || found.name.starts_with(start)
                || (start == "java" && !found.name.is_empty())
        };
        let found = [self.described.remove(&inner_tid), named].into_iter().flatten().find(is_credible);
        if let Some(ThreadDescription { name, group, daemon, .. }) = found {
            (thread.name, thread.group, thread.daemon) = (name, group, Some(daemon));
        }
        match self.known.get_mut(MAX_ENDED) {
            Some(others) if !thread.alive => {
                let cpu_ns = others.thread.cpu_ns + thread.cpu_ns;
                let thread =
                    Thread { name: "(all further ended threads)".into(), cpu_ns, ..Thread::default() };
                *others = Known { serial: None, inner_tid: 0, thread };
            }
            _ => self.known.push(Known { serial, inner_tid, thread }),
        }
    }

    /// Each serial with its CPU time; `u32::MAX` stands for those without one.
    pub fn cpu(&self) -> impl Iterator<Item = (u32, u64)> {
        self.known.iter().map(|known| (known.serial.unwrap_or(u32::MAX), known.thread.cpu_ns))
    }

    /// The share of measured on-CPU time that the scheduler counts as the threads' own.
    pub fn unstolen_share(&self) -> f64 {
        // The scheduler's count lags by up to a tick, which would swamp a short run.
        const LAG_NS: u64 = 10_000_000;
        ((self.counted_ns + LAG_NS) as f64 / self.elapsed_ns.max(1) as f64).min(1.0)
    }

    /// The threads in order of tid, and the ways to find them.
    pub fn finish(mut self) -> (Vec<Thread>, ThreadIds) {
        self.known.sort_by_key(|known| (known.thread.tid, known.serial));
        let mut ids = ThreadIds::default();
        for (id, known) in (0..).zip(&self.known).filter(|(_, known)| known.inner_tid != 0) {
            ids.by_inner_tid.entry(known.inner_tid).and_modify(|id| *id = None).or_insert(Some(id));
            ids.by_serial.extend(known.serial.map(|serial| (serial, id)));
        }
        (self.known.into_iter().map(|known| known.thread).collect(), ids)
    }
}

#[derive(Default)]
pub struct ThreadIds {
    /// `None` for a tid that was reused.
    pub by_inner_tid: FxHashMap<u32, Option<ThreadId>>,
    pub by_serial: FxHashMap<u32, ThreadId>,
}
