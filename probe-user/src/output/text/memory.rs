//! Allocations, and the calls between objects.

use super::{Finding, Report, cell, more, stacks::simple_class};
use crate::{
    analysis::allocations::{Allocated, by},
    model::{MethodId, Object, Precision},
    output::{
        names::{printable, shorten},
        table::Table,
        units::{count, percent, size},
    },
};
use std::{
    cmp::Reverse,
    io::{self, Write},
};

const ROWS: usize = 10;
const OBJECT_ROWS: usize = 20;

impl Report<'_> {
    fn allocated_bytes(&self) -> f64 {
        self.profile.allocations.iter().flatten().map(|allocation| allocation.bytes).sum()
    }

    /// With the place as text.
    fn allocations_by_place(&self) -> Vec<((String, &String), Allocated<'_>)> {
        by(self.profile, |allocation| (self.place(allocation.stack), &allocation.class))
    }

    pub(super) fn allocation_finding(&self) -> Option<Finding> {
        let ((place, class), most) = self.allocations_by_place().into_iter().next()?;
        let about = if self.profile.run.allocations == Some(Precision::Exact) { "" } else { "about " };
        let (all, class) = (self.allocated_bytes(), simple_class(class));
        Some((
            0.0,
            format!(
                "The JVM allocated {about}{}, {} of it as {class} in {place}.",
                size(all),
                percent(most.bytes, all)
            ),
        ))
    }

    pub(super) fn allocations(&self, out: &mut dyn Write) -> io::Result<()> {
        match &self.profile.allocations {
            None => return Ok(()),
            Some(all) if all.is_empty() => return self.heading(out, "Too little was allocated to be seen."),
            Some(_) => {}
        }
        let places = self.allocations_by_place().into_iter();
        let places = places.map(|((place, class), sum)| (format!("{} in {place}", simple_class(class)), sum));
        let threads = by(self.profile, |allocation| allocation.thread).into_iter();
        let threads = threads
            .map(|(thread, sum)| (thread.map_or("(several)".into(), |thread| self.thread_name(thread)), sum));
        self.allocation_table("class", by(self.profile, |allocation| printable(&allocation.class)), out)?;
        self.allocation_table("method", places.collect(), out)?;
        self.allocation_table("thread", threads.collect(), out)
    }

    fn allocation_table(
        &self,
        by: &str,
        rows: Vec<(String, Allocated<'_>)>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let is_sampled = self.profile.run.allocations == Some(Precision::Sampled);
        self.heading(
            out,
            &format!("Allocations by {by} ({})", if is_sampled { "estimated from samples" } else { "exact" }),
        )?;
        let (mut table, all) =
            (Table::new(&["Share", "Bytes", "Objects", "Margin", ""]), self.allocated_bytes());
        for (name, sum) in rows.iter().take(ROWS) {
            let margin = cell(is_sampled, format!("±{:.0}%", 196.0 / (sum.samples as f64).sqrt()));
            let cells = [percent(sum.bytes, all), size(sum.bytes), count(sum.objects.round() as u64), margin];
            table.row(cells, move |width| shorten(name, width));
        }
        table.write(self.width, out)?;
        more(out, rows.len(), ROWS)
    }

    pub(super) fn objects(&self, out: &mut dyn Write) -> io::Result<()> {
        let Some(calls) = &self.profile.object_calls else { return Ok(()) };
        self.heading(out, "Which object called which")?;
        let mut calls: Vec<_> = calls.iter().collect();
        calls.sort_by_key(|call| Reverse(call.calls));
        let side = |object: &Option<Object>, method: MethodId| match object {
            Some(Object { class, id }) => {
                format!("{}@{id}.{}", simple_class(class), printable(&self.method(method).name))
            }
            None => self.names.short(method, self.width),
        };
        let mut table = Table::new(&["Calls", "Caller -> callee"]);
        for call in calls.iter().take(OBJECT_ROWS) {
            let caller = call.caller.map_or("(untraced)".into(), |caller| side(&call.caller_object, caller));
            let same = if call.callee_object.is_some() && call.caller_object == call.callee_object {
                " (itself)"
            } else {
                ""
            };
            let line = format!("{caller} -> {}{same}", side(&call.callee_object, call.callee));
            table.row([count(call.calls)], move |width| shorten(&line, width));
        }
        table.write(self.width, out)?;
        more(out, calls.len(), OBJECT_ROWS)
    }
}
