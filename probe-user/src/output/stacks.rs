//! One measure as a tree of stacks, which is what flame graphs and pprof are made from.

use super::{View, names::Names, printable};
use crate::model::{Activity, Kind, MethodId, Profile, Source, StackId, State, ThreadId};
use crate::{analysis::depth_first, sparse::Sparse};
use rustc_hash::FxHashMap;
use std::{cmp::Reverse, io};

/// Frames below this depth hang from one marker, since a format that spells out each stack grows with its square.
const MAX_DEPTH: u32 = 2048;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Measure {
    /// CPU time, in nanoseconds
    Cpu,
    /// Counted calls
    Calls,
    /// Time for which threads were blocked, in nanoseconds
    OffCpu,
    /// Time spent waiting for locks, in nanoseconds
    Locks,
    /// Bytes allocated
    Alloc,
}

impl Measure {
    pub const ALL: [Self; 5] = [Self::Cpu, Self::Calls, Self::OffCpu, Self::Locks, Self::Alloc];

    pub fn title(self) -> &'static str {
        ["CPU", "Calls", "Off-CPU", "Locks", "Allocations"][self as usize]
    }

    pub fn unit(self) -> &'static str {
        ["ns", "calls", "ns", "ns", "bytes"][self as usize]
    }

    /// Why the profile cannot hold this measure.
    pub fn obstacle(self, profile: &Profile) -> Option<&'static str> {
        match self {
            Self::Calls if profile.run.source == Source::Sample => {
                Some("calls were not counted; trace with --trace")
            }
            Self::Alloc if profile.allocations.is_none() => {
                Some("allocations were not sampled; trace with --alloc")
            }
            _ => None,
        }
    }
}

/// The text of every frame. A method's id is its label's, and what is no method comes after those.
pub struct Labels {
    pub texts: Vec<String>,
    others: FxHashMap<String, u32>,
}

impl Labels {
    pub fn new(profile: &Profile) -> Self {
        Self { texts: Names::new(&profile.methods).all(), others: FxHashMap::default() }
    }

    fn other(&mut self, text: &str) -> u32 {
        if let Some(&known) = self.others.get(text) {
            return known;
        }
        self.texts.push(format!("[{}]", printable(text)));
        self.others.insert(text.into(), self.texts.len() as u32 - 1);
        self.texts.len() as u32 - 1
    }

    pub fn kind(profile: &Profile, label: u32) -> Kind {
        profile.methods.get(label as usize).map_or(Kind::Marker, |method| method.kind)
    }
}

/// What a thread waited for, in a few words.
pub fn describe(activity: &Activity) -> String {
    let state = match activity.state {
        State::Running => "running",
        State::RunQueue => "waiting for a CPU",
        State::Monitor => "monitor",
        State::Park => "lock",
        State::Idle => "waiting",
        State::Safepoint => "safepoint",
        State::Other => "blocked",
    };
    activity.subject.as_ref().map_or(state.into(), |subject| format!("{state}: {subject}"))
}

/// Its figures leave out its children.
#[derive(Clone, Copy, Default)]
pub struct Node {
    pub parent: u32,
    pub label: u32,
    pub depth: u32,
    /// `None` in a tree of all threads together.
    pub thread: Option<ThreadId>,
    pub value: f64,
    /// The calls, waits or objects behind the value.
    pub count: f64,
}

/// The first node is the root, and stands for no frame. A parent comes before its children.
pub struct Stacks {
    pub nodes: Vec<Node>,
}

struct Builder<'a> {
    profile: &'a Profile,
    labels: &'a mut Labels,
    nodes: Vec<Node>,
    /// Each frame's node, once it has one.
    of_frames: Vec<u32>,
    /// The marker below each node that is at the greatest depth.
    markers: FxHashMap<u32, u32>,
}

impl Builder<'_> {
    fn push(&mut self, mut parent: u32, label: u32) -> u32 {
        match self.nodes[parent as usize].depth.checked_sub(MAX_DEPTH) {
            Some(0) => {
                let label = self.labels.other("deeper frames");
                parent = *self.markers.entry(parent).or_insert_with(|| {
                    self.nodes.push(Node { parent, label, depth: MAX_DEPTH + 1, ..Node::default() });
                    self.nodes.len() as u32 - 1
                });
            }
            Some(_) => parent = self.nodes[parent as usize].parent,
            None => {}
        }
        let depth = self.nodes[parent as usize].depth + 1;
        self.nodes.push(Node { parent, label, depth, ..Node::default() });
        self.nodes.len() as u32 - 1
    }

    fn add(&mut self, parent: u32, label: u32, thread: Option<ThreadId>, value: f64, count: f64) -> u32 {
        let id = self.push(parent, label);
        let node = &mut self.nodes[id as usize];
        (node.thread, node.value, node.count) = (thread, value.max(0.0), count.max(0.0));
        id
    }

    fn contexts(&mut self, measure: Measure) {
        let mut ids = Vec::with_capacity(self.profile.contexts.len());
        for context in &self.profile.contexts {
            let mut parent = context.parent.map_or(0, |parent| ids[parent as usize]);
            if context.after_gap {
                let gap = self.labels.other("unknown frames");
                parent = self.push(parent, gap);
            }
            let calls = context.calls as f64;
            let value = if measure == Measure::Cpu { context.cpu.ns } else { calls };
            ids.push(self.add(parent, context.method, context.thread, value, calls));
        }
    }

    /// `what` becomes the innermost frame.
    fn event(
        &mut self,
        stack: Option<StackId>,
        what: &str,
        thread: Option<ThreadId>,
        value: f64,
        count: f64,
    ) {
        let frames = &self.profile.frames;
        self.of_frames.resize(frames.len(), 0);
        let ids = std::iter::successors(stack, |&id| frames[id as usize].parent);
        let new: Vec<_> = ids.take_while(|&id| self.of_frames[id as usize] == 0).collect();
        for id in new.into_iter().rev() {
            let frame = frames[id as usize];
            self.of_frames[id as usize] = self.push(self.node_of(frame.parent), frame.method);
        }
        let label = self.labels.other(what);
        self.add(self.node_of(stack), label, thread, value, count);
    }

    fn node_of(&self, stack: Option<StackId>) -> u32 {
        stack.map_or(0, |id| self.of_frames[id as usize])
    }
}

impl Stacks {
    /// Each thread apart.
    pub fn of(profile: &Profile, measure: Measure, labels: &mut Labels) -> Self {
        let (of_frames, markers) = Default::default();
        let mut builder = Builder { profile, labels, nodes: vec![Node::default()], of_frames, markers };
        match measure {
            Measure::Cpu | Measure::Calls => builder.contexts(measure),
            Measure::OffCpu | Measure::Locks => {
                let waits = profile.waits.iter();
                for wait in waits.filter(|wait| measure == Measure::OffCpu || wait.activity.state.is_lock()) {
                    builder.event(
                        wait.activity.stack,
                        &describe(&wait.activity),
                        wait.thread,
                        wait.ns,
                        wait.count,
                    );
                }
            }
            Measure::Alloc => {
                for made in profile.allocations.iter().flatten() {
                    builder.event(
                        made.stack,
                        &format!("new {}", made.class),
                        made.thread,
                        made.bytes,
                        made.objects,
                    );
                }
            }
        }
        Self { nodes: builder.nodes }
    }

    /// The view's measure and focus, with all threads together.
    pub fn viewed(profile: &Profile, view: &View<'_>, labels: &mut Labels) -> io::Result<Self> {
        match view.measure.obstacle(profile) {
            Some(obstacle) => Err(io::Error::other(obstacle)),
            None => Ok(Self::of(profile, view.measure, labels).focused(profile, view).merged()),
        }
    }

    /// Keeps the figures of those stacks that hold a method in focus.
    pub fn focused(mut self, profile: &Profile, view: &View<'_>) -> Self {
        if view.focus.is_empty() {
            return self;
        }
        let focused: Vec<MethodId> = view.focused(profile);
        let mut is_kept = vec![false];
        for node in &mut self.nodes[1..] {
            is_kept.push(is_kept[node.parent as usize] || focused.binary_search(&node.label).is_ok());
            if is_kept.last() == Some(&false) {
                (node.value, node.count) = (0.0, 0.0);
            }
        }
        self
    }

    /// Joins the threads.
    pub fn merged(self) -> Self {
        let (mut nodes, mut new_ids) = (vec![Node::default()], vec![0]);
        let mut children = Sparse::default();
        for node in &self.nodes[1..] {
            let parent = new_ids[node.parent as usize];
            let id = children.get_or_insert(parent, node.label, || {
                nodes.push(Node { parent, label: node.label, depth: node.depth, ..Node::default() });
                nodes.len() as u32 - 1
            });
            nodes[id as usize].value += node.value;
            nodes[id as usize].count += node.count;
            new_ids.push(id);
        }
        Self { nodes }
    }

    /// Each node's value with its children's.
    pub fn totals(&self) -> Vec<f64> {
        let mut totals: Vec<_> = self.nodes.iter().map(|node| node.value).collect();
        (1..totals.len()).rev().for_each(|id| totals[self.nodes[id].parent as usize] += totals[id]);
        totals
    }

    /// The widest nodes, at most `limit` of them, each followed by its children, the widest first. The value of
    /// what is left out goes to the nearest node that stays, so that every total holds. Also gives the greatest
    /// total that was left out.
    pub fn widest(&self, limit: usize) -> (Self, f64) {
        let totals = self.totals();
        let mut sorted = totals.clone();
        let floor = if sorted.len() > limit {
            *sorted.select_nth_unstable_by(limit, |a, b| b.total_cmp(a)).1
        } else {
            0.0
        };
        let all = (self.nodes.iter().zip(&totals).enumerate())
            .map(|(id, (node, &total))| (node.parent as usize, total, id));
        let mut kept: Vec<_> = all.skip(1).filter(|&(_, total, _)| total > floor).collect();
        // Positive floats sort as their bits do.
        kept.sort_unstable_by_key(|&(parent, total, id)| (parent, Reverse(total.to_bits()), id));
        let mut first_child = vec![kept.len() as u32; totals.len()];
        kept.iter().enumerate().rev().for_each(|(index, &(parent, ..))| first_child[parent] = index as u32);

        let (mut nodes, mut pending) = (Vec::new(), vec![(0, totals[0], 0)]);
        while let Some((new_parent, total, id)) = pending.pop() {
            let children = &kept[first_child[id] as usize..];
            let children = &children[..children.iter().take_while(|child| child.0 == id).count()];
            let value = (total - children.iter().map(|child| child.1).sum::<f64>()).max(0.0);
            pending
                .extend(children.iter().rev().map(|&(_, total, child)| (nodes.len() as u32, total, child)));
            nodes.push(Node { parent: new_parent, value, ..self.nodes[id] });
        }
        (Self { nodes }, floor)
    }

    /// Calls `each` with every node and its stack, outermost first, as `spell` writes the labels.
    pub fn walk(
        &self,
        spell: impl Fn(u32, &mut Vec<u8>),
        mut each: impl FnMut(&Node, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut stack, mut lengths) = (Vec::new(), vec![0]);
        let parents: Vec<_> = self.nodes[1..].iter().map(|node| node.parent.checked_sub(1)).collect();
        let ordered: Vec<_> =
            depth_first(&parents).into_iter().map(|id| self.nodes[id as usize + 1]).collect();
        for node in &ordered {
            lengths.truncate(node.depth as usize);
            stack.truncate(lengths[lengths.len() - 1]);
            spell(node.label, &mut stack);
            lengths.push(stack.len());
            each(node, &stack)?;
        }
        Ok(())
    }
}
