//! The command line.

use crate::{
    output::{DEFAULT_WIDTH, Format, Measure, View},
    plan::{Budget, Pattern, Request, Selection},
    recording::Filter,
};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueHint, value_parser};
use globset::{GlobBuilder, GlobMatcher};
use probe_common::tree::MAX_CAPACITY;
use std::{
    ffi::OsString,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

/// Tells who calls whom in a HotSpot JVM, how often, and at what CPU cost.
#[derive(Parser)]
#[command(
    version,
    arg_required_else_help = true,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true,
    group = ArgGroup::new("jvm").required(true),
    override_usage = "jvmprobe --pid PID [OPTIONS]\n       jvmprobe [OPTIONS] -- java ARGS...\n       jvmprobe COMMAND ...",
    after_help = "Examples:
  sudo jvmprobe --pid 1234 -d 30s
  sudo jvmprobe --pid 1234 --trace 'com.acme.*' -d 10s
  sudo jvmprobe --pid 1234 --trace OrderService --focus OrderService::place
  sudo jvmprobe --trace 'com.acme.*' -o run.jvmprobe -- java -jar app.jar
  jvmprobe report run.jvmprobe -o run.html"
)]
pub struct Options {
    #[command(subcommand)]
    pub task: Option<Task>,

    /// Trace the running JVM with this process id
    #[arg(short, long, group = "jvm")]
    pub pid: Option<u32>,

    /// Stop after this long, such as 30s or 5m [default: at Ctrl-C, or when the JVM exits]
    #[arg(short, long, value_parser = duration)]
    pub duration: Option<Duration>,

    #[command(flatten)]
    pub tracing: Tracing,

    #[command(flatten)]
    pub reports: Reports,

    /// Log what jvmprobe and its kernel programs do
    #[arg(short, long, global = true)]
    pub verbose: bool,

    /// A JVM to start, and to trace from its first instruction
    #[arg(last = true, value_name = "java ARGS", group = "jvm")]
    pub command: Vec<OsString>,
}

#[derive(Subcommand)]
pub enum Task {
    /// Render a recording, whole or in part; needs no root
    Report(Report),
    /// Show what changed between two recordings; needs no root
    Diff(Diff),
    /// Watch a JVM's methods, threads, locks and pauses live
    Top(Top),
    /// Offer metrics to Prometheus, and profiles to Parca or Pyroscope
    Serve(Serve),
    #[command(flatten)]
    Inspect(crate::inspect::Command),
    /// Print completions for a shell
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[derive(Args)]
pub struct Report {
    /// A file that -o FILE.jvmprobe wrote
    #[arg(value_name = "FILE")]
    pub recording: PathBuf,

    /// Leave out what came before this, counted from the start of the run, such as 90s
    #[arg(long, value_name = "TIME", value_parser = offset)]
    from: Option<Duration>,

    /// Leave out what came after this
    #[arg(long, value_name = "TIME", value_parser = offset)]
    to: Option<Duration>,

    /// Keep only these threads: a name, a glob such as 'http-*', or a tid (repeatable)
    #[arg(long, value_name = "NAME", value_parser = thread)]
    thread: Vec<GlobMatcher>,

    #[command(flatten)]
    pub reports: Reports,
}

impl Report {
    pub fn filter(&self) -> Filter {
        let ns = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
        Filter { from_ns: self.from.map(ns), to_ns: self.to.map(ns), threads: self.thread.clone() }
    }
}

#[derive(Args)]
pub struct Diff {
    /// The recording from before the change
    pub old: PathBuf,

    /// The recording from after it
    pub new: PathBuf,

    /// Compare only these methods, and the edges to and from them (repeatable)
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    pub focus: Vec<Pattern>,

    /// Write to a .txt or .json file, and not to standard output (repeatable)
    #[arg(short, long, value_name = "FILE", value_parser = diff_output, value_hint = ValueHint::FilePath)]
    pub output: Vec<(PathBuf, Format)>,
}

#[derive(Args)]
pub struct Top {
    /// The JVM to watch
    #[arg(short, long)]
    pub pid: u32,

    #[command(flatten)]
    pub tracing: Tracing,
}

#[derive(Args)]
pub struct Serve {
    /// The JVMs to trace
    #[arg(short, long, required = true, num_args = 1.., value_delimiter = ',')]
    pub pid: Vec<u32>,

    /// An address and a port, or a port on loopback. Whoever can connect can read the names in the JVMs
    #[arg(short, long, value_name = "ADDRESS", default_value = "127.0.0.1:9779", value_parser = address)]
    pub listen: SocketAddr,

    /// How many of a JVM's methods get series of their own; the rest share one
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = value_parser!(u32).range(..=100_000))]
    pub max_methods: u32,

    #[command(flatten)]
    pub tracing: Tracing,
}

#[derive(Args)]
pub struct Reports {
    /// Show the callers and callees of these methods (repeatable)
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    focus: Vec<Pattern>,

    /// Write to a file, and not to standard output: .txt .json .html .svg .folded .pb.gz .callgrind .trace.json,
    /// or .jvmprobe for a recording (repeatable)
    #[arg(short, long, value_name = "FILE", value_parser = output, value_hint = ValueHint::FilePath)]
    pub output: Vec<Output>,

    /// What the widths in a .svg, and the figures in a .folded, stand for
    #[arg(long, value_name = "MEASURE", default_value = "cpu")]
    graph: Measure,
}

impl Reports {
    pub fn view(&self) -> View<'_> {
        View { focus: &self.focus, width: DEFAULT_WIDTH, measure: self.graph }
    }
}

#[derive(Clone)]
pub enum Output {
    Report(PathBuf, Format),
    Recording(PathBuf),
}

#[derive(Args)]
pub struct Tracing {
    /// Count every call of these methods: 'com.acme.*', 'Shop::buy', 'Shop' (repeatable)
    #[arg(short, long, value_name = "PATTERN", value_delimiter = ',')]
    pub trace: Vec<Pattern>,

    /// Leave these methods out of --trace (repeatable)
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', requires = "trace")]
    pub exclude: Vec<Pattern>,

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

    /// Room for distinct call paths, at 96 bytes each [default: 524288; up to 2097152 for a wide pattern and many threads]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(16..=i64::from(MAX_CAPACITY)))]
    pub max_contexts: Option<u32>,
}

impl Tracing {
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
fn offset(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    humantime::parse_duration(&format!("{text}{unit}"))
        .map_err(|_| "give a number and a unit, such as 500ms, 30s or 5m".into())
}

fn duration(text: &str) -> Result<Duration, String> {
    match offset(text)? {
        Duration::ZERO => Err("nothing can be traced in no time; leave it out to trace until Ctrl-C".into()),
        duration => Ok(duration),
    }
}

/// Threads have names such as `qtp[1]-{main}`, so `*` is the only wildcard.
fn thread(text: &str) -> Result<GlobMatcher, String> {
    let mut glob = text.split('*').map(globset::escape).collect::<Vec<_>>().join("*");
    while glob.contains("**") {
        glob = glob.replace("**", "*");
    }
    let glob = GlobBuilder::new(&glob).backslash_escape(false).build();
    glob.map(|glob| glob.compile_matcher()).map_err(|error| error.to_string())
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let on_loopback = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    (on_loopback.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse()))
        .map_err(|_| "give a port, or an address and a port: 9779, 0.0.0.0:9779, [::1]:9779".into())
}

fn output(text: &str) -> Result<Output, String> {
    match Format::of(text) {
        Some(format) => Ok(Output::Report(text.into(), format)),
        None if text.to_lowercase().ends_with(".jvmprobe") => Ok(Output::Recording(text.into())),
        None => {
            let known = Format::EXTENSIONS.map(|(extension, _)| extension).join(" ");
            Err(format!("the extension chooses the format; use one of {known} .jvmprobe"))
        }
    }
}

fn diff_output(text: &str) -> Result<(PathBuf, Format), String> {
    match Format::of(text) {
        Some(format @ (Format::Text | Format::Json)) => Ok((text.into(), format)),
        _ => Err("the extension chooses the format; use .txt or .json".into()),
    }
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
    fn threads_and_addresses_as_people_type_them() {
        let name = "qtp[1]-{a,b}?\\ x/y";
        assert!([name, "qtp[1]*", "**/y", "*"].iter().all(|text| thread(text).unwrap().is_match(name)));
        assert!(["qtp", "qtp1*", "?tp*"].iter().all(|text| !thread(text).unwrap().is_match(name)));
        for (text, meant) in
            [("80", "127.0.0.1:80"), ("localhost:80", "127.0.0.1:80"), ("[::]:80", "[::]:80")]
        {
            assert_eq!(address(text).unwrap().to_string(), meant);
        }
        assert!([":80", "0.0.0.0", "70000", "host:80", ""].iter().all(|text| address(text).is_err()));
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
