//! Builds a profile's contexts from the counted paths, and the sampled stacks above them.

use super::{Ledger, ids::Ids, probe_cost, weights::weighted};
use crate::model::{
    Context, ContextId, Cpu, Lost, MethodId, NodeIndex, Profile, Source, Spot, StackId, ThreadId,
};
use crate::sparse::Sparse;
use rustc_hash::{FxHashMap, FxHashSet};

/// What a stack hangs from.
type Base = (Option<ContextId>, Option<ThreadId>);

struct Builder<'a, 'b> {
    ledger: &'a Ledger,
    ids: &'a mut Ids<'b>,
    contexts: Vec<Context>,
    /// `None` for a node whose method has no name, and for all below it.
    of_nodes: Sparse<(), Option<ContextId>>,
    /// By stack.
    of_stacks: Sparse<Base, Option<ContextId>>,
    /// By the parent's id plus one, or 0.
    children: Sparse<(Option<ThreadId>, MethodId), ContextId>,
    lines: FxHashMap<(MethodId, u32), f64>,
    call_sites: FxHashSet<(MethodId, MethodId, u32)>,
}

pub fn build(ledger: &Ledger, ids: &mut Ids<'_>, profile: &mut Profile) {
    let (contexts, of_nodes, of_stacks, children, lines, call_sites) = Default::default();
    let mut builder = Builder { ledger, ids, contexts, of_nodes, of_stacks, children, lines, call_sites };
    for (&node, counts) in &ledger.sums.counts {
        let Some(context) = builder.of_node(node) else {
            profile.lose(Lost::UncountedCalls, counts.calls);
            continue;
        };
        let context = &mut builder.contexts[context as usize];
        (context.calls, context.throws) = (counts.calls, counts.throws.max(0) as u64);
        (context.off_cpu_ns, context.repaired) = (counts.off_cpu_ns, counts.repaired);
        context.cpu.ns = counts.cpu_ns as f64;
    }

    let samples = weighted(&ledger.sums);
    let is_usdt = ledger.run.source == Source::Usdt;
    let measured =
        if is_usdt { probe_cost::subtract(ledger, &builder.contexts, &samples) } else { Vec::new() };
    builder.contexts.iter_mut().for_each(|context| context.cpu = Cpu::default());
    let in_probes = samples.iter().filter(|(spot, ..)| spot.probe.is_some());
    super::grow(&mut profile.overhead.probes_ns, in_probes.map(|(.., cpu)| cpu.ns).sum::<f64>() as u64);
    for (spot, _, cpu) in samples.into_iter().filter(|(spot, ..)| !(is_usdt && spot.probe.is_some())) {
        builder.add_sample(&spot, cpu);
        if let Some((callee, caller)) = spot.entry
            && let Some(callee) = builder.ids.method(callee)
        {
            profile.entries.entry((callee, builder.ids.method(caller))).or_default().cpu += cpu;
        }
    }
    for (context, measured) in builder.contexts.iter_mut().zip(measured) {
        context.cpu = measured.unwrap_or(context.cpu);
    }
    for (&(callee, caller), &calls) in &ledger.sums.entries {
        if let Some(callee) = builder.ids.method(callee) {
            let caller = caller.and_then(|caller| builder.ids.method(caller));
            super::grow(&mut profile.entries.entry((callee, caller)).or_default().calls, calls);
        }
    }
    profile.lines = builder.lines.into_iter().collect();
    profile.call_sites = builder.call_sites.into_iter().collect();
    profile.contexts = builder.contexts;
}

impl Builder<'_, '_> {
    fn of_node(&mut self, node: NodeIndex) -> Option<ContextId> {
        let ancestors =
            std::iter::successors(Some(node), |&node| self.ledger.nodes.get(node as usize)?.parent);
        let new: Vec<_> = ancestors.take_while(|node| self.of_nodes.get(*node, ()).is_none()).collect();
        for index in new.into_iter().rev() {
            let node = self.ledger.nodes.get(index as usize)?;
            let parent = node.parent.and_then(|parent| self.of_nodes.get(parent, ()));
            let method = if parent == Some(None) { None } else { self.ids.method(node.method) };
            let thread = self.ids.thread(self.ledger.trees.get(&node.tree).copied().flatten());
            let context = method.map(|method| {
                let (parent, after_gap) = (parent.flatten(), node.after_gap);
                self.contexts.push(Context { parent, method, thread, after_gap, ..Context::default() });
                self.contexts.len() as ContextId - 1
            });
            self.of_nodes.get_or_insert(index, (), || context);
        }
        self.of_nodes.get(node, ()).flatten()
    }

    fn of_stack(&mut self, base: Base, stack: Option<StackId>) -> Option<ContextId> {
        let (new, known) = self.ledger.unknown_frames(stack, |id| self.of_stacks.get(id, base));
        let (mut parent, thread) = (known.unwrap_or(base.0), base.1);
        for (id, frame) in new {
            if let Some(method) = self.ids.method(frame.method) {
                let line = frame.parent.and_then(|caller| self.ledger.frames[caller as usize].line);
                let caller = parent.map(|parent| self.contexts[parent as usize].method);
                self.call_sites.extend(caller.zip(line).map(|(caller, line)| (caller, method, line)));
                parent = Some(self.children.get_or_insert(
                    parent.map_or(0, |id| id + 1),
                    (thread, method),
                    || {
                        self.contexts.push(Context { parent, method, thread, ..Context::default() });
                        self.contexts.len() as ContextId - 1
                    },
                ));
            }
            self.of_stacks.get_or_insert(id, base, || parent);
        }
        parent
    }

    fn add_sample(&mut self, spot: &Spot, cpu: Cpu) {
        let base = match spot.node.and_then(|node| self.of_node(node)) {
            Some(context) => (Some(context), self.contexts[context as usize].thread),
            None => (None, self.ids.thread(spot.thread)),
        };
        let Some(context) = self.of_stack(base, spot.stack) else { return };
        let context = &mut self.contexts[context as usize];
        context.cpu += cpu;
        context.probes_ns += if spot.probe.is_some() { cpu.ns } else { 0.0 };
        if let Some(line) = spot.stack.and_then(|stack| self.ledger.frames.get(stack as usize)?.line) {
            *self.lines.entry((context.method, line)).or_default() += cpu.ns;
        }
    }
}
