//! What the budget drops, and what it leaves exact.

use crate::{assert_callers, assert_contains, cases};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Running, Tracer};

cases! {
    the_hottest_method_goes on OLD_AND_NEW,
    a_named_method_stays on ONE,
    dense_code_is_left_out_from_the_start on ONE,
}

fn the_hottest_method_goes(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Greedy"))?;
    let report = jvm.trace(&["--trace", "Greedy.*", "--budget", "5%"])?;
    let batches = jvm.finish()?["batches"].parse()?;
    assert_eq!(
        report.list("dropped").iter().map(|dropped| &dropped["method"]).collect::<Vec<_>>(),
        ["Greedy.step(JI)J"]
    );
    assert!(
        report.method("Greedy.step")["partial"] == true
            && report.number("Greedy.step", "calls") < 100_000 * batches
    );
    for method in ["Greedy.batch", "Greedy.rare", "Greedy.tidy"] {
        assert_eq!(
            (report.number(method, "calls"), &report.method(method)["partial"]),
            (batches, &false.into()),
            "{method}"
        );
    }
    assert_callers(&report, "Greedy.tidy", &[("Greedy.batch", batches)]);
    assert!(report.edges_to("Greedy.tidy").all(|edge| edge["exact"] == true));
    assert!(
        report.callers("Greedy.rare")["Greedy.batch"] > 0
            && report.edges_to("Greedy.rare").all(|edge| edge["exact"] == false)
    );
    assert_contains(&report.text, "left out to keep within --budget Greedy.step(JI)J");
    Ok(())
}

fn a_named_method_stays(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Greedy"))?;
    let report = jvm.trace(&["--trace", "Greedy.*,Greedy::step", "--budget", "5%"])?;
    assert_eq!(report.number("Greedy.step", "calls"), 100_000 * jvm.finish()?["batches"].parse::<u64>()?);
    assert!(
        report.list("dropped").is_empty() && report.json["overhead"]["fraction"].as_f64().unwrap() > 0.05,
        "{}",
        report.text
    );
    Ok(())
}

fn dense_code_is_left_out_from_the_start(jdk: &Jdk) -> Result<()> {
    let mut jvm = Running::spawn(jdk.java().args(["Sql", "600"]))?;
    (0..4).try_for_each(|_| jvm.next_line().map(drop))?;
    let report =
        Tracer::attach(jvm.pid(), &["--trace", "org.h2.*", "--budget", "5%", "-d", "2s"])?.finish()?;
    assert!(
        report.list("dropped").iter().filter(|dropped| dropped["at_ns"].is_null()).count() >= 50,
        "{}",
        report.text
    );
    assert!(report.traced().any(|method| method["partial"] == false && method["calls"] != 0));
    Ok(())
}
