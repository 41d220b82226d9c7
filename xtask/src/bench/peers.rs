//! Each way of seeing every call.

use super::workload::{Workload, settled};
use anyhow::{Result, ensure};
use jvmprobe_tests::{Jdk, Running, Tracer};
use std::{fmt, path::PathBuf, process::Command};

#[derive(Clone)]
pub enum Tool {
    Untraced,
    /// `--trace` on all of the program, with these further options.
    Weave(&'static [&'static str]),
    /// With exactly these options.
    Jvmprobe(&'static [&'static str]),
    Jfr,
    AsyncProfiler(PathBuf),
    ProbesOn,
    Usdt,
    EmptyProbes,
    Bpftrace,
}

impl fmt::Display for Tool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Untraced => "Untraced",
            Self::Weave(options) => {
                return write!(formatter, "jvmprobe `{}`", [&["--trace"], *options].concat().join(" "));
            }
            Self::Jvmprobe([]) | Self::Usdt => "jvmprobe",
            Self::Jvmprobe(options) => return write!(formatter, "`{}`", options.join(" ")),
            Self::Jfr => "JFR method timing",
            Self::AsyncProfiler(_) => "async-profiler `trace`",
            Self::ProbesOn => "`-XX:+DTraceMethodProbes` alone",
            Self::EmptyProbes => "Empty eBPF programs",
            Self::Bpftrace => "bpftrace call graph",
        })
    }
}

/// What jvmprobe would choose itself if the threads were there before it.
const MOST_CONTEXTS: &str = "2097152";
const EMPTY_SCRIPT: &str = "usdt:LIBJVM:hotspot:method__entry {} usdt:LIBJVM:hotspot:method__return {}";
const CALL_GRAPH_SCRIPT: &str = include_str!("call_graph.bt");

impl Tool {
    /// Readings for each of the first `stages` numbers of threads, in a new JVM.
    pub fn measure(&self, workload: Workload, jdk: &Jdk, size: u32, stages: usize) -> Result<Vec<Vec<f64>>> {
        let mut flags = match self {
            Self::Untraced | Self::Weave(_) | Self::Jvmprobe(_) => vec![],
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
        flags.push(format!("-Dsize={size}"));
        let mut jvm = workload.start(jdk, &flags)?;
        let whole_program = ["--max-contexts", MOST_CONTEXTS, "--trace", &workload.patterns().join(",")];
        let ours = match self {
            Self::Weave(options) => Some([options, &whole_program[..]].concat()),
            Self::Jvmprobe(options) => Some([options, &["--budget", "5%"][..]].concat()),
            Self::Usdt => Some(Vec::new()),
            _ => None,
        };
        let tracer = ours.map(|options| Tracer::attach(jvm.pid(), &options)).transpose()?;
        let _script = match self {
            Self::EmptyProbes => Some(bpftrace(EMPTY_SCRIPT, jdk, &jvm)?),
            Self::Bpftrace => Some(bpftrace(CALL_GRAPH_SCRIPT, jdk, &jvm)?),
            _ => None,
        };
        let stage = |stage| {
            if stage > 0 {
                jvm.send_line()?;
                jvm.wait_for("threads=")?;
            }
            settled(&mut jvm)
        };
        let readings = (0..stages).map(stage).collect();
        drop(jvm);
        if let Some(lost @ 1..) =
            tracer.map(Tracer::finish).transpose()?.map(|report| report.lost("uncounted_calls"))
        {
            println!("{self} left {lost} calls of {workload} uncounted.");
        }
        readings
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
    let mut jvm = Running::spawn(&mut workload.command(jdk, &["-Xlog:class+load".into()], 1))?;
    jvm.finish()?;
    let log = jvm.text();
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
