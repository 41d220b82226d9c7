//! The short set for other kernels: every program loads, and each source gives its known answer.

use crate::{METHOD_PROBES, assert_contains, cases, counts::assert_counts, hosts::outcome, safety::COUNTS};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report};

cases! {
    every_program_loads on ONE,
    sampling_and_weaving on ONE,
    method_probes on ONE,
}

fn every_program_loads(_: &Jdk) -> Result<()> {
    let (status, text) = outcome(&["doctor", "-v"])?;
    // The end of a verifier's log gives the reason.
    let is_instruction =
        |line: &&str| line.trim_start().starts_with(|first: char| first.is_ascii_digit() || first == ';');
    let lines: Vec<_> = text.lines().filter(|line| !is_instruction(line)).collect();
    assert_eq!(status, Some(0), "{}", lines[lines.len().saturating_sub(60)..].join("\n"));
    assert_contains(&text, "kernel programs load");
    Ok(())
}

/// The verifier skips the code of options that are off, so these runs have them on.
fn sampling_and_weaving(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(["-Xint", "-Xss4m", "Counts", "40000"]))?;
    let sampled = jvm.trace(&["--rate", "1000", "--alloc"])?;
    assert_eq!(sampled.callers("Counts.failing").into_keys().collect::<Vec<_>>(), ["Counts.work"]);
    assert!(!sampled.list("allocations").is_empty());

    let woven =
        jvm.trace(&["--trace", "Counts*", "--budget", "off", "--slow", "1ms", "--latency", "--alloc"])?;
    assert_counts(&woven, 40_000);
    assert_slow_work(&woven);
    jvm.finish().map(drop)
}

fn method_probes(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args([METHOD_PROBES, "-XX:-TieredCompilation"]).args(COUNTS))?;
    let report = jvm.trace(&["--slow", "1ms", "--latency"])?;
    assert_counts(&report, 4000);
    assert_slow_work(&report);
    jvm.finish().map(drop)
}

fn assert_slow_work(report: &Report) {
    assert!(
        report.list("slow_calls").iter().any(|call| report.name(&call["method"]) == "Counts.work"),
        "{}",
        report.text
    );
}
