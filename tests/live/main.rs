//! Live tests: the release binary, as root, on real JVMs. A JDK that is missing fails its tests.

mod budget;
mod bytecode;
mod command_line;
mod counts;
mod faults;
mod hosts;
mod kernel;
mod memory;
mod safety;
mod sampling;
mod slow;
mod times;
mod tomcat;
mod views;
mod waits;

use anyhow::Result;
use jvmprobe_tests::{Jdk, Report};
use libtest_mimic::{Arguments, Trial};
use std::{collections::BTreeMap, sync::RwLock};

const METHOD_PROBES: &str = "-XX:+DTraceMethodProbes";

/// A test's name, and the JDKs that it runs on.
type Case = (&'static str, &'static [u32], fn(&Jdk) -> Result<()>);

const ALL: &[u32] = &Jdk::VERSIONS;
const ONE: &[u32] = &[17];
const OLD_AND_NEW: &[u32] = &[8, 25];
/// These are certain to have USDT probes.
const WITH_PROBES: &[u32] = &[8, 17];
/// This one weaves a few classes at a time, and runs H2.
const IN_BATCHES: &[u32] = &[11];
const WITH_VIRTUAL_THREADS: &[u32] = &[21, 25];

/// These compare clocks, and some fill every CPU on purpose, so no other test runs beside them.
const ALONE: [&str; 2] = ["::slow::", "::times::"];
static MACHINE: RwLock<()> = RwLock::new(());

macro_rules! cases {
    ($($test:ident on $jdks:ident,)*) => {
        pub const CASES: &[crate::Case] = &[$((concat!(module_path!(), "::", stringify!($test)), crate::$jdks, $test)),*];
    };
}
use cases;

fn main() {
    let cases = [
        counts::CASES,
        times::CASES,
        waits::CASES,
        memory::CASES,
        slow::CASES,
        budget::CASES,
        sampling::CASES,
        safety::CASES,
        bytecode::CASES,
        faults::CASES,
        hosts::CASES,
        kernel::CASES,
        tomcat::CASES,
        command_line::CASES,
    ]
    .concat();
    let trials = cases.into_iter().chain(views::cases()).flat_map(|(name, versions, test)| {
        versions.iter().map(move |&version| {
            let run = move || {
                let is_alone = ALONE.iter().any(|module| name.contains(module));
                let _turn =
                    if is_alone { (Some(MACHINE.write()), None) } else { (None, Some(MACHINE.read())) };
                STOLEN_BEFORE.set(stolen_so_far_ns());
                Jdk::find(version).and_then(|jdk| test(&jdk)).map_err(|error| format!("{error:#}").into())
            };
            Trial::test(format!("{}::jdk{version}", name.trim_start_matches("live::")), run)
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}

#[track_caller]
fn assert_callers(report: &Report, callee: &str, expected: &[(&str, u64)]) {
    let expected: BTreeMap<_, _> =
        expected.iter().map(|&(caller, calls)| (caller.to_owned(), calls)).collect();
    assert_eq!(report.callers(callee), expected, "callers of {callee}");
    assert_eq!(report.number(callee, "calls"), expected.values().sum::<u64>(), "calls of {callee}");
}

#[track_caller]
fn assert_near(what: &str, actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= tolerance, "{what} is {actual}, not {expected} ± {tolerance}");
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    let unwrapped = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(unwrapped.contains(part), "no {part:?} in:\n{text}");
}

/// The unit of `/proc/stat`.
const TICK_NS: f64 = 1e7;

thread_local! {
    static STOLEN_BEFORE: std::cell::Cell<f64> = const { std::cell::Cell::new(0.0) };
}

fn stolen_so_far_ns() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    stat.split_whitespace().nth(8).unwrap().parse::<f64>().unwrap() * TICK_NS
}

/// The most that a hypervisor has taken from this machine during the test. A clock counts it, and the scheduler does not.
fn stolen_ns() -> f64 {
    let so_far = stolen_so_far_ns();
    // The count is rounded down.
    so_far - STOLEN_BEFORE.get() + so_far.min(TICK_NS)
}
