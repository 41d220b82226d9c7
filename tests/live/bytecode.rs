//! Unusual classes, loaders and neighbours.

use crate::{
    METHOD_PROBES, assert_callers, assert_contains, cases,
    counts::assert_counts,
    safety::{COUNTS, refusal},
};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report, Running, Tracer, jvmprobe, setup::run, workspace};
use std::{fs, process::Command};
use tempfile::TempDir;

cases! {
    unusual_classes on OLD_AND_NEW,
    isolating_loaders on OLD_AND_NEW,
    a_named_module on WITH_VIRTUAL_THREADS,
    a_security_manager on WITH_PROBES,
    unloaded_names_are_not_reused on WITH_PROBES,
    another_agent on OLD_AND_NEW,
    a_flight_recording on ONE,
    another_version_of_jvmprobe on ONE,
    frames_that_outlive_a_run on OLD_AND_NEW,
    the_first_retransformation_is_announced on ALL,
}

const EXACT: [&str; 3] = ["--budget", "off", "--trace"];

fn trace(jvm: &mut Jvm, pattern: &str) -> Result<Report> {
    jvm.trace(&[&EXACT[..], &[pattern]].concat())
}

#[track_caller]
fn assert_skipped(report: &Report, method: &str, reason: &str) {
    let skipped = report.list("skipped").iter().find(|skipped| skipped["method"] == method);
    assert_contains(
        &skipped.unwrap_or_else(|| panic!("{method} was not skipped"))["reason"].to_string(),
        reason,
    );
}

/// The calls of each method with this name, in whichever loader.
fn calls(report: &Report, method: &str) -> Vec<u64> {
    report.methods(method).iter().filter_map(|method| method["calls"].as_u64()).collect()
}

fn unusual_classes(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(["-Xverify:all", "Odd"]))?;
    let report = trace(&mut jvm, "odd.*,*Proxy*.getAsInt")?;
    for method in ["subroutine", "pastTheCompileLimit", &"long".repeat(15_000)] {
        assert_eq!(report.number(&format!("odd.Shapes.{method}"), "calls"), 10);
    }
    assert_eq!(report.traced().find(|method| method["name"] == "getAsInt").unwrap()["calls"], 10);
    assert_skipped(&report, "odd.Shapes.nearTheCompileLimit(I)I", "8,000 bytes");
    assert_skipped(&report, "odd.Shapes.nearTheSizeLimit(I)I", "64 KiB");
    assert_skipped(&report, "odd.Shapes.farBranch(I)I", "32 KiB");
    assert_skipped(&report, "odd.Full.crowded(I)I", "constant pool is full");
    assert!(calls(&report, "odd.Unverifiable.underflow").is_empty());
    assert_eq!(report.lost("unrestored_classes"), 0);
    // Six methods return 1, the subroutine adds 2 to that, and the proxy returns 5.
    assert_eq!(jvm.finish()?["sum"], (10 * (6 + 3 + 5)).to_string());
    Ok(())
}

fn isolating_loaders(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Bundles"))?;
    let report = trace(&mut jvm, "Bundles$*")?;
    // One copy was loaded before the run, and one during it.
    assert_eq!(calls(&report, "Bundles$Service.serve"), [100, 100]);
    assert_eq!(calls(&report, "Bundles$Client.optional"), [100, 100]);
    assert_skipped(&report, "Bundles$Sandboxed.run()V", "class loader");
    assert_eq!(jvm.finish()?["asked"], "Bundles$Client,Bundles$Sandboxed,Bundles$Service");
    Ok(())
}

fn a_named_module(jdk: &Jdk) -> Result<()> {
    let (folder, sources) = (TempDir::new()?, workspace().join("tests/java/module"));
    let files = ["module-info.java", "shop/Main.java"].map(|file| sources.join(file));
    run(Command::new(jdk.tool("javac")).arg("-d").arg(folder.path()).args(files))?;
    let mut java = Command::new(jdk.tool("java"));
    let mut jvm = Jvm::start(
        java.args(["--limit-modules", "shop", "-p"]).arg(folder.path()).args(["-m", "shop/shop.Main"]),
    )?;
    assert_eq!(trace(&mut jvm, "shop.*")?.number("shop.Main.price", "calls"), 100);
    jvm.finish().map(drop)
}

fn a_security_manager(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("-Djava.security.manager").args(COUNTS))?;
    // JDK 17 warns that it is deprecated.
    jvm.0.transcript.clear();
    let report = trace(&mut jvm, "Counts*,java.lang.SecurityManager")?;
    assert_counts(&report, 4000);
    assert!(
        report.traced().any(|method| method["class"] == "java.lang.SecurityManager" && method["calls"] != 0)
    );
    jvm.finish().map(drop)
}

fn unloaded_names_are_not_reused(jdk: &Jdk) -> Result<()> {
    for (flags, options) in [(&[METHOD_PROBES][..], &[][..]), (&[], &["--trace", "gone.*"])] {
        let mut jvm = Jvm::start(jdk.java().args(flags).arg("Unloading"))?;
        let report = jvm.trace(options)?;
        (1..=9).for_each(|number| assert_eq!(calls(&report, &format!("gone.N{number}.m{number}")), [number]));
        assert_eq!(jvm.finish()?["collected"], "9");
    }
    Ok(())
}

fn another_agent(jdk: &Jdk) -> Result<()> {
    let folder = TempDir::new()?;
    let [manifest, jar] = ["manifest", "rival.jar"].map(|name| folder.path().join(name));
    fs::write(&manifest, "Premain-Class: Rival\nCan-Retransform-Classes: true\n")?;
    run(Command::new(jdk.tool("jar")).arg("cfm").args([&jar, &manifest]))?;
    let mut jvm = Jvm::start(jdk.java().arg(format!("-javaagent:{}", jar.display())).arg("Rival"))?;
    let report = trace(&mut jvm, "Rival$Subject")?;
    assert_eq!(calls(&report, "Rival$Subject.mark"), [2]);
    assert!(!report.output.contains("discard"), "{}", report.output);
    assert_eq!(jvm.0.facts()["marks"], "rivalrival");
    jvm.play()?;
    assert_eq!(jvm.finish()?["marks"], "rivalrival");
    Ok(())
}

fn a_flight_recording(jdk: &Jdk) -> Result<()> {
    let folder = TempDir::new()?;
    let file = folder.path().join("flight.jfr");
    let record =
        format!("-XX:StartFlightRecording=filename={},jdk.JavaExceptionThrow#enabled=true", file.display());
    let mut jvm = Jvm::start(jdk.java().args([&record, "-XX:-OmitStackTraceInFastThrow"]).args(COUNTS))?;
    jvm.0.transcript.clear();
    // JFR has put its own code into Throwable, which must be there both during and after our run.
    assert_counts(&trace(&mut jvm, "Counts*,java.lang.Throwable")?, 4000);
    jvm.play()?;
    jvm.finish()?;
    let events =
        Command::new(jdk.tool("jfr")).args(["print", "--events", "JavaExceptionThrow"]).arg(file).output()?;
    assert_eq!(String::from_utf8(events.stdout)?.matches("\"/ by zero\"").count(), 2 * 4000);
    Ok(())
}

fn another_version_of_jvmprobe(jdk: &Jdk) -> Result<()> {
    // One letter of a message makes it another helper.
    let (folder, mut bytes, message) = (TempDir::new()?, fs::read(jvmprobe())?, b"no run is waiting");
    let at = bytes.windows(message.len()).position(|text| text == message).unwrap();
    bytes[at] = b'N';
    let [content, other] = ["content", "jvmprobe"].map(|name| folder.path().join(name));
    fs::write(&content, bytes)?;
    // A file that this process has had open for writing may still be busy in another test's child.
    run(Command::new("install").args([&content, &other]))?;

    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    let pid = jvm.0.pid();
    let options = Tracer::command(&["--trace", "Counts*", "--pid", &pid.to_string()]);
    let older = Tracer::start(Command::new(other).args(options.get_args()))?;
    assert_contains(&refusal(pid)?, "another jvmprobe");
    jvm.play()?;
    assert_counts(&older.stop()?, 4000);
    assert_counts(&trace(&mut jvm, "Counts*")?, 4000);
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    assert_eq!(maps.lines().filter(|line| line.contains(".jvmprobe-") && line.contains("r-xp")).count(), 2);
    jvm.finish().map(drop)
}

fn frames_that_outlive_a_run(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Linger"))?;
    let first = trace(&mut jvm, "Linger")?;
    assert_callers(&first, "Linger.hold", &[("Linger.visit", 2)]);
    let two_threads = 2 * first.json["duration_ns"].as_u64().unwrap();
    assert!(first.number("Linger.hold", "wall_ns") <= two_threads, "{}", first.text);

    let second = trace(&mut jvm, "Linger")?;
    assert_eq!([second.number("Linger.step", "calls"), second.number("Linger.after", "calls")], [2002, 2]);
    assert_eq!(second.callers("Linger.step")["Linger.after"], 2);
    assert!(second.traced().all(|method| method["throws"] == 0), "{}", second.text);
    assert!(second.number("Linger.forever", "total_cpu_ns") > 100_000_000, "{}", second.text);
    jvm.finish().map(drop)
}

/// The JIT's log shows whether a method that is not traced gets compiled anew.
fn the_first_retransformation_is_announced(jdk: &Jdk) -> Result<()> {
    let folder = TempDir::new()?;
    let library = folder.path().join("agent.so");
    let write_agent = || {
        let mut writer = Running::spawn(Command::new(jvmprobe()).arg("agent").arg(&library))?;
        anyhow::Ok((writer.finish()?.success(), writer.text()))
    };
    let (_, option) = write_agent()?;
    assert!(!write_agent()?.0, "a library that may be in use was overwritten");

    let only_c1 = ["-XX:+PrintCompilation", "-Xbatch", "-XX:TieredStopAtLevel=1"];
    for (flags, discards) in [(&[][..], jdk.version < 23), (&[option], false)] {
        let mut jvm = Jvm::start(jdk.java().args(flags).args(only_c1).args(COUNTS))?;
        jvm.play()?;
        // A pattern that matches nothing changes nothing.
        for (pattern, is_announced, is_discarded) in
            [("Nothing", discards, false), ("Stage.cpu", discards, discards), ("Stage.cpu", false, false)]
        {
            jvm.0.transcript.clear();
            let report = trace(&mut jvm, pattern)?;
            let is_compilation =
                |line: &String| line.contains("Counts::fibonacci (") && line.ends_with("bytes)");
            assert_eq!(report.output.contains("will discard"), is_announced, "{pattern}: {}", report.output);
            assert_eq!(
                jvm.0.transcript.iter().any(is_compilation),
                is_discarded,
                "{pattern}: {}",
                jvm.0.text()
            );
        }
    }
    Ok(())
}
