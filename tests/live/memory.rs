//! Allocations and objects against arithmetic.

use crate::{assert_contains, assert_near, cases, waits::number};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report, Tracer};
use serde_json::Value;

cases! {
    sampled_allocations on ALL,
    allocations_without_the_sampler on ONE,
    exact_allocations on WITH_PROBES,
    objects_keep_their_ids on OLD_AND_NEW,
    objects_are_bounded on ONE,
}

fn assert_garbage(report: &Report, rounds: f64, tolerance: f64) {
    for (class, method, size, objects) in [
        ("Garbage$Crate", "Garbage.crates", 40.0, 50.0 * rounds),
        ("byte[]", "Garbage.bytes", 1016.0, rounds),
        ("long[]", "Garbage.longs", 100_000.0, rounds / 100.0),
    ] {
        let is_it = |row: &&Value| row["class"] == class && row["thread"] == report.thread("litterer")["tid"];
        let sum = |field| -> f64 {
            report.list("allocations").iter().filter(is_it).map(|row| number(&row[field])).sum()
        };
        assert_near(
            &format!("{}\nthe bytes of {class}", report.text),
            sum("bytes"),
            size * objects,
            tolerance * size * objects,
        );
        let placed = report
            .list("allocations")
            .iter()
            .filter(|row| is_it(row) && report.name(&row["method"]) == method);
        assert!(
            placed.map(|row| number(&row["bytes"])).sum::<f64>() > 0.99 * sum("bytes"),
            "{}",
            report.text
        );
        assert_near(class, sum("objects"), objects, tolerance * objects);
    }
    assert_eq!(report.json["allocations_exact"], tolerance == 0.0);
}

/// Some 10,000 samples for the smallest share, so that 5% is five standard deviations.
const ROUNDS: &str = "5000000";

fn sample(jdk: &Jdk, flags: &[&str]) -> Result<Report> {
    // Without JVMTI's sampler there is one sample for each buffer, so those must be small.
    let young = if jdk.version == 8 || !flags.is_empty() { "-Xmn32m" } else { "-Xmn256m" };
    let mut jvm = Jvm::start(jdk.java().args(flags).args([young, "Garbage", ROUNDS]))?;
    let report = jvm.trace(&["--alloc"])?;
    assert_garbage(&report, ROUNDS.parse()?, 0.05);
    assert_contains(&report.text, "of it as Garbage$Crate in Garbage.crates");
    jvm.finish().map(|_| report)
}

fn sampled_allocations(jdk: &Jdk) -> Result<()> {
    sample(jdk, &[]).map(drop)
}

fn allocations_without_the_sampler(jdk: &Jdk) -> Result<()> {
    assert_contains(&sample(jdk, &["-XX:+DisableAttachMechanism"])?.text, "where a thread's buffer runs out");
    Ok(())
}

fn exact_allocations(jdk: &Jdk) -> Result<()> {
    let mut tracer =
        Tracer::launch(&["--alloc"], jdk.java().args(["-XX:+DTraceAllocProbes", "Garbage", "3000"]))?;
    tracer.0.send_line()?;
    assert_garbage(&tracer.finish()?, 3000.0, 0.0);
    Ok(())
}

fn objects_keep_their_ids(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(["-Xverify:all", "Receivers", "0"]))?;
    for _ in 0..2 {
        let report = jvm.trace(&["--trace", "Receivers*", "--exclude", "*.lambda*", "--objects"])?;
        let describe = |call: &Value| {
            let [caller, callee] = ["caller", "callee"]
                .map(|end| format!("{}@{}", report.name(&call[end]), call[format!("{end}_object")]["id"]));
            format!("{caller} {callee} {} {}", call["calls"], call["same_object"]).replace("Receivers$", "")
        };
        let mut calls: Vec<_> = report.list("object_calls").iter().map(describe).collect();
        calls.sort();
        let expected = [
            "@null Receivers.swarm@null 1 false",
            "@null Receivers.trade@null 1 false",
            "Account.<init>@1 Base.<init>@1 1 true",
            "Account.<init>@2 Base.<init>@2 1 true",
            "Account.pay@1 Account.note@1 30000 true",
            "Account.pay@1 Account.receive@2 30000 false",
            "Account.pay@2 Account.note@2 10000 true",
            "Account.pay@2 Account.receive@1 10000 false",
            "Receivers.trade@null Account.<init>@1 1 false",
            "Receivers.trade@null Account.<init>@2 1 false",
            "Receivers.trade@null Account.pay@1 30000 false",
            "Receivers.trade@null Account.pay@2 10000 false",
        ];
        assert_eq!(calls, expected);
        assert!(
            report
                .list("object_calls")
                .iter()
                .filter_map(|call| call["callee_object"].get("class"))
                .all(|class| class == "Receivers$Account")
        );
        assert_eq!(jvm.0.facts()["collected"], "true");
    }
    jvm.finish().map(drop)
}

fn objects_are_bounded(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(["Receivers", "150000"]))?;
    let report = jvm.trace(&["--trace", "Receivers$Account.note", "--objects"])?;
    let counted: f64 = report.list("object_calls").iter().map(|call| number(&call["calls"])).sum();
    assert_eq!(
        (report.list("object_calls").len(), counted as u64 + report.lost("object_calls")),
        (100_000, 190_000)
    );
    jvm.finish().map(drop)
}
