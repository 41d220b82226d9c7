//! Tomcat on a loopback port, and load for it from `wrk`. Its servlets are listed in `tests/java/11/Web.java`.

use crate::{Jdk, Jvm, Running};
use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use std::{process::Command, time::Duration};
use tempfile::TempDir;

pub struct Tomcat {
    pub jvm: Jvm,
    port: u16,
    _folder: TempDir,
}

/// A running `wrk`.
pub struct Load(Running);

#[derive(Debug)]
pub struct Served {
    pub requests: u64,
    pub per_second: f64,
    /// Socket errors, timeouts, and statuses from 400 up.
    pub failed: u64,
}

impl Tomcat {
    /// Needs JDK 11 or later.
    pub fn start(jdk: &Jdk, flags: &[&str]) -> Result<Self> {
        let folder = TempDir::new()?;
        let jvm = Jvm::start(jdk.java().args(flags).arg("Web").arg(folder.path()))?;
        let port = jvm.0.facts().get("port").context("Tomcat printed no port")?.parse()?;
        Ok(Self { jvm, port, _folder: folder })
    }

    pub fn pid(&self) -> u32 {
        self.jvm.0.pid()
    }

    /// Starts requesting `path`, such as `/catalog`, for whole seconds.
    pub fn load(&self, path: &str, connections: u32, duration: Duration) -> Result<Load> {
        let mut wrk = Command::new("wrk");
        wrk.args(["--threads=1", "--timeout=10s"])
            .arg(format!("--connections={connections}"))
            .arg(format!("--duration={}s", duration.as_secs()))
            .arg(format!("http://127.0.0.1:{}{path}", self.port));
        Running::spawn(&mut wrk).map(Load)
    }
}

impl Load {
    /// Ends the load early.
    pub fn stop(self) -> Result<Served> {
        self.0.signal(Signal::INT)?;
        self.finish()
    }

    pub fn finish(mut self) -> Result<Served> {
        ensure!(self.0.finish()?.success(), "wrk failed:\n{}", self.0.text());
        let numbers = |mark: &str| -> Vec<f64> {
            let lines = self.0.transcript.iter().filter(|line| line.contains(mark));
            lines.flat_map(|line| line.split([' ', ','])).flat_map(str::parse).collect()
        };
        let first =
            |mark| numbers(mark).first().copied().with_context(|| format!("wrk said:\n{}", self.0.text()));
        Ok(Served {
            requests: first(" requests in ")? as u64,
            per_second: first("Requests/sec:")?,
            failed: ["Socket errors:", "Non-2xx"].into_iter().flat_map(numbers).sum::<f64>() as u64,
        })
    }
}
