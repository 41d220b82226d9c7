//! Renders a profile. Needs neither root nor a JVM.

mod json;
mod names;
mod table;
mod text;
pub mod units;

pub use names::printable;

use crate::{analysis::Analysis, plan::Pattern};
use std::{io, path::Path};

/// For text that does not go to a terminal.
pub const DEFAULT_WIDTH: usize = 100;

#[derive(Clone, Copy)]
pub enum Format {
    Text,
    Json,
}

pub struct View<'a> {
    pub focus: &'a [Pattern],
    pub width: usize,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self, String> {
        let name = path.to_string_lossy().to_lowercase();
        if name.ends_with(".txt") {
            Ok(Self::Text)
        } else if name.ends_with(".json") && !name.ends_with(".trace.json") {
            Ok(Self::Json)
        } else {
            Err("the extension chooses the format; use .txt or .json".into())
        }
    }

    pub fn render(self, analysis: &Analysis<'_>, view: &View<'_>, out: &mut dyn io::Write) -> io::Result<()> {
        match self {
            Self::Text => text::render(analysis, view, out),
            Self::Json => json::render(analysis, out),
        }
    }
}
