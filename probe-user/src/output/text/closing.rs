//! Losses, how to read the report, and what to run next.

use super::Report;
use crate::{
    analysis::hottest_own_methods,
    model::{Lost, Source},
    output::{
        names::{printable, shorten},
        units::count,
    },
};
use std::{
    collections::BTreeMap,
    io::{self, Write},
};

const SKIPPED_NAMES: usize = 5;
const SUGGESTED_METHODS: usize = 3;

impl Report<'_> {
    pub(super) fn losses(&self, out: &mut dyn Write) -> io::Result<()> {
        self.heading(out, if self.profile.lost.is_empty() { "Nothing was lost." } else { "Lost" })?;
        for (lost, &number) in &self.profile.lost {
            self.paragraph(out, "  ", &format!("{} {}", count(number), lost.describe().1))?;
            if *lost == Lost::SkippedMethods {
                self.skipped(out)?;
            } else if *lost == Lost::DroppedMethods {
                self.some_methods(
                    out,
                    &self.profile.run.dropped.iter().map(|dropped| &dropped.method).collect::<Vec<_>>(),
                )?;
            }
        }
        Ok(())
    }

    fn skipped(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for skipped in &self.profile.run.skipped {
            by_reason.entry(&skipped.reason).or_default().push(&skipped.method);
        }
        for (reason, methods) in by_reason {
            self.paragraph(out, "    ", &format!("{} because {reason}:", count(methods.len() as u64)))?;
            self.some_methods(out, &methods)?;
        }
        Ok(())
    }

    fn some_methods(&self, out: &mut dyn Write, methods: &[&String]) -> io::Result<()> {
        for method in methods.iter().take(SKIPPED_NAMES) {
            writeln!(out, "      {}", shorten(&printable(method), self.width.saturating_sub(6)))?;
        }
        if methods.len() > SKIPPED_NAMES {
            writeln!(out, "      … -o FILE.json has them all")
        } else {
            Ok(())
        }
    }

    pub(super) fn legend(&self, out: &mut dyn Write) -> io::Result<()> {
        let legend = match self.profile.run.source {
            _ if self.profile.contexts.is_empty() => return Ok(()),
            Source::Sample => {
                "CPU is sampled, and Margin is its 95% interval. Total CPU includes callees. Line is the method's \
                 hottest line, or the line of a call."
            }
            Source::Weave => {
                "Calls are exact unless marked ~; a method without them is not traced. Between traced methods, a \
                 caller is the nearest traced one. CPU is sampled, and Margin is its 95% interval. Probes is the part \
                 of Self CPU that tracing itself took. Total CPU includes callees, and Wall adds time off the CPU."
            }
            Source::Usdt => {
                "Calls are exact unless marked ~. CPU is measured, less the cost of the probes; for methods far \
                 shorter than a probe it is sampled. Margin is its 95% interval. Total CPU includes callees, and \
                 Wall adds time off the CPU."
            }
        };
        self.paragraph(out, "\n", legend)
    }

    pub(super) fn next_step(&self, out: &mut dyn Write) -> io::Result<()> {
        let profile = self.profile;
        let methods = if profile.run.source == Source::Sample {
            hottest_own_methods(profile, SUGGESTED_METHODS)
        } else {
            Vec::new()
        };
        let mut options: Vec<_> =
            methods.iter().map(|&id| format!("--trace '{}'", self.method(id).qualified_name())).collect();
        if options.is_empty() {
            return Ok(());
        }
        options.dedup();
        match profile.run.jvm.was_started {
            true => options.push("-- java ...".into()),
            false => options.insert(0, format!("--pid {} -d 10s", profile.run.jvm.pid)),
        }
        let is_short = options.iter().map(|option| option.len() + 1).sum::<usize>() + 16 <= self.width;
        self.heading(out, "To count the calls of the application's hottest methods:")?;
        writeln!(out, "  sudo jvmprobe {}", options.join(if is_short { " " } else { " \\\n    " }))
    }
}
