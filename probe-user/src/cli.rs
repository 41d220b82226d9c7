//! The command line.

use crate::{output::Format, plan::Pattern};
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

    /// The most that tracing may cost; no limit is enforced, so only "off" is accepted
    #[arg(long, value_name = "off", value_parser = ["off"], ignore_case = true, hide_possible_values = true)]
    pub budget: Option<String>,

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
