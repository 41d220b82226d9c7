//! The short set for other kernels: every program loads, and each source gives its known answer.

use crate::{METHOD_PROBES, assert_contains, cases, counts::assert_counts, hosts::outcome, safety::COUNTS};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm};

cases! {
    every_program_loads on ONE,
    sampling_and_weaving on ONE,
    method_probes on ONE,
}

fn every_program_loads(_: &Jdk) -> Result<()> {
    let (status, text) = outcome(&["doctor", "-v"])?;
    assert_eq!(status, Some(0), "{text}");
    assert_contains(&text, "kernel programs load");
    Ok(())
}

fn sampling_and_weaving(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(["-Xint", "-Xss4m", "Counts", "400000"]))?;
    let sampled = jvm.trace(&["--rate", "1000"])?;
    assert_eq!(sampled.callers("Counts.loop").into_keys().collect::<Vec<_>>(), ["Counts.work"]);
    jvm.finish()?;

    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    assert_counts(&jvm.trace(&["--trace", "Counts*", "--budget", "off"])?, 4000);
    jvm.finish().map(drop)
}

fn method_probes(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args([METHOD_PROBES, "-XX:-TieredCompilation"]).args(COUNTS))?;
    assert_counts(&jvm.trace(&[])?, 4000);
    jvm.finish().map(drop)
}
