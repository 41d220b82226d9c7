//! Programs that print the CPU time of one unit of work, once a second.

use super::median;
use anyhow::{Context, Result};
use jvmprobe_tests::{Jdk, Running, setup, target_folder, workspace};
use std::{fmt, fs, process::Command, time::Instant};

const CLOJURE_JAR: &str = "/usr/share/java/clojure.jar";
/// The JIT has settled once it has used less than this share of a core for some seconds, or after the longest warm-up.
const CALM_SHARE: f64 = 0.1;
const CALM_SECONDS: usize = 2;
const LONGEST_WARM_UP_S: u64 = 45;
const READINGS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    Calls,
    H2,
    Javac,
    Tomcat,
    Clojure,
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Calls => "Three tiny methods",
            Self::H2 => "H2",
            Self::Javac => "javac",
            Self::Tomcat => "Tomcat",
            Self::Clojure => "Clojure",
        })
    }
}

impl Workload {
    /// What the program's figure is the time of, and the nanoseconds in the unit that suits it.
    pub fn unit(self) -> (&'static str, f64) {
        match self {
            Self::Calls => ("ns a call", 1.0),
            Self::H2 => ("us a transaction", 1e3),
            Self::Javac => ("ms a compilation", 1e6),
            Self::Tomcat => ("us a request", 1e3),
            Self::Clojure => ("ms a round", 1e6),
        }
    }

    /// The numbers of busy threads that `Pace` goes through. 200 traced compilations would take minutes to end.
    pub fn threads(self) -> &'static [u32] {
        if self == Self::Javac { &[1, 2] } else { &[1, 2, 200] }
    }

    /// As jvmprobe and async-profiler both write them.
    pub fn patterns(self) -> &'static [&'static str] {
        match self {
            Self::Calls => &["Calls.top", "Calls.mid", "Calls.leaf"],
            Self::H2 => &["org.h2.*"],
            Self::Javac => &["com.sun.tools.javac.*"],
            Self::Tomcat => &["org.apache.*"],
            Self::Clojure => &["clojure.*"],
        }
    }

    pub fn command(self, jdk: &Jdk, flags: &[String], seconds: u32) -> Command {
        let mut java = jdk.java();
        java.args(flags);
        match self {
            Self::Calls => java.arg("Calls"),
            Self::H2 => java.arg("Sql"),
            Self::Tomcat => java.arg("Requests"),
            Self::Javac => java.arg("Compile").arg(workspace().join("tests/java/8")),
            Self::Clojure => java
                .args([
                    "-cp",
                    &format!("{CLOJURE_JAR}:{}", target_folder().join("java").display()),
                    "clojure.main",
                ])
                .arg(workspace().join("tests/clojure/words.clj")),
        };
        java.arg(seconds.to_string());
        java
    }

    pub fn start(self, jdk: &Jdk, flags: &[String]) -> Result<Running> {
        if self == Self::Clojure {
            setup::package("clojure", CLOJURE_JAR)?;
        }
        let mut jvm = Running::spawn(&mut self.command(jdk, flags, 3600))?;
        readings(&mut jvm, 1)?;
        Ok(jvm)
    }
}

/// The time for which the JIT's threads have run or wanted to.
fn compiling_ns(pid: u32) -> f64 {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let read = |task: &fs::DirEntry, file| fs::read_to_string(task.path().join(file)).unwrap_or_default();
    let times = |task| read(&task, "schedstat").split(' ').take(2).flat_map(str::parse::<f64>).sum::<f64>();
    tasks.filter(|task| read(task, "comm").contains("CompilerThre")).map(times).sum()
}

/// Some readings from after the warm-up.
pub fn settled(jvm: &mut Running) -> Result<Vec<f64>> {
    let (started, mut calm) = (Instant::now(), 0);
    jvm.catch_up();
    while calm < CALM_SECONDS && started.elapsed().as_secs() < LONGEST_WARM_UP_S {
        let (since, before) = (Instant::now(), compiling_ns(jvm.pid()));
        readings(jvm, 1)?;
        let share = (compiling_ns(jvm.pid()) - before) / since.elapsed().as_nanos() as f64;
        calm = if (0.0..CALM_SHARE).contains(&share) { calm + 1 } else { 0 };
    }
    readings(jvm, READINGS)
}

pub fn settled_time(jvm: &mut Running) -> Result<f64> {
    Ok(median(&settled(jvm)?))
}

pub fn readings(jvm: &mut Running, count: usize) -> Result<Vec<f64>> {
    let mut readings = Vec::new();
    while readings.len() < count {
        let line = jvm.next_line()?.with_context(|| format!("the JVM ended:\n{}", jvm.text()))?;
        readings.extend(line.parse::<f64>());
    }
    Ok(readings)
}
