//! Where reports and recordings go.

use crate::{
    cli::{Output, Reports},
    model::Chunk,
    output::{DEFAULT_WIDTH, Findings, Format, View},
    recording::Writer,
    target::launch::invoking_user,
};
use anyhow::{Context, Result, ensure};
use std::{
    fs::{self, File},
    io::{self, BufWriter, ErrorKind, Write, stdout},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

const BUFFER_BYTES: usize = 1 << 18;

/// Opened before tracing, so that a bad path costs no run. An old file is kept until there is something to write.
pub struct OutputFile {
    path: PathBuf,
    file: File,
    is_new: bool,
    is_untouched: bool,
}

impl OutputFile {
    /// `taken` are the files that are read, or written already.
    pub fn open<'a>(path: &'a Path, taken: &mut Vec<&'a Path>) -> Result<Self> {
        let identity = |path: &Path| {
            path.metadata().ok().filter(fs::Metadata::is_file).map(|file| (file.dev(), file.ino()))
        };
        let is_taken =
            identity(path).is_some_and(|this| taken.iter().any(|other| identity(other) == Some(this)));
        ensure!(
            !is_taken,
            "{} is named twice, and would be overwritten; choose another name",
            path.display()
        );
        taken.push(path);
        let is_new = !path.exists();
        let file =
            File::options().write(true).create_new(is_new).open(path).with_context(|| failure(path))?;
        if let Some((user, group)) = invoking_user().filter(|_| is_new) {
            // Some file systems have no owners.
            let _ = std::os::unix::fs::fchown(&file, Some(user), Some(group));
        }
        Ok(Self { path: path.into(), file, is_new, is_untouched: true })
    }

    pub fn fill(&mut self, render: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let failure = failure(&self.path);
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, self);
        render(&mut out).and_then(|()| out.flush()).and_then(|()| out.get_mut().touch()).context(failure)
    }

    fn touch(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_untouched) && self.file.metadata()?.is_file() {
            self.file.set_len(0)?;
        }
        Ok(())
    }
}

fn failure(path: &Path) -> String {
    format!("cannot write to {}", path.display())
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.touch()?;
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if self.is_new && self.is_untouched {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// All that `-o` asked for.
pub struct Destinations<'a> {
    options: &'a Reports,
    reports: Vec<(OutputFile, Format)>,
    recordings: Vec<(&'a Path, Writer<OutputFile>)>,
    failures: Vec<anyhow::Error>,
}

impl<'a> Destinations<'a> {
    pub fn open(options: &'a Reports, input: Option<&'a Path>) -> Result<Self> {
        let (mut reports, mut recordings, mut taken) = (Vec::new(), Vec::new(), Vec::from_iter(input));
        for output in &options.output {
            match output {
                Output::Report(path, format) => reports.push((OutputFile::open(path, &mut taken)?, *format)),
                Output::Recording(path) => {
                    recordings.push((path.as_path(), Writer::new(OutputFile::open(path, &mut taken)?)));
                }
            }
        }
        Ok(Self { options, reports, recordings, failures: Vec::new() })
    }

    /// A recording that fails is given up, and the run goes on.
    pub fn record(&mut self, chunk: &Chunk) {
        self.recordings.retain_mut(|(path, writer)| {
            let Err(error) = writer.append(chunk).with_context(|| failure(path)) else { return true };
            crate::say(&format!("{error:#}; the recording stops here"));
            self.failures.push(error);
            false
        });
    }

    /// Ends the recordings, and writes the reports.
    pub fn save(&mut self, findings: &Findings<'_>) {
        for (path, writer) in &mut self.recordings {
            self.failures.extend(writer.finish().with_context(|| failure(path)).err());
        }
        for (file, format) in &mut self.reports {
            self.failures.extend(file.fill(|out| format.render(findings, &self.options.view(), out)).err());
        }
    }

    /// Prints the text report if no file was asked for, or if one failed, so that the run is not lost.
    pub fn conclude(self, findings: &Findings<'_>) -> Result<()> {
        if self.options.output.is_empty() || !self.failures.is_empty() {
            print(|width, out| Format::Text.render(findings, &View { width, ..self.options.view() }, out))?;
        }
        self.failures.into_iter().next().map_or(Ok(()), Err)
    }
}

/// `render` is given the terminal's width.
pub fn print(render: impl FnOnce(usize, &mut dyn Write) -> io::Result<()>) -> Result<()> {
    let width =
        console::Term::stdout().size_checked().map_or(DEFAULT_WIDTH, |(_, columns)| columns.max(60).into());
    let mut out = BufWriter::new(stdout().lock());
    match render(width, &mut out).and_then(|()| out.flush()) {
        // The reader has seen enough, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the report"),
    }
}
