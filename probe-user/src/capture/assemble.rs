//! Puts a finished run's counts, times, samples and threads together.

use super::{Capture, contexts::Contexts, kernel::Kernel, stacks};
use crate::model::{Lost, Profile};
use anyhow::Result;
use probe_common::kernel::{Loss, Thread};
use std::sync::atomic::Ordering::SeqCst;

impl Capture<'_> {
    pub(super) fn assemble(self, live: &[Thread], ended_ns: u64) -> Result<Profile> {
        let Self { kernel, usdt, weave, mut walked, mut samples, threads, mut profile, .. } = self;
        walked.flush(&kernel, &mut samples);
        samples.weigh(threads.cpu());
        profile.overhead.probes_ns = samples.in_probes_ns();
        let unstolen_share = threads.unstolen_share();
        let thread_ids;
        (profile.threads, thread_ids) = threads.finish();

        let mut contexts = Contexts::read(kernel.trees(), |tid| *thread_ids.by_inner_tid.get(&tid)?);
        add_remaining_time(&mut contexts, &kernel, live, ended_ns)?;
        if let Some(usdt) = usdt {
            usdt.correct(&mut contexts, &samples, unstolen_share);
            contexts.finish(&mut profile, |key| usdt.method(key));
        } else {
            for (serial, spot, cpu) in samples.weighted() {
                contexts.add_sample(
                    thread_ids.by_serial.get(&serial).copied(),
                    &spot,
                    &walked.paths.steps(spot.path),
                    cpu,
                );
            }
            for (&(caller, callee), calls) in &walked.outermost_calls {
                contexts.entry(caller, callee).calls += calls;
            }
            let woven = |key| weave.as_ref()?.weaver().method(key).cloned();
            contexts
                .finish(&mut profile, |key| stacks::method_of(&walked.frames, key).or_else(|| woven(key)));
            weave.inspect(|weave| weave.finish(&mut profile));
            walked.flaws.iter().for_each(|(&flaw, &count)| profile.lose(flaw, count));
            profile.walks = Some(walked.walks);
        }

        for (loss, count) in Loss::ALL.into_iter().zip(&kernel.control().lost) {
            let lost = match loss {
                Loss::EntryWithoutReturn => Lost::MissingReturns,
                Loss::ReturnWithoutEntry => Lost::MissingEntries,
                Loss::EnteredBeforeTracing => Lost::CallsBeforeTracing,
                Loss::CallsWithoutThread => Lost::UncountedCalls,
                Loss::ThreadTableFull => Lost::UntrackedThreadEvents,
                Loss::RingFull => Lost::DroppedRecords,
            };
            profile.lose(lost, count.load(SeqCst));
        }
        Ok(profile)
    }
}

/// Time in flat nodes, and the time since each thread's last event.
fn add_remaining_time(
    contexts: &mut Contexts<'_>,
    kernel: &Kernel,
    live: &[Thread],
    ended_ns: u64,
) -> Result<()> {
    for (position, [_, off_cpu_ns]) in kernel.cut_times()? {
        contexts.add_time(position, 0, off_cpu_ns);
    }
    for thread in live {
        let away_ns = if thread.left_ns == 0 { 0 } else { ended_ns.saturating_sub(thread.left_ns) };
        contexts.add_time(thread.left_at, 0, away_ns);
        if let Some(frame) = kernel.frames().get(thread.stack.top as usize).filter(|_| thread.stack.base != 0)
        {
            contexts.add_time(
                frame.position(),
                ended_ns.saturating_sub(thread.off_cpu_ns + away_ns + thread.probed_ns),
                0,
            );
        }
    }
    for slot in kernel.trees().slots.iter().filter(|slot| slot.owner() > 0 && slot.unmounted_ns.get() != 0) {
        contexts.add_time(slot.position(), 0, ended_ns.saturating_sub(slot.unmounted_ns.get()));
    }
    Ok(())
}
