//! Where reports go.

use crate::{
    analysis::Analysis,
    output::{DEFAULT_WIDTH, Format, View},
    plan::Pattern,
    target::launch::invoking_user,
};
use anyhow::{Context, Result};
use std::{
    fs::{self, File},
    io::{BufWriter, ErrorKind, Write, stdout},
    path::{Path, PathBuf},
};

/// Opened before tracing, so that a bad path costs no run; an old file is kept until there is a new report.
pub struct ReportFile {
    path: PathBuf,
    format: Format,
    file: File,
    is_placeholder: bool,
}

impl ReportFile {
    pub fn open(path: &Path, format: Format) -> Result<Self> {
        let is_placeholder = !path.exists();
        let file = File::options().write(true).create_new(is_placeholder).open(path);
        let file = file.with_context(|| format!("cannot write to {}", path.display()))?;
        if let Some((user, group)) = invoking_user().filter(|_| is_placeholder) {
            // Some file systems have no owners.
            let _ = std::os::unix::fs::fchown(&file, Some(user), Some(group));
        }
        Ok(Self { path: path.into(), format, file, is_placeholder })
    }

    pub fn write(&mut self, analysis: &Analysis<'_>, focus: &[Pattern]) -> Result<()> {
        let write = || {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            let mut out = BufWriter::new(&self.file);
            self.format.render(analysis, &View { focus, width: DEFAULT_WIDTH }, &mut out)?;
            out.flush()
        };
        write().with_context(|| format!("cannot write to {}", self.path.display()))?;
        self.is_placeholder = false;
        Ok(())
    }
}

impl Drop for ReportFile {
    fn drop(&mut self) {
        if self.is_placeholder {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub fn print(analysis: &Analysis<'_>, focus: &[Pattern]) -> Result<()> {
    let width =
        console::Term::stdout().size_checked().map_or(DEFAULT_WIDTH, |(_, columns)| columns.max(60).into());
    let mut out = BufWriter::new(stdout().lock());
    match Format::Text.render(analysis, &View { focus, width }, &mut out).and_then(|()| out.flush()) {
        // The reader has seen enough, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the report"),
    }
}
