//! The short set for other kernels: every program loads, and each source gives its known answer.

use crate::{METHOD_PROBES, assert_callers, assert_contains, cases, hosts::outcome};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report};

cases! {
    every_program_loads on ONE,
    sampling_and_weaving on ONE,
    method_probes on ONE,
}

const TIMED: [&str; 5] = ["--slow", "10ms", "--latency", "--rate", "200"];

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

fn start(jdk: &Jdk, flags: &[&str]) -> Result<Jvm> {
    Jvm::start(jdk.java().args(["-Xint", "-XX:+UseSerialGC", "-Xmn8m"]).args(flags).arg("Brief"))
}

/// The verifier skips the code of options that are off, so these runs have them on.
fn sampling_and_weaving(jdk: &Jdk) -> Result<()> {
    let mut jvm = start(jdk, &[])?;
    let sampled = jvm.trace(&["--rate", "200", "--alloc"])?;
    assert_eq!(sampled.callers("Brief.spin").into_keys().collect::<Vec<_>>(), ["Brief.work"]);
    assert!(sampled.list("allocations").iter().any(|row| sampled.name(&row["method"]) == "Brief.litter"));
    assert!(!sampled.list("safepoints").is_empty());
    assert_work(&jvm.trace(&[&TIMED[..], &["--trace", "Brief", "--budget", "off"]].concat())?);
    jvm.finish().map(drop)
}

fn method_probes(jdk: &Jdk) -> Result<()> {
    let mut jvm = start(jdk, &[METHOD_PROBES])?;
    assert_work(&jvm.trace(&TIMED)?);
    jvm.finish().map(drop)
}

fn assert_work(report: &Report) {
    assert_callers(report, "Brief.litter", &[("Brief.work", 300)]);
    assert!(
        report.list("slow_calls").iter().any(|call| report.name(&call["method"]) == "Brief.work"),
        "{}",
        report.text
    );
}
