//! What each page of the live view lists.

use crate::{
    analysis::{
        Analysis, Edge,
        locks::{Waited, contention},
        safepoints::by_operation,
        slow,
    },
    model::{Method, MethodId, Profile},
    output::{
        describe,
        names::Names,
        printable,
        units::{percent, rate, time},
    },
};

/// A figure, and how to show it. `None` was not measured.
pub type Cell = Option<(f64, Unit)>;

#[derive(Clone, Copy)]
pub enum Unit {
    /// Nanoseconds for each nanosecond, so that one busy thread is 100%.
    Load,
    Time,
    Rate,
    /// A rate from a count that is not whole.
    RoughRate,
    Id,
}

pub fn text(cell: Cell) -> String {
    cell.map_or(String::new(), |(value, unit)| match unit {
        Unit::Load => percent(value, 1.0),
        Unit::Time => time(value),
        Unit::Rate => rate(value),
        Unit::RoughRate => format!("~{}", rate(value)),
        Unit::Id => value.to_string(),
    })
}

pub struct Line {
    pub cells: Vec<Cell>,
    /// Lines are sorted within their group.
    pub group: u8,
    pub lead: String,
    /// Follows the lead, and is what Enter opens.
    pub method: Option<MethodId>,
    pub tail: String,
}

impl Line {
    fn new(cells: impl Into<Vec<Cell>>, lead: &str, method: Option<MethodId>) -> Self {
        Self { cells: cells.into(), group: 0, lead: printable(lead), method, tail: String::new() }
    }

    pub fn name(&self, names: &Names<'_>, width: usize) -> String {
        let room = width.saturating_sub(console::measure_text_width(&self.lead) + self.tail.len()).max(20);
        self.lead.clone() + &self.method.map(|id| names.long(id, room)).unwrap_or_default() + &self.tail
    }
}

#[derive(Default)]
pub struct Sheet {
    /// The last is that of the names.
    pub titles: &'static [&'static str],
    pub lines: Vec<Line>,
    /// What to say if there are no lines.
    pub blank: &'static str,
}

fn load(profile: &Profile, ns: f64) -> Cell {
    Some((ns / profile.duration_ns.max(1) as f64, Unit::Load))
}

fn per_second(profile: &Profile, count: Option<f64>, is_exact: bool) -> Cell {
    Some((
        count? * 1e9 / profile.duration_ns.max(1) as f64,
        if is_exact { Unit::Rate } else { Unit::RoughRate },
    ))
}

pub fn methods(profile: &Profile) -> Sheet {
    let analysis = Analysis::of(profile);
    let all = (0..).zip(&profile.methods).zip(&analysis.methods);
    let lines = all.filter(|(_, figures)| figures.calls > 0 || figures.total.cpu.ns > 0.0).map(
        |((id, method), figures)| {
            let cells = [
                load(profile, figures.self_cpu.ns),
                load(profile, figures.total.cpu.ns),
                per_second(profile, method.traced.then_some(figures.calls as f64), !method.partial),
                (figures.calls > 0).then(|| (figures.total.cpu.ns / figures.calls as f64, Unit::Time)),
            ];
            Line::new(cells, "", Some(id))
        },
    );
    let titles = &["Self CPU", "Total CPU", "Calls/s", "CPU/call", "Method"];
    Sheet { titles, lines: lines.collect(), blank: "No method ran in these seconds." }
}

/// Callers, the method itself, then callees.
pub fn neighbours(profile: &Profile, method: &Method) -> Sheet {
    let titles = &["Total CPU", "Calls/s", "Callers and callees"];
    let mut sheet = Sheet {
        titles,
        lines: Vec::new(),
        blank: "This method did not run in these seconds. Esc goes back.",
    };
    let Some(id) = find(profile, method) else { return sheet };
    let analysis = Analysis::of(profile);
    let mut add = |group, lead, other: Option<MethodId>, ns: f64, calls: Option<u64>, is_exact| {
        let cells = [load(profile, ns), per_second(profile, calls.map(|calls| calls as f64), is_exact)];
        sheet.lines.push(Line { group, ..Line::new(cells, lead, other) });
    };
    let (figures, method) = (analysis.methods[id as usize], &profile.methods[id as usize]);
    add(1, "  ==> ", Some(id), figures.total.cpu.ns, method.traced.then_some(figures.calls), !method.partial);
    for &Edge { caller, callee, calls, total, exact, .. } in &analysis.edges {
        if callee == id {
            add(
                0,
                if caller.is_some() { "from  " } else { "from  (no known caller)" },
                caller,
                total.cpu.ns,
                calls,
                exact,
            );
        }
        if caller == Some(id) {
            add(2, "calls ", Some(callee), total.cpu.ns, calls, exact);
        }
    }
    sheet
}

/// Ids hold for one profile only.
pub fn find(profile: &Profile, method: &Method) -> Option<MethodId> {
    let is_same = |other: &Method| {
        (&other.name, &other.class, &other.descriptor, &other.loader)
            == (&method.name, &method.class, &method.descriptor, &method.loader)
    };
    profile.methods.iter().position(is_same).map(|id| id as MethodId)
}

pub fn threads(profile: &Profile) -> Sheet {
    let threads =
        profile.threads.iter().filter(|thread| thread.ended_ns.is_none() || thread.times.cpu_ns > 0);
    let lines = threads.map(|thread| {
        let mut cells = Vec::from(slow::parts(thread.times).map(|(_, ns)| load(profile, ns as f64)));
        // A wait is counted when it ends, so what kind it is cannot be told yet.
        let is_waiting = thread.times.wall_ns() == 0;
        if is_waiting {
            cells[1..].fill(None);
        }
        cells.push(Some((thread.tid.into(), Unit::Id)));
        let remark = match thread.ended_ns {
            Some(_) => " (ended)",
            None if is_waiting => " (waiting throughout)",
            None => "",
        };
        Line::new(cells, &format!("{}{remark}", thread.name), None)
    });
    let titles = &["CPU", "Run queue", "Locks", "Safepoint", "Other wait", "Tid", "Thread"];
    Sheet { titles, lines: lines.collect(), blank: "No thread was seen." }
}

pub fn locks(profile: &Profile) -> Sheet {
    let lines = contention(profile).into_iter().map(|waits| {
        let Waited { count, ns, max_ns, is_estimate } = waits.all;
        let (lock, waiter) = (describe(waits.typical), profile.notable_method(waits.typical.stack));
        let longest = (max_ns > 0).then_some((max_ns as f64, Unit::Time));
        let cells = [load(profile, ns), per_second(profile, Some(count), !is_estimate), longest];
        let holder =
            waits.holder.map(|id| format!(", held in {}", profile.methods[id as usize].qualified_name()));
        let tail = printable(&holder.unwrap_or_default());
        Line { tail, ..Line::new(cells, &(lock + if waiter.is_some() { " in " } else { "" }), waiter) }
    });
    let titles = &["Waiting", "Waits/s", "Longest", "Lock"];
    Sheet {
        titles,
        lines: lines.collect(),
        blank: "No wait for a lock ended in these seconds. A report shows those that go on, and deadlocks.",
    }
}

pub fn pauses(profile: &Profile) -> Sheet {
    let operations = by_operation(profile.safepoints.as_deref().unwrap_or_default());
    let lines = operations.into_iter().map(|operation| {
        let [longest, sync] =
            [Some(operation.pauses.max_ns), operation.max_sync_ns].map(|ns| Some((ns? as f64, Unit::Time)));
        let pauses = per_second(profile, Some(operation.pauses.calls() as f64), true);
        let cells = [load(profile, operation.total_ns as f64), pauses, longest, sync];
        Line::new(cells, operation.name.unwrap_or("(no operation)"), None)
    });
    let blank = match profile.safepoints {
        Some(_) => "The JVM did not pause in these seconds.",
        None => "Safepoints cannot be seen in this JVM.",
    };
    Sheet {
        titles: &["Stopped", "Pauses/s", "Longest", "Longest sync", "Operation"],
        lines: lines.collect(),
        blank,
    }
}
