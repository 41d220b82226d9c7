//! Counts and edges against arithmetic.

use crate::{METHOD_PROBES, assert_callers, assert_contains, cases};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report, Running, Tracer};

cases! {
    weaving_a_warm_jvm on ALL,
    weaving_a_started_jvm on ALL,
    both_sources_agree on ALL,
    probes_on_a_running_jvm on WITH_PROBES,
    probes_without_the_helper on ONE,
    probes_repair_what_c1_drops on WITH_PROBES,
    constructors_and_overflow on ALL,
    edges_outlast_the_room_for_paths on OLD_AND_NEW,
    a_large_pool_has_room on ONE,
    counting_starts_at_one_moment on IN_BATCHES,
    counted_plus_lost_is_the_total on ONE,
    one_class_in_unloaded_loaders on ALL,
    untraced_callers_and_callees on ALL,
    virtual_threads on WITH_VIRTUAL_THREADS,
}

/// Long enough for C2 to compile the woven loop, and short enough for the probes.
const HOT: u64 = 20_000_000;
const COLD: u64 = 40_000;

fn counts(jdk: &Jdk, flags: &[&str], length: u64) -> std::process::Command {
    let mut java = jdk.java();
    java.args(flags).args(["-Xss4m", "Counts", &length.to_string()]);
    java
}

/// One round of `Counts.work`. The probes also see the JDK's frames, such as a lambda's class.
pub fn assert_counts(report: &Report, length: u64) {
    let lambda = "Counts.lambda$lambdas$0";
    assert_callers(report, "Counts.pair", &[("Counts.loop", length / 4)]);
    assert_callers(report, "Counts.leaf(J)I", &[("Counts.loop", length / 4 * 3)]);
    assert_callers(
        report,
        "Counts.leaf(I)I",
        &[("Counts.pair", length / 2), ("Counts.locked", 3000), (lambda, 100)],
    );
    // fibonacci(n) makes 2 F(n + 1) - 1 calls, and F(16) is 987.
    assert_callers(report, "Counts.fibonacci", &[("Counts.work", 1), ("Counts.fibonacci", 2 * 987 - 2)]);
    assert_callers(report, "Counts.even", &[("Counts.work", 1), ("Counts.odd", 50)]);
    assert_callers(report, "Counts.odd", &[("Counts.even", 50)]);
    assert_callers(report, "Counts.deep", &[("Counts.work", 1), ("Counts.deep", 5000)]);
    assert_callers(report, "Counts.divide", &[("Counts.relay", 20_000)]);
    assert_callers(report, "Counts.tidy", &[("Counts.relay", 20_000)]);
    assert_callers(report, "Counts.recover", &[("Counts.failing", 4000)]);
    assert_callers(report, "Counts.locked", &[("Counts$Worker.run", 3000)]);
    assert_callers(report, "Counts$Worker.<init>", &[("Counts.work", 3)]);
    assert_callers(report, "Counts.𝒳", &[("Counts.work", 1)]);
    assert_eq!(report.number(lambda, "calls"), 100);

    if report.json["source"] == "weave" {
        let throws =
            ["Counts.divide", "Counts.relay", "Counts.failing"].map(|method| report.number(method, "throws"));
        assert_eq!(throws, [4000, 4000, 0]);
    } else {
        assert!(report.method("Counts.divide")["throws"].is_null());
    }
    let worker = report.thread("a worker with a long name, number 2");
    assert_eq!((&worker["alive"], &worker["daemon"]), (&false.into(), &false.into()));
}

fn assert_described(report: &Report) {
    let line =
        include_str!("../java/8/Counts.java").lines().position(|line| line.contains("int pair(")).unwrap()
            + 1;
    let pair = report.method("Counts.pair");
    assert_eq!((&pair["source_file"], &pair["line"]), (&"Counts.java".into(), &line.into()));
    assert_contains(pair["loader"].as_str().unwrap(), "AppClassLoader");
}

fn launch(options: &[&str], java: &std::process::Command) -> Result<Report> {
    let mut tracer = Tracer::launch(options, java)?;
    tracer.0.send_line()?;
    tracer.finish()
}

fn weaving_a_warm_jvm(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(&mut counts(jdk, &[], HOT))?;
    jvm.play()?;
    let untraced = jvm.0.facts();
    // A second run starts from nothing.
    for _ in 0..2 {
        let report = jvm.trace(&["--trace", "Counts*", "--budget", "off"])?;
        assert_counts(&report, HOT);
        assert_described(&report);
        assert_callers(&report, "Counts.work", &[("Script.run", 1)]);
        assert_eq!(
            report.json["lost"].as_object().unwrap().keys().find(|reason| reason.contains("calls")),
            None
        );
        assert_eq!(report.thread("main")["group"], "main");
        assert_eq!(jvm.0.facts(), untraced);
    }
    jvm.finish().map(drop)
}

fn weaving_a_started_jvm(jdk: &Jdk) -> Result<()> {
    let report = launch(&["--trace", "Counts*"], &counts(jdk, &["-Xcheck:jni"], HOT))?;
    assert_counts(&report, HOT);
    assert_callers(&report, "Counts.work", &[("Counts.main", 1)]);
    assert_callers(&report, "Counts.main", &[("", 1)]);
    // JDK 8's own launcher gets a warning.
    let mut untraced = Running::spawn(&mut counts(jdk, &["-Xcheck:jni"], HOT))?;
    untraced.send_line()?;
    untraced.finish()?;
    assert_eq!(report.output.split_once('\n').unwrap().1, untraced.text());
    Ok(())
}

fn both_sources_agree(jdk: &Jdk) -> Result<()> {
    let java = counts(jdk, &[METHOD_PROBES], COLD);
    if !jdk.has_usdt_notes() {
        let mut refused =
            Running::spawn(Tracer::command(&["--"]).arg(java.get_program()).args(java.get_args()))?;
        assert!(!refused.finish()?.success());
        // Newer JDKs refuse the flag themselves.
        assert!(
            ["without USDT probes", "DTraceMethodProbes"].iter().any(|cause| refused.text().contains(cause)),
            "{}",
            refused.text()
        );
        return Ok(());
    }
    let (probed, woven) = (launch(&[], &java)?, launch(&["--trace", "Counts*"], &counts(jdk, &[], COLD))?);
    assert_eq!(probed.json["source"], "usdt");
    assert_counts(&probed, COLD);
    assert_described(&probed);
    assert_eq!(probed.lost("repaired_missing_returns"), 0);
    for method in woven.traced() {
        let [class, name, descriptor] =
            ["class", "name", "descriptor"].map(|field| method[field].as_str().unwrap());
        assert_eq!(probed.method(&format!("{class}.{name}{descriptor}"))["calls"], method["calls"], "{name}");
    }
    Ok(())
}

fn probes_on_a_running_jvm(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(&mut counts(jdk, &["-XX:+ExtendedDTraceProbes"], COLD))?;
    let report = jvm.trace(&[])?;
    assert_counts(&report, COLD);
    assert_described(&report);
    assert!(report.lost("calls_before_tracing") > 0);
    jvm.finish().map(drop)
}

fn probes_without_the_helper(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(&mut counts(
        jdk,
        &[METHOD_PROBES, "-XX:+DisableAttachMechanism", "-XX:-TieredCompilation"],
        COLD,
    ))?;
    let report = jvm.trace(&[])?;
    assert_counts(&report, COLD);
    assert!(report.method("Counts.pair")["line"].is_null());
    assert_contains(&report.text, "DisableAttachMechanism");
    jvm.finish().map(drop)
}

fn probes_repair_what_c1_drops(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(&mut counts(jdk, &[METHOD_PROBES, "-XX:TieredStopAtLevel=1", "-Xbatch"], COLD))?;
    jvm.play()?;
    let report = jvm.trace(&[])?;
    assert_eq!(report.number("Counts.divide", "calls"), 20_000);
    assert_callers(&report, "Counts.recover", &[("Counts.failing", 4000)]);
    assert_eq!(report.lost("repaired_missing_returns"), 4000);
    let divide = &report.method("Counts.divide")["id"];
    assert!(
        report
            .list("edges")
            .iter()
            .filter(|edge| edge["caller"] == *divide)
            .all(|edge| edge["exact"] == false)
    );
    jvm.finish().map(drop)
}

fn constructors_and_overflow(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Throws"))?;
    let report = jvm.trace(&["--trace", "Throws$*"])?;
    let (outer, derived, quarter) = ("Throws$Calls.outer", "Throws$Derived.<init>", 10_000);
    let throws = |method: &str| report.number(method, "throws");

    // A quarter each fail before, inside and after super(...).
    assert_callers(&report, &format!("{derived}(J)V"), &[(outer, 4 * quarter)]);
    assert_callers(&report, &format!("{derived}(I)V"), &[(derived, 4 * quarter)]);
    assert_callers(&report, "Throws$Base.<init>", &[(derived, 3 * quarter), (outer, 4 * quarter)]);
    assert_eq!([throws(&format!("{derived}(J)V")), throws(&format!("{derived}(I)V"))], [3 * quarter; 2]);
    assert_eq!(throws("Throws$Base.<init>"), quarter);

    // An untraced super(...) throws, or calls back.
    assert_callers(&report, "Throws$Sized.<init>", &[(outer, 4 * quarter)]);
    assert_eq!(throws("Throws$Sized.<init>"), 3 * quarter);
    assert_callers(&report, "Throws$Filled.<init>", &[(outer, 2 * quarter)]);
    assert_callers(&report, "Throws$Calls.hashCode", &[("Throws$Filled.<init>", 2 * quarter)]);
    assert_eq!(throws("Throws$Filled.<init>"), 0);

    assert_callers(&report, "Throws$Calls.after", &[(outer, 3 * quarter + 1)]);
    assert_eq!(throws("Throws$Calls.overflow"), report.number("Throws$Calls.overflow", "calls"));
    assert_eq!(throws(outer), 0);
    jvm.finish().map(drop)
}

fn edges_outlast_the_room_for_paths(jdk: &Jdk) -> Result<()> {
    let woven = launch(&["--trace", "Counts*", "--max-contexts", "400"], &counts(jdk, &[], HOT))?;
    assert_counts(&woven, HOT);
    assert!(woven.lost("calls_without_path") > 4000 && woven.lost("uncounted_calls") == 0, "{}", woven.text);
    Ok(())
}

fn a_large_pool_has_room(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Crowd"))?;
    let report = jvm.trace(&["--trace", "Crowd*"])?;
    assert_eq!([report.number("Crowd.left", "calls"), report.lost("calls_without_path")], [100 * 2047, 0]);
    jvm.finish().map(drop)
}

fn counting_starts_at_one_moment(jdk: &Jdk) -> Result<()> {
    let mut jvm = Running::spawn(jdk.java().args(["Sql", "600"]))?;
    jvm.next_line()?;
    let report =
        Tracer::attach(jvm.pid(), &["--trace", "Sql,org.h2.jdbc,org.h2.command", "-d", "1s"])?.finish()?;
    let calls = ["Sql.transaction", "org.h2.jdbc.JdbcResultSet.next", "org.h2.command.Command.executeQuery"]
        .map(|method| report.number(method, "calls"));
    assert!(calls[0] > 0 && calls.iter().all(|other| other.abs_diff(calls[0]) <= 1), "{calls:?}");
    Ok(())
}

fn counted_plus_lost_is_the_total(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(&mut counts(jdk, &[], COLD))?;
    let report = jvm.trace(&["--trace", "Counts*", "--max-contexts", "16"])?;
    let counted: u64 = report.traced().map(|method| method["calls"].as_u64().unwrap()).sum();
    let workers = 3 * (2 + 2 * 1000);
    let hot_loop = 1 + COLD / 4 * (3 + 3);
    let recursion = (2 * 987 - 1) + 101 + 5001;
    let failing = 1 + 3 * 20_000 + 4000;
    assert_eq!(
        counted + report.lost("uncounted_calls"),
        1 + workers + hot_loop + recursion + failing + 201 + 1
    );
    assert!(report.traced().all(|method| method["partial"] == true));
    jvm.finish().map(drop)
}

fn one_class_in_unloaded_loaders(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Loaders"))?;
    let report = jvm.trace(&["--trace", "Loaders$Plugin"])?;
    let mut calls: Vec<_> =
        report.methods("Loaders$Plugin.step").iter().map(|step| step["calls"].as_u64().unwrap()).collect();
    calls.sort();
    assert_eq!(calls, [10, 20, 30]);
    assert_eq!(jvm.finish()?.into_values().collect::<Vec<_>>(), ["true"; 3]);
    Ok(())
}

fn untraced_callers_and_callees(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(&mut counts(jdk, &[], 20 * HOT))?;
    let report =
        jvm.trace(&["--trace", "Counts.tidy,Counts.recover,Counts.odd,Counts.loop,Counts.lambda*"])?;
    assert_callers(&report, "Counts.loop", &[("Counts.work", 1)]);
    assert_callers(&report, "Counts.lambda$lambdas$0", &[("Counts.lambdas", 100)]);
    assert_callers(&report, "Counts.odd", &[("Counts.even", 1), ("Counts.odd", 49)]);
    assert!(report.edges_to("Counts.loop").all(|edge| edge["exact"] == true));
    assert!(report.method("Counts.work")["calls"].is_null());

    // Too frequent to walk them all.
    let callers = report.callers("Counts.tidy");
    assert!(
        callers["Counts.relay"] >= 2000 && callers.len() == 2 && callers.values().sum::<u64>() == 20_000,
        "{callers:?}"
    );
    assert!(report.edges_to("Counts.tidy").all(|edge| edge["exact"] == false));

    let below = report.number("Counts.pair", "total_cpu_ns");
    assert!(
        report.method("Counts.pair")["calls"].is_null()
            && below > 0
            && below < report.number("Counts.loop", "total_cpu_ns")
    );
    jvm.finish().map(drop)
}

fn virtual_threads(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Virtual"))?;
    // Far too little room for a tree each.
    let report = jvm.trace(&["--trace", "Virtual", "--exclude", "*.lambda*", "--max-contexts", "8000"])?;
    assert_eq!(report.number("Virtual.task", "calls"), 20_000);
    for step in ["Virtual.before", "Virtual.pause", "Virtual.after"] {
        assert_callers(&report, step, &[("Virtual.task", 20_000)]);
    }
    assert_eq!(report.lost("calls_without_path"), 0);
    let (wall, cpu) =
        (report.number("Virtual.pause", "wall_ns"), report.number("Virtual.pause", "total_cpu_ns"));
    assert!(wall >= 20_000 * 4_500_000 && cpu < wall / 20, "{}", report.text);
    jvm.finish().map(drop)
}
