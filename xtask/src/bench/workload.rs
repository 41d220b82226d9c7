//! Programs that print the CPU time of one unit of work, once a second.

use super::median;
use anyhow::{Context, Result};
use jvmprobe_tests::{Jdk, Running, target_folder, workspace};
use std::{fmt, process::Command};

pub const CLOJURE_JAR: &str = "/usr/share/java/clojure.jar";

#[derive(Clone, Copy)]
pub enum Workload {
    Calls,
    H2,
    Javac,
    Clojure,
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Calls => "Three tiny methods",
            Self::H2 => "H2",
            Self::Javac => "javac",
            Self::Clojure => "Clojure",
        })
    }
}

impl Workload {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Calls => "call",
            Self::H2 => "transaction",
            Self::Javac | Self::Clojure => "round",
        }
    }

    /// As jvmprobe and async-profiler both write them.
    pub fn patterns(self) -> &'static [&'static str] {
        match self {
            Self::Calls => &["Calls.top", "Calls.mid", "Calls.leaf"],
            Self::H2 => &["org.h2.*"],
            Self::Javac => &["com.sun.tools.javac.*"],
            Self::Clojure => &["clojure.*"],
        }
    }

    /// Seconds for the JIT to settle, with or without a tracer.
    pub fn warm_up(self) -> usize {
        match self {
            Self::Calls => 2,
            Self::H2 | Self::Javac | Self::Clojure => 30,
        }
    }

    pub fn command(self, jdk: &Jdk, flags: &[String], seconds: u32) -> Command {
        let mut java = jdk.java();
        java.args(flags);
        match self {
            Self::Calls => java.arg("Calls"),
            Self::H2 => java.arg("Sql"),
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
        let mut jvm = Running::spawn(&mut self.command(jdk, flags, 3600))?;
        readings(&mut jvm, 1)?;
        Ok(jvm)
    }

    /// The median of five seconds, after the warm-up.
    pub fn settled_time(self, jvm: &mut Running) -> Result<f64> {
        jvm.catch_up();
        Ok(median(&readings(jvm, self.warm_up() + 5)?[self.warm_up()..]))
    }
}

pub fn readings(jvm: &mut Running, count: usize) -> Result<Vec<f64>> {
    let mut readings = Vec::new();
    while readings.len() < count {
        let line = jvm.next_line()?.with_context(|| format!("the JVM ended:\n{}", jvm.text()))?;
        readings.extend(line.parse::<f64>());
    }
    Ok(readings)
}
