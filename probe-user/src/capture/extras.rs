//! Allocations and objects, which are recorded only when they are asked for.

use super::Capture;
use crate::{
    model::{Chunk, Lost, MethodId, Object, ObjectCall, Precision},
    plan::SILENT_REFILL,
};
use anyhow::{Result, ensure};
use probe_common::{
    events::Event,
    protocol::{Command, MAX_OBJECTS, ObjectCalls},
};

impl Capture<'_> {
    /// Whether allocations are best sampled by the helper.
    pub(super) fn wants_sampler(&self) -> bool {
        self.plan.request.alloc
            && self.plan.exact_allocation_sites.is_empty()
            && self.jvm.has_allocation_sampler()
    }

    pub(super) fn start_allocations(&mut self) -> Result<()> {
        if !self.plan.request.alloc {
            return Ok(());
        }
        if !self.plan.exact_allocation_sites.is_empty() {
            self.run.allocations = Some(Precision::Exact);
            if !self.run.jvm.was_started
                && self.jvm.flag(SILENT_REFILL).is_some()
                && self.jvm.is_on("TieredCompilation")
            {
                self.run.notes.push(format!("Without -XX:-{SILENT_REFILL}, this JVM leaves out about one array for each buffer that code from C1 fills."));
            }
            return Ok(());
        }
        self.run.allocations = Some(Precision::Sampled);
        let mut sites = self.jvm.tlab_sites()?;
        let helper = self.serving_helper().filter(|_| self.wants_sampler());
        if let Some(Ok(address)) = helper.map(|helper| helper.call(&Command::SampleAllocations)) {
            self.kernel.probe_helper(self.target, Event::SampledAllocation, address)?;
            sites.retain(|site| site.event == Event::OutsideTlab);
            sites.iter_mut().for_each(|site| site.event = Event::OutsideSampledTlab);
        } else {
            ensure!(
                !sites.is_empty(),
                "cannot use --alloc on this JVM: JVMTI's sampler is missing or taken, and its libjvm.so has no symbols"
            );
            self.run.notes.push("Allocations are sampled where a thread's buffer runs out, since JVMTI's sampler is missing or taken.".into());
        }
        self.kernel.programs.attach_sites(self.target.pid, &self.jvm.library.path(), &sites)
    }

    pub(super) fn collect_objects(&mut self) {
        let helper = self.helper.as_ref().filter(|_| self.plan.request.objects);
        let Some(Ok(ObjectCalls { classes, calls, lost })) =
            helper.map(|helper| helper.call(&Command::ObjectCalls))
        else {
            return;
        };
        self.object_classes.extend(
            classes
                .into_iter()
                .filter(|class| class.len() < 1024)
                .take(MAX_OBJECTS - self.object_classes.len()),
        );
        let object = |id: u32| {
            Some(Object {
                class: self.object_classes.get((id as usize).checked_sub(1)?)?.clone(),
                id: id.into(),
            })
        };
        let Chunk { figures, .. } = &mut self.chunk;
        figures.lost.push((Lost::ObjectCalls, lost));
        for ([(caller, caller_object), (callee, callee_object)], calls) in calls.into_iter().take(MAX_OBJECTS)
        {
            figures.object_calls.push(ObjectCall {
                caller: (caller > 0).then_some(caller as MethodId),
                callee: callee as MethodId,
                caller_object: object(caller_object),
                callee_object: object(callee_object),
                calls,
            });
        }
    }
}
