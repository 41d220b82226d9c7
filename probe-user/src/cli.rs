//! The command line.

use crate::{
    output::Format,
    plan::{Budget, Pattern, Request, Selection},
};
use clap::{ArgGroup, Parser, value_parser};
use probe_common::tree::MAX_CAPACITY;
use std::{ffi::OsString, path::PathBuf, time::Duration};

/// Tells who calls whom in a HotSpot JVM, how often, and at what CPU cost.
#[derive(Parser)]
#[command(
    version,
    arg_required_else_help = true,
    group = ArgGroup::new("jvm").required(true),
    override_usage = "jvmprobe --pid PID [OPTIONS]\n       jvmprobe [OPTIONS] -- java ARGS...",
    after_help = "Examples:
  sudo jvmprobe --pid 1234 -d 30s
  sudo jvmprobe --pid 1234 --trace 'com.acme.*' -d 10s
  sudo jvmprobe --pid 1234 --trace OrderService --focus OrderService::place
  sudo jvmprobe --trace 'com.acme.*' -o run.json -- java -jar app.jar"
)]
pub struct Options {
    /// Trace the running JVM with this process id
    #[arg(short, long, group = "jvm")]
    pub pid: Option<u32>,

    /// Stop after this long, such as 30s or 5m [default: at Ctrl-C, or when the JVM exits]
    #[arg(short, long, value_parser = duration)]
    pub duration: Option<Duration>,

    /// Count every call of these methods: 'com.acme.*', 'Shop::buy', 'Shop' (repeatable)
    #[arg(short, long, value_name = "PATTERN", value_delimiter = ',')]
    pub trace: Vec<Pattern>,

    /// Leave these methods out of --trace (repeatable)
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', requires = "trace")]
    pub exclude: Vec<Pattern>,

    /// Show the callers and callees of these methods (repeatable)
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    pub focus: Vec<Pattern>,

    /// Write the report to a .txt or .json file, and not to standard output (repeatable)
    #[arg(short, long, value_name = "FILE", value_parser = output)]
    pub output: Vec<(PathBuf, Format)>,

    /// Keep each traced call slower than this, such as 50ms, with where its time went
    #[arg(long, value_name = "TIME", value_parser = threshold, allow_hyphen_values = true)]
    pub slow: Option<Duration>,

    /// How many of each method's slowest calls to keep; the rest are counted
    #[arg(long, value_name = "N", default_value_t = 1000, requires = "slow", value_parser = value_parser!(u32).range(1..=100_000))]
    pub slowest: u32,

    /// Time every traced call, for percentiles of wall and CPU time
    #[arg(long)]
    pub latency: bool,

    /// Sample allocations by class, method and thread
    #[arg(long)]
    pub alloc: bool,

    /// Record which object called which
    #[arg(long, requires = "trace")]
    pub objects: bool,

    /// The most that tracing may cost, as a share of the JVM's CPU [default: 5% with --pid]
    #[arg(long, value_name = "5%|off", value_parser = budget, allow_hyphen_values = true)]
    pub budget: Option<Budget>,

    /// CPU samples a second, on each CPU [default: 100; 500 with --trace; 2000 with method probes]
    #[arg(long, value_name = "HZ", value_parser = value_parser!(u32).range(1..=10_000))]
    pub rate: Option<u32>,

    /// Room for distinct call paths, at 96 bytes each
    #[arg(long, value_name = "N", default_value_t = 1 << 19, value_parser = value_parser!(u32).range(16..=i64::from(MAX_CAPACITY)))]
    pub max_contexts: u32,

    /// Log what jvmprobe and its kernel programs do
    #[arg(short, long)]
    pub verbose: bool,

    /// A JVM to start, and to trace from its first instruction
    #[arg(last = true, value_name = "java ARGS", group = "jvm")]
    pub command: Vec<OsString>,
}

impl Options {
    pub fn request(&self) -> Request {
        let Self { max_contexts, rate, slow, slowest, latency, alloc, objects, budget, .. } = *self;
        let selection = Selection { include: self.trace.clone(), exclude: self.exclude.clone() };
        Request { selection, max_contexts, rate, slow, slowest, latency, alloc, objects, budget }
    }
}

/// A bare number could be seconds or milliseconds, so it is refused.
fn threshold(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(&text.trim().to_lowercase()) {
        Ok(time) if time >= Duration::from_millis(1) => Ok(time),
        Ok(_) => Err("the least is 1ms; --latency times shorter calls".into()),
        Err(_) => Err("give a number and a unit, such as 50ms or 2s".into()),
    }
}

/// A bare number below 1 could be a fraction or a percentage, so it is refused.
fn budget(text: &str) -> Result<Budget, String> {
    let text = text.trim().to_lowercase();
    match text.trim_end_matches('%').trim().parse::<f64>() {
        _ if text == "off" => Ok(Budget(None)),
        Ok(percent @ 0.1..=100.0) if percent >= 1.0 || text.ends_with('%') => {
            Ok(Budget(Some(percent / 100.0)))
        }
        _ => Err("give a percentage from 0.1% to 100%, or off".into()),
    }
}

/// A bare number is seconds, and `M` is minutes, not months.
fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    match humantime::parse_duration(&format!("{text}{unit}")) {
        Ok(Duration::ZERO) => {
            Err("nothing can be traced in no time; leave it out to trace until Ctrl-C".into())
        }
        Ok(duration) => Ok(duration),
        Err(_) => Err("give a number and a unit, such as 500ms, 30s or 5m".into()),
    }
}

fn output(text: &str) -> Result<(PathBuf, Format), String> {
    Ok((text.into(), Format::of(text.as_ref())?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thresholds_and_budgets_as_people_type_them() {
        for (text, milliseconds) in [("50ms", 50), (" 50 MS\r", 50), ("1.5s", 1500), ("2M", 120_000)] {
            assert_eq!(threshold(text), Ok(Duration::from_millis(milliseconds)), "{text}");
        }
        assert!(["50", "0", "0ms", "10us", "-5ms", "fast", ""].iter().all(|text| threshold(text).is_err()));
        for (text, share) in [("5%", Some(0.05)), ("5", Some(0.05)), ("0.5 %", Some(0.005)), ("OFF", None)] {
            assert_eq!(budget(text), Ok(Budget(share)), "{text}");
        }
        assert!(["0.05", "0%", "101%", "-5%", "nan", "5ms", ""].iter().all(|text| budget(text).is_err()));
    }

    #[test]
    fn durations_as_people_type_them() {
        for (text, milliseconds) in [
            ("30s", 30_000),
            ("30", 30_000),
            ("1.5s", 1500),
            ("0.25", 250),
            ("2M", 120_000),
            (" 1m 5S\r", 65_000),
            ("10 sec", 10_000),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(milliseconds)), "{text}");
        }
        for text in ["", "0", "0s", "-1s", "soon", "1,5s", "inf"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
