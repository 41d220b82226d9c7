//! Contended locks, and the waits for them that never ended.

use super::{Finding, Report, more};
use crate::{
    analysis::locks::{Waits, contention, deadlocks},
    model::OpenWait,
    output::units::{plural, time},
};
use std::io::{self, Write};

const LOCKS: usize = 5;
const OPEN_WAITS: usize = 6;
/// The share of the run that makes a lock worth a sentence at the top.
const NOTABLE: f64 = 0.05;

fn about(waits: &Waits<'_>) -> &'static str {
    if waits.all.is_estimate { "about " } else { "" }
}

impl Report<'_> {
    fn open_wait(&self, wait: &OpenWait) -> String {
        let (thread, place) = (self.thread_name(wait.thread), self.place(wait.activity.stack));
        let holder = wait.activity.holder.map(|holder| format!(", held by {}", self.thread_name(holder)));
        format!(
            "{thread} waits in {place} for {}{}",
            self.lock_name(&wait.activity),
            holder.unwrap_or_default()
        )
    }

    pub(super) fn deadlock_findings(&self) -> Vec<Finding> {
        let describe = |waits: &Vec<&OpenWait>| {
            let waits: Vec<_> = waits.iter().take(OPEN_WAITS).map(|wait| self.open_wait(wait)).collect();
            (f64::INFINITY, format!("Deadlock: {}.", waits.join("; ")))
        };
        deadlocks(self.profile).iter().take(3).map(describe).collect()
    }

    pub(super) fn lock_finding(&self) -> Option<Finding> {
        let locks = contention(self.profile);
        let worst =
            locks.first().filter(|_| self.profile.open_waits.iter().all(|wait| wait.deadlock.is_none()))?;
        let is_same = |lock: &&Waits<'_>| {
            (lock.holder, &lock.typical.subject) == (worst.holder, &worst.typical.subject)
        };
        let ns: f64 = locks.iter().filter(is_same).map(|lock| lock.all.ns).sum();
        let (lock, waiter) = (self.lock_name(worst.typical), self.place(worst.typical.stack));
        let holder = worst.typical.holder_stack.map(|stack| format!(", held in {}", self.place(Some(stack))));
        let text = format!(
            "Threads waited {}{} for {lock}{}; most of all in {waiter}.",
            about(worst),
            time(ns),
            holder.unwrap_or_default()
        );
        (ns > NOTABLE * self.profile.duration_ns as f64).then_some((ns, text))
    }

    pub(super) fn locks(&self, out: &mut dyn Write) -> io::Result<()> {
        let locks = contention(self.profile);
        self.heading(
            out,
            if locks.is_empty() {
                "No thread slept for a lock."
            } else {
                "Locks, by the code that made others wait"
            },
        )?;
        for lock in locks.iter().take(LOCKS) {
            let waits = plural(lock.all.count.round() as u64, "wait", "waits");
            let longest = format!(
                "longest{} {}",
                if lock.all.is_estimate { " seen" } else { "" },
                time(lock.all.max_ns as f64)
            );
            let name = self.lock_name(lock.typical);
            self.paragraph(
                out,
                "  ",
                &format!("{name}: {}{} in {waits}, {longest}", about(lock), time(lock.all.ns)),
            )?;
            self.stack(out, "    ", "held in  ", lock.typical.holder_stack)?;
            self.stack(out, "    ", "wanted in", lock.typical.stack)?;
        }
        more(out, locks.len(), LOCKS)?;

        let mut open: Vec<_> = self.profile.open_waits.iter().collect();
        open.sort_by_key(|wait| (wait.deadlock.is_none(), wait.since_ns));
        if !open.is_empty() {
            self.heading(out, "Still waiting for a lock at the end")?;
        }
        for wait in open.iter().take(OPEN_WAITS) {
            let since = wait.since_ns.map_or("since before the run".into(), |ns| {
                format!("since {} into the run", time(ns as f64))
            });
            let deadlock = if wait.deadlock.is_some() { " (deadlock)" } else { "" };
            self.paragraph(out, "  ", &format!("{}, {since}{deadlock}", self.open_wait(wait)))?;
            self.stack(out, "    ", "the holder is in", wait.activity.holder_stack)?;
        }
        more(out, open.len(), OPEN_WAITS)
    }
}
