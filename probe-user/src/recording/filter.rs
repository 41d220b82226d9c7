//! Narrows a recording to a span of time and to some threads. What comes out is a recording too.

use crate::{
    model::{Activity, Chunk, Definitions, Figures, NodeIndex, Thread, ThreadId},
    output::units::{plural, time},
};
use anyhow::{Result, bail};
use globset::GlobMatcher;
use rustc_hash::FxHashMap;
use std::{cmp::Reverse, collections::BTreeMap};

const SUGGESTED_THREADS: usize = 5;

#[derive(Default)]
pub struct Filter {
    pub from_ns: Option<u64>,
    pub to_ns: Option<u64>,
    /// Each is tried on a thread's name, and on its tid.
    pub threads: Vec<GlobMatcher>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.from_ns.is_none() && self.to_ns.is_none() && self.threads.is_empty()
    }

    pub(super) fn survey(&self) -> Survey<'_> {
        let (threads, trees, node_trees, span, end_ns) = Default::default();
        Survey { filter: self, threads, trees, node_trees, span, end_ns }
    }

    /// A chunk cannot be split, so its middle decides.
    fn covers(&self, figures: &Figures) -> bool {
        let middle = figures.start_ns.midpoint(figures.end_ns);
        figures.start_ns < figures.end_ns
            && (self.from_ns.unwrap_or(0)..self.to_ns.unwrap_or(u64::MAX)).contains(&middle)
    }
}

/// What must be known of the whole recording before any chunk can be narrowed.
pub struct Survey<'a> {
    filter: &'a Filter,
    threads: BTreeMap<ThreadId, Thread>,
    trees: FxHashMap<u32, Option<ThreadId>>,
    node_trees: Vec<u32>,
    /// The start and end of the chunks that are covered.
    span: Option<(u64, u64)>,
    end_ns: u64,
}

impl<'a> Survey<'a> {
    pub fn add(&mut self, Chunk { definitions, figures }: Chunk) {
        for (id, thread) in definitions.threads {
            let known = self.threads.entry(id).or_default();
            *known = Thread { times: known.times, ..thread };
        }
        self.trees.extend(definitions.trees);
        self.node_trees.extend(definitions.nodes.iter().map(|node| node.tree));
        self.end_ns = self.end_ns.max(figures.end_ns);
        if self.filter.covers(&figures) {
            self.span = Some((self.span.map_or(figures.start_ns, |(start_ns, _)| start_ns), figures.end_ns));
            for (id, figures) in figures.times {
                let Some(thread) = self.threads.get_mut(&id) else { continue };
                thread.times = thread.times.combine(figures.times, u64::saturating_add);
            }
        }
    }

    pub fn sieve(self) -> Result<Sieve<'a>> {
        let (globs, length) = (&self.filter.threads, time(self.end_ns as f64));
        let Some((start_ns, end_ns)) = self.span else {
            bail!(
                "nothing lies between --from and --to: the recording lasts {length}, in steps of about a second"
            );
        };
        let lived = |thread: &Thread| {
            thread.times.wall_ns() > 0
                || (thread.started_ns.is_none_or(|ns| ns <= end_ns)
                    && thread.ended_ns.is_none_or(|ns| ns >= start_ns))
        };
        let matches = |glob: &GlobMatcher, thread: &Thread| {
            lived(thread) && (glob.is_match(&thread.name) || glob.is_match(thread.tid.to_string()))
        };
        if let Some(glob) =
            globs.iter().find(|glob| !self.threads.values().any(|thread| matches(glob, thread)))
        {
            let mut busiest: Vec<_> = self.threads.values().filter(|thread| lived(thread)).collect();
            busiest.sort_by_key(|thread| Reverse(thread.times.cpu_ns));
            let names: Vec<_> =
                busiest.iter().take(SUGGESTED_THREADS).map(|thread| thread.name.as_str()).collect();
            bail!("--thread '{}' matches no thread; the busiest are '{}'", glob.glob(), names.join("', '"));
        }
        let kept = self.threads.iter().filter(|(_, thread)| {
            if globs.is_empty() { lived(thread) } else { globs.iter().any(|glob| matches(glob, thread)) }
        });
        let ids: FxHashMap<_, _> = kept.map(|(&id, _)| id).zip(0..).collect();

        let mut notes = Vec::new();
        if start_ns > 0 || end_ns < self.end_ns {
            notes.push(format!(
                "This covers {} to {} of {length}. A wait or a slow call counts, whole, where it ends.",
                time(start_ns as f64),
                time(end_ns as f64)
            ));
        }
        if !globs.is_empty() {
            notes.push(format!(
                "This covers {} of {}. Left out, as they are not kept by thread: latencies, objects, the callers of \
                 the outermost traced methods, and the loader's cost. Sample counts and losses are the whole JVM's.",
                ids.len(),
                plural(self.threads.len() as u64, "thread", "threads")
            ));
        }
        Ok(Sieve { survey: self, ids, end_ns, notes })
    }
}

pub struct Sieve<'a> {
    survey: Survey<'a>,
    /// The new id of each thread that is kept.
    ids: FxHashMap<ThreadId, ThreadId>,
    end_ns: u64,
    notes: Vec<String>,
}

impl Sieve<'_> {
    pub fn apply(&self, mut chunk: Chunk) -> Chunk {
        self.definitions(&mut chunk.definitions);
        if self.survey.filter.covers(&chunk.figures) {
            self.figures(&mut chunk.figures);
        } else {
            chunk.figures = Figures::default();
        }
        chunk
    }

    fn is_by_thread(&self) -> bool {
        !self.survey.filter.threads.is_empty()
    }

    fn id(&self, thread: Option<ThreadId>) -> Option<ThreadId> {
        self.ids.get(&thread?).copied()
    }

    /// Renumbers the thread, and says whether it is kept.
    fn keeps(&self, thread: &mut ThreadId) -> bool {
        self.id(Some(*thread)).map(|new| *thread = new).is_some()
    }

    /// The same for what may belong to no one thread.
    fn keeps_shared(&self, thread: &mut Option<ThreadId>) -> bool {
        *thread = self.id(*thread);
        thread.is_some() || !self.is_by_thread()
    }

    fn keeps_node(&self, node: NodeIndex) -> bool {
        let owner = || *self.survey.trees.get(self.survey.node_trees.get(node as usize)?)?;
        self.keeps_shared(&mut owner())
    }

    fn definitions(&self, definitions: &mut Definitions) {
        if let Some(run) = &mut definitions.run {
            run.notes.splice(..0, self.notes.iter().cloned());
            run.has_objects &= !self.is_by_thread();
        }
        definitions.threads.retain_mut(|(id, thread)| {
            thread.parent = self.id(thread.parent);
            thread.ended_ns =
                thread.ended_ns.filter(|&ns| ns <= self.end_ns || self.end_ns == self.survey.end_ns);
            self.keeps(id)
        });
        definitions.trees.iter_mut().for_each(|(_, thread)| *thread = self.id(*thread));
    }

    fn figures(&self, figures: &mut Figures) {
        let holder = |activity: &mut Activity| activity.holder = self.id(activity.holder);
        figures.counts.retain(|&(node, _)| self.keeps_node(node));
        figures.samples.retain_mut(|(spot, _)| self.keeps_shared(&mut spot.thread));
        figures.times.retain_mut(|(thread, _)| self.keeps(thread));
        figures.allocations.retain_mut(|allocation| self.keeps_shared(&mut allocation.thread));
        figures.waits.retain_mut(|wait| {
            holder(&mut wait.activity);
            self.keeps_shared(&mut wait.thread)
        });
        figures.open_waits.retain_mut(|wait| {
            holder(&mut wait.activity);
            self.keeps(&mut wait.thread)
        });
        figures.slow_calls.retain_mut(|call| {
            call.activities.iter_mut().for_each(|(activity, _)| holder(activity));
            self.keeps(&mut call.thread)
        });
        // A safepoint stops every thread, so it stays.
        for safepoint in &mut figures.safepoints {
            safepoint.requested_by = self.id(safepoint.requested_by);
            safepoint.last.take_if(|last| !self.keeps(&mut last.thread));
        }
        if self.is_by_thread() {
            figures.samples.iter_mut().for_each(|(spot, _)| spot.entry = None);
            (figures.entries, figures.latencies, figures.object_calls) = Default::default();
            (figures.loader_ns, figures.unsampled_probes_ns) = (0, 0);
        }
    }
}
