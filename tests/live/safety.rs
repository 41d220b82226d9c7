//! The JVM is left as it was found.

use crate::{assert_callers, assert_contains, cases, counts::assert_counts};
use anyhow::Result;
use jvmprobe_tests::{H2_JAR, Jdk, Jvm, Running, Tracer};
use rustix::process::Signal;
use std::{fs, os::unix::process::CommandExt, process::Command};
use tempfile::TempDir;

cases! {
    every_method_verifies on ALL,
    the_bytecode_comes_back on ALL,
    repeated_runs_leave_nothing on OLD_AND_NEW,
    a_second_jvmprobe_is_turned_away on ONE,
    a_jvm_of_another_user on ONE,
    a_jvm_in_its_own_namespaces on OLD_AND_NEW,
    what_cannot_be_attached_gets_no_signal on OLD_AND_NEW,
}

pub const NOBODY: u32 = 65_534;
pub const LOG_COMPILATION: [&str; 2] = ["-XX:+PrintCompilation", "-Xbatch"];
pub const COUNTS: [&str; 3] = ["-Xss4m", "Counts", "4000"];

fn every_method_verifies(jdk: &Jdk) -> Result<()> {
    let java = || {
        let mut java = jdk.java();
        java.args(["-Xverify:all", "Everything", H2_JAR]);
        java
    };
    let mut untraced = Jvm::start(&mut java())?;
    untraced.play()?;
    let mut jvm = Jvm::start(&mut java())?;
    let report = jvm.trace(&["--trace", "*", "--max-contexts", "2000000"])?;
    let facts = jvm.finish()?;
    assert_eq!(facts, untraced.finish()?);
    assert_eq!(facts["rejected"], "[]");

    assert!(report.json["woven_methods"].as_u64().unwrap() > 10 * facts["linked"].parse::<u64>()? / 2);
    assert_eq!(report.number("Everything.classes", "calls"), if jdk.version == 8 { 1 } else { 2 });
    if jdk.version > 8 {
        assert_callers(
            &report,
            "org.h2.jdbc.JdbcPreparedStatement.executeQuery()Ljava/sql/ResultSet;",
            &[("Sql.transaction", 200)],
        );
    }
    let reason = |name: &str| {
        report.list("skipped").iter().find(|skipped| skipped["method"] == name).unwrap()["reason"].to_string()
    };
    assert_contains(&reason("java.lang.Math.min(II)I"), "JIT replaces it");
    assert_contains(&reason("java.lang.System.nanoTime()J"), "native");
    for skipped in report.list("skipped") {
        let expected = ["JIT replaces it", "native", "empty finalizer", "virtual threads", "8,000 bytes"];
        assert!(
            expected.iter().any(|reason| skipped["reason"].as_str().unwrap().contains(reason)),
            "{skipped}"
        );
    }
    assert_eq!((report.lost("unrestored_classes"), report.list("notes")), (0, &[][..]));
    Ok(())
}

/// The JIT's log gives the size of each method that it compiles.
pub fn compiled_size(jvm: &mut Jvm) -> String {
    jvm.play().unwrap();
    let is_it = |line: &&String| line.contains("Counts::fibonacci (") && line.ends_with("bytes)");
    jvm.0.transcript.iter().rfind(is_it).unwrap().rsplit('(').next().unwrap().to_owned()
}

fn the_bytecode_comes_back(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(LOG_COMPILATION).args(COUNTS))?;
    let original = compiled_size(&mut jvm);
    for signal in [Signal::TERM, Signal::KILL] {
        let mut tracer = Tracer::attach(jvm.0.pid(), &["--trace", "Counts"])?;
        assert_ne!(compiled_size(&mut jvm), original);
        tracer.0.signal(signal)?;
        tracer.0.finish()?;
        jvm.wait_until_restored()?;
        assert_eq!(compiled_size(&mut jvm), original);
    }
    Ok(())
}

fn repeated_runs_leave_nothing(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    let pid = jvm.0.pid();
    let mut footprints = vec![];
    for _ in 0..4 {
        assert_counts(&jvm.trace(&["--trace", "Counts*"])?, 4000);
        jvm.wait_until_restored()?;
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        assert!(!maps.contains("bpf"));
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?
            .flatten()
            .filter_map(|entry| fs::read_link(entry.path()).ok());
        // Others come and go, as the JVM reads its cgroup's limits.
        let kept = descriptors.filter(|file| !file.is_absolute()).count();
        footprints.push((maps.matches(".jvmprobe-").count(), kept));
    }
    assert!(footprints.iter().all(|footprint| *footprint == footprints[0]), "{footprints:?}");
    jvm.finish().map(drop)
}

pub fn refusal(pid: u32) -> Result<String> {
    let mut tracer =
        Running::spawn(&mut Tracer::command(&["--pid", &pid.to_string(), "--trace", "*", "-d", "1s"]))?;
    assert_eq!(tracer.finish()?.code(), Some(1), "{}", tracer.text());
    assert_eq!(tracer.transcript.len(), 1, "{}", tracer.text());
    assert!(fs::read_dir(&tracer.folder)?.next().is_none(), "a failed run left a report file");
    Ok(tracer.text())
}

fn a_second_jvmprobe_is_turned_away(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    let first = Tracer::attach(jvm.0.pid(), &["--trace", "Counts*"])?;
    assert_contains(&refusal(jvm.0.pid())?, "another jvmprobe");
    jvm.play()?;
    assert_counts(&first.stop()?, 4000);
    jvm.finish().map(drop)
}

fn a_jvm_of_another_user(jdk: &Jdk) -> Result<()> {
    let classes = TempDir::new()?;
    Jdk::copy_classes(classes.path())?;
    let mut java = Command::new(jdk.tool("java"));
    let mut jvm = Jvm::start(java.uid(NOBODY).gid(NOBODY).arg("-cp").arg(classes.path()).args(COUNTS))?;
    assert_counts(&jvm.trace(&["--trace", "Counts*"])?, 4000);
    jvm.finish().map(drop)
}

fn a_jvm_in_its_own_namespaces(jdk: &Jdk) -> Result<()> {
    let java = jdk.java();
    let mut unshare = Command::new("unshare");
    let script =
        r#"mount -t tmpfs -o noexec none /tmp && mount -t tmpfs none /dev/shm && umask 077 && exec "$@""#;
    unshare.args(["--pid", "--mount", "--net", "--kill-child", "--mount-proc", "sh", "-c", script, "sh"]);
    let mut jvm = Jvm::start(unshare.arg(java.get_program()).args(java.get_args()).args(COUNTS))?;
    let pid: u32 = fs::read_to_string(format!("/proc/{0}/task/{0}/children", jvm.0.pid()))?.trim().parse()?;

    let tracer = Tracer::attach(pid, &["--trace", "Counts*"])?;
    jvm.play()?;
    let report = tracer.stop()?;
    assert_counts(&report, 4000);
    let sampled = Tracer::attach(pid, &["--rate", "5000"])?;
    jvm.play()?;
    assert!(
        sampled
            .stop()?
            .list("methods")
            .iter()
            .any(|method| method["class"] == "libjvm.so" && method["name"] != "[unknown]")
    );
    assert!(fs::exists(format!("/proc/{pid}/task/{}", report.thread("main")["tid"]))?);
    for folder in ["tmp", "dev/shm"] {
        for entry in fs::read_dir(format!("/proc/{pid}/root/{folder}"))? {
            let name = entry?.file_name().into_string().unwrap();
            assert!(name == ".java_pid1" || name.starts_with("hsperfdata"), "{name} was left in /{folder}");
        }
    }
    jvm.finish().map(drop)
}

fn what_cannot_be_attached_gets_no_signal(jdk: &Jdk) -> Result<()> {
    let mut cat = Running::spawn(&mut Command::new("cat"))?;
    assert_contains(&refusal(cat.pid())?, "not a HotSpot JVM");
    assert!(cat.finish()?.success());

    let mut cases =
        vec![("-XX:+DisableAttachMechanism", "DisableAttachMechanism"), ("-Xrs", "no SIGQUIT handler")];
    if jdk.version > 8 {
        cases.push(("-XX:-EnableDynamicAgentLoading", "EnableDynamicAgentLoading"));
    }
    for (flag, cause) in cases {
        let mut jvm = Jvm::start(jdk.java().arg(flag).args(COUNTS))?;
        // With -Xrs the JVM opens its socket at once; this is a cleaner of /tmp at work.
        let _ = fs::remove_file(format!("/tmp/.java_pid{}", jvm.0.pid()));
        assert_contains(&refusal(jvm.0.pid())?, cause);
        jvm.play()?;
        jvm.finish()?;
    }

    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    jvm.trace(&["--trace", "Counts"])?;
    fs::remove_file(format!("/tmp/.java_pid{}", jvm.0.pid()))?;
    assert_counts(&jvm.trace(&["--trace", "Counts*"])?, 4000);
    jvm.finish().map(drop)
}
