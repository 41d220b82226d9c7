//! Each way of seeing every call.

use super::workload::Workload;
use anyhow::{Result, ensure};
use jvmprobe_tests::{Jdk, Running, Tracer};
use std::{
    fmt,
    path::PathBuf,
    process::{Command, Stdio},
};

#[derive(Clone)]
pub enum Tool {
    Untraced,
    /// With these further options.
    Weave(&'static [&'static str]),
    Jfr,
    AsyncProfiler(PathBuf),
    ProbesOn,
    EmptyProbes,
    Usdt,
    Bpftrace,
}

impl fmt::Display for Tool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Untraced => "Untraced",
            Self::Weave(options) => {
                return write!(formatter, "jvmprobe `{}`", [&["--trace"], *options].concat().join(" "));
            }
            Self::Jfr => "JFR method timing",
            Self::AsyncProfiler(_) => "async-profiler `trace`",
            Self::ProbesOn => "`-XX:+DTraceMethodProbes` alone",
            Self::EmptyProbes => "Empty eBPF programs",
            Self::Usdt => "jvmprobe",
            Self::Bpftrace => "bpftrace call graph",
        })
    }
}

const EMPTY_SCRIPT: &str = "usdt:LIBJVM:hotspot:method__entry {} usdt:LIBJVM:hotspot:method__return {}";
const CALL_GRAPH_SCRIPT: &str = include_str!("call_graph.bt");

impl Tool {
    /// Nanoseconds per unit of work, in a new JVM. It is killed at the end, and its tracer with it.
    pub fn measure(&self, workload: Workload, jdk: &Jdk) -> Result<f64> {
        let flags = match self {
            Self::Untraced | Self::Weave(_) => vec![],
            Self::Jfr => {
                vec![format!("-XX:StartFlightRecording:method-timing={}", jfr_filter(workload, jdk)?)]
            }
            // Its cheapest exact mode: no call reaches the threshold, so none is recorded.
            Self::AsyncProfiler(home) => {
                let traces: String = workload
                    .patterns()
                    .iter()
                    .map(|pattern| format!(",trace={}:10s", pattern.replace(".*", ".*.*")))
                    .collect();
                vec![format!(
                    "-agentpath:{}=start{traces},file=out.jfr",
                    home.join("lib/libasyncProfiler.so").display()
                )]
            }
            _ => vec!["-XX:+DTraceMethodProbes".into()],
        };
        let mut jvm = workload.start(jdk, &flags)?;
        let _tracer = match self {
            Self::Weave(options) => Some(
                Tracer::attach(
                    jvm.pid(),
                    &[*options, &["--budget", "off", "--trace", &workload.patterns().join(",")]].concat(),
                )?
                .0,
            ),
            Self::Usdt => Some(Tracer::attach(jvm.pid(), &[])?.0),
            Self::EmptyProbes => Some(bpftrace(EMPTY_SCRIPT, jdk, &jvm)?),
            Self::Bpftrace => Some(bpftrace(CALL_GRAPH_SCRIPT, jdk, &jvm)?),
            _ => None,
        };
        workload.settled_time(&mut jvm)
    }
}

fn bpftrace(script: &str, jdk: &Jdk, jvm: &Running) -> Result<Running> {
    let script = script.replace("LIBJVM", &jdk.libjvm().to_string_lossy());
    let mut bpftrace = Running::spawn(Command::new("bpftrace").args([
        "-B",
        "line",
        "-p",
        &jvm.pid().to_string(),
        "-e",
        &script,
    ]))?;
    bpftrace.wait_for("Attaching")?;
    Ok(bpftrace)
}

/// The matching classes that the workload loads.
fn loaded_classes(workload: Workload, jdk: &Jdk) -> Result<Vec<String>> {
    let log =
        workload.command(jdk, &["-Xlog:class+load".into()], 1).stderr(Stdio::inherit()).output()?.stdout;
    let log = String::from_utf8(log)?;
    let names = log.lines().filter_map(|line| line.split("] ").nth(1)?.split(' ').next());
    let classes: Vec<_> = names
        .filter(|name| name.starts_with(workload.patterns()[0].trim_end_matches('*')) && !name.contains("$$"))
        .map(String::from)
        .collect();
    ensure!(!classes.is_empty(), "the JVM loaded no matching class");
    Ok(classes)
}

/// JFR's filter has no wildcards.
fn jfr_filter(workload: Workload, jdk: &Jdk) -> Result<String> {
    Ok(match workload {
        Workload::Calls => workload.patterns().join(";").replace('.', "::"),
        _ => loaded_classes(workload, jdk)?.join(";"),
    })
}
