//! Safepoints and the pauses of the collector.

use super::{Finding, Report, more};
use crate::{
    analysis::safepoints::by_operation,
    model::{Arrival, Safepoint},
    output::{
        names::{printable, shorten},
        table::Table,
        units::{count, percent, plural, time},
    },
};
use std::{
    cmp::Reverse,
    io::{self, Write},
};

const OPERATIONS: usize = 8;
const WORST: usize = 3;
/// What is worth a sentence at the top: a share of the run in pauses, and a time to one safepoint.
const NOTABLE_SHARE: f64 = 0.05;
const NOTABLE_SYNC_NS: u64 = 20_000_000;

fn name(operation: Option<&str>) -> String {
    printable(operation.unwrap_or("(no operation)"))
}

fn known(ns: Option<u64>) -> String {
    ns.map(|ns| time(ns as f64)).unwrap_or_default()
}

impl Report<'_> {
    fn straggler(&self, last: &Arrival) -> String {
        let state = if last.was_descheduled { "waiting for a CPU" } else { "running" };
        format!("{}, which was {state}", self.thread_name(last.thread))
    }

    pub(super) fn safepoint_findings(&self) -> Vec<Finding> {
        let (all, mut findings) = (self.profile.safepoints.as_deref().unwrap_or_default(), Vec::new());
        if let Some(worst @ Safepoint { sync_ns: Some(NOTABLE_SYNC_NS..), .. }) =
            all.iter().max_by_key(|one| one.sync_ns)
        {
            let last = worst.last.as_ref().map(|last| {
                format!(" for {}, and stopped in {}", self.straggler(last), self.place(last.stack))
            });
            let ns = all.iter().filter_map(|one| one.sync_ns).map(|ns| ns as f64).sum();
            findings.push((
                ns,
                format!("A safepoint had to wait {}{}.", known(worst.sync_ns), last.unwrap_or_default()),
            ));
        }
        let (ns, duration) =
            (all.iter().map(|one| one.total_ns as f64).sum::<f64>(), self.profile.duration_ns as f64);
        if let Some(most) = by_operation(all).first().filter(|_| ns > NOTABLE_SHARE * duration) {
            let text = format!(
                "All threads were stopped for {}, {} of the run, mostly for {}.",
                time(ns),
                percent(ns, duration),
                name(most.name)
            );
            findings.push((findings.first().map_or(ns, |(sync_ns, _)| ns - sync_ns), text));
        }
        findings
    }

    pub(super) fn safepoints(&self, out: &mut dyn Write) -> io::Result<()> {
        let Some(all) = &self.profile.safepoints else { return Ok(()) };
        if all.is_empty() {
            return self.heading(out, "There was no safepoint.");
        }
        self.heading(out, "Safepoints and GC pauses (Sync is the longest time to safepoint)")?;
        let operations = by_operation(all);
        let mut table =
            Table::new(&["Count", "Total", "p50?", "p90?", "p99?", "Longest", "Sync", "Operation"]);
        for operation in operations.iter().take(OPERATIONS) {
            let pauses = &operation.pauses;
            let times = [
                operation.total_ns,
                pauses.percentile(50),
                pauses.percentile(90),
                pauses.percentile(99),
                pauses.max_ns,
            ];
            let cells = [count(pauses.calls())]
                .into_iter()
                .chain(times.map(|ns| time(ns as f64)))
                .chain([known(operation.max_sync_ns)]);
            table.row(cells.collect::<Vec<_>>(), move |width| shorten(&name(operation.name), width));
        }
        table.write(self.width, out)?;
        more(out, operations.len(), OPERATIONS)?;

        let mut worst: Vec<_> = all.iter().collect();
        worst.sort_by_key(|safepoint| Reverse(safepoint.total_ns));
        worst.into_iter().take(WORST).try_for_each(|safepoint| self.safepoint(safepoint, out))
    }

    fn safepoint(&self, safepoint: &Safepoint, out: &mut dyn Write) -> io::Result<()> {
        let phases = [
            ("to safepoint", safepoint.sync_ns),
            ("cleanup", safepoint.cleanup_ns),
            ("operation", safepoint.operation_ns),
        ];
        let phases =
            phases.into_iter().filter_map(|(phase, ns)| Some(format!("{} {phase}", time(ns? as f64))));
        let running = safepoint.initially_running.zip(safepoint.threads);
        let running = running.map(|(running, all)| {
            format!("{running} of {} running", plural(all.into(), "thread", "threads"))
        });
        let details = phases.chain(running).collect::<Vec<_>>().join(", ");
        let (total, start) = (time(safepoint.total_ns as f64), time(safepoint.start_ns as f64));
        self.paragraph(
            out,
            "  ",
            &format!("{total} for {} at {start}: {details}", name(safepoint.operation.as_deref())),
        )?;
        if let Some(thread) = safepoint.requested_by {
            self.stack(
                out,
                "    ",
                &format!("requested by {} in", self.thread_name(thread)),
                safepoint.request_stack,
            )?;
        }
        match &safepoint.last {
            Some(last) if last.stack.is_some() => {
                self.stack(out, "    ", &format!("last came {}, to", self.straggler(last)), last.stack)
            }
            Some(last) => self.paragraph(out, "    ", &format!("last came {}", self.straggler(last))),
            None => Ok(()),
        }
    }
}
