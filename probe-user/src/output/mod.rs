//! Renders a profile. Needs neither root nor a JVM.

mod callgrind;
mod flame;
mod html;
mod json;
pub mod names;
pub mod pprof;
mod stacks;
pub mod table;
mod text;
mod trace;
pub mod units;

pub use names::printable;
pub use stacks::{Measure, describe};

use crate::{
    analysis::Analysis,
    model::{MethodId, Profile},
    plan::Pattern,
};
use std::{cell::OnceCell, io};

/// For text that does not go to a terminal.
pub const DEFAULT_WIDTH: usize = 100;

#[derive(Clone, Copy)]
pub enum Format {
    Text,
    Json,
    Html,
    Svg,
    Folded,
    Pprof,
    Callgrind,
    Trace,
}

/// A profile, analysed when the first format needs that.
pub struct Findings<'a> {
    profile: &'a Profile,
    analysis: OnceCell<Analysis<'a>>,
}

impl<'a> Findings<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        Self { profile, analysis: OnceCell::new() }
    }
}

pub struct View<'a> {
    pub focus: &'a [Pattern],
    pub width: usize,
    /// For the formats that hold only one.
    pub measure: Measure,
}

impl View<'_> {
    /// The methods that `--focus` names.
    fn focused(&self, profile: &Profile) -> Vec<MethodId> {
        let methods = (0..).zip(&profile.methods);
        let focused = methods
            .filter(|(_, method)| self.focus.iter().any(|pattern| pattern.matches(&method.qualified_name())));
        focused.map(|(id, _)| id).collect()
    }
}

impl Format {
    pub const EXTENSIONS: [(&str, Self); 8] = [
        (".txt", Self::Text),
        (".json", Self::Json),
        (".html", Self::Html),
        (".svg", Self::Svg),
        (".folded", Self::Folded),
        (".pb.gz", Self::Pprof),
        (".callgrind", Self::Callgrind),
        (".trace.json", Self::Trace),
    ];

    pub fn of(path: &str) -> Option<Self> {
        let path = path.to_lowercase();
        Self::EXTENSIONS
            .into_iter()
            .rfind(|(extension, _)| path.ends_with(extension))
            .map(|(_, format)| format)
    }

    pub fn render(self, findings: &Findings<'_>, view: &View<'_>, out: &mut dyn io::Write) -> io::Result<()> {
        let profile = findings.profile;
        let analysis = || findings.analysis.get_or_init(|| Analysis::of(profile));
        match self {
            Self::Text => text::render(analysis(), view, out),
            Self::Json => json::render(analysis(), out),
            Self::Html => html::render(analysis(), view, out),
            Self::Svg => flame::render_svg(profile, view, out),
            Self::Folded => flame::render_folded(profile, view, out),
            Self::Pprof => pprof::render(profile, view, &Measure::ALL, out),
            Self::Callgrind => callgrind::render(analysis(), out),
            Self::Trace => trace::render(profile, view, out),
        }
    }
}

/// Which JVM, and for how long.
fn subtitle(profile: &Profile) -> String {
    let jvm = &profile.run.jvm;
    let version = jvm.version.as_ref().map(|version| format!(", JDK {version}")).unwrap_or_default();
    printable(&format!("JVM {}{version}, {}", jvm.pid, units::time(profile.duration_ns as f64)))
}
