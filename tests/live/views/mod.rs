//! Recordings, and all that is made from them or beside them, each read back by a real reader.

mod exports;
mod package;
mod page;
mod recordings;
mod serve;
mod top;

use crate::Case;
use anyhow::Result;
use jvmprobe_tests::{jvmprobe, output_of, synthetic};
use serde_json::Value;
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};
use tempfile::TempDir;

pub fn cases() -> Vec<Case> {
    [recordings::CASES, exports::CASES, page::CASES, top::CASES, serve::CASES, package::CASES].concat()
}

const FORMATS: [&str; 8] = ["txt", "json", "html", "svg", "folded", "pb.gz", "callgrind", "trace.json"];
const COUNTS: [&str; 3] = ["-Xss4m", "Counts", "4000"];
/// The class in `Awkward.java`, as a report shows it.
const AWKWARD_CLASS: &str = r#"<b>"&\u{1b}c\n{}="#;

/// `-o` for a file of each format.
fn every_format(stem: &str) -> Vec<String> {
    FORMATS.iter().flat_map(|format| ["-o".into(), format!("{stem}.{format}")]).collect()
}

/// A folder with `run.jvmprobe` in it.
struct Recording(TempDir);

impl Recording {
    /// [`synthetic::shop`] has the figures.
    fn shop() -> Result<Self> {
        let recording = Self(TempDir::new()?);
        synthetic::shop(&recording.path("run.jvmprobe"), 10, 1)?;
        Ok(recording)
    }

    fn copy(file: &Path) -> Result<Self> {
        let recording = Self(TempDir::new()?);
        fs::copy(file, recording.path("run.jvmprobe"))?;
        Ok(recording)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(jvmprobe());
        command.current_dir(&self.0).args(arguments);
        command
    }

    fn render(&self, name: &str, options: &[&str]) -> Result<PathBuf> {
        output_of(self.command(&["report", "run.jvmprobe", "-o", name]).args(options))?;
        Ok(self.path(name))
    }

    fn text(&self, name: &str, options: &[&str]) -> Result<String> {
        Ok(fs::read_to_string(self.render(name, options)?)?)
    }

    fn json(&self, options: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.text("out.json", options)?)?)
    }

    /// The message of a command that must fail with status 1.
    fn refusal(&self, arguments: &[&str]) -> Result<String> {
        let output = self.command(arguments).output()?;
        assert_eq!(output.status.code(), Some(1), "{arguments:?}: {output:?}");
        Ok(String::from_utf8(output.stderr)?)
    }
}

fn rows(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// What `go tool pprof` prints.
fn pprof(options: &[&str], source: impl AsRef<std::ffi::OsStr>) -> Result<String> {
    let scratch = TempDir::new()?;
    let mut go = Command::new("go");
    go.env("PPROF_TMPDIR", scratch.path()).args(["tool", "pprof", "-symbolize=none", "-nodefraction=0"]);
    output_of(go.args(options).arg(source))
}
