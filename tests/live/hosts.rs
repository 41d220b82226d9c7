//! Containers, other users, and hosts that grant little.

use crate::{
    METHOD_PROBES, assert_contains, cases,
    counts::assert_counts,
    safety::{COUNTS, NOBODY, refusal},
};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report, Running, Tracer, jvmprobe, setup::run};
use std::{
    fs,
    os::unix::{fs::symlink, net::UnixListener, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    time::SystemTime,
};
use tempfile::TempDir;

cases! {
    a_user_namespace_with_another_jdk on ONE,
    a_read_only_root on ONE,
    planted_links_are_not_followed on ONE,
    musl_is_refused on ONE,
    unknown_internals_are_refused on ONE,
    the_fewest_capabilities on ONE,
    list_and_doctor_change_nothing on OLD_AND_NEW,
}

const TRACE: [&str; 2] = ["--trace", "Counts*"];
const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

/// A JVM in mount and pid namespaces of its own.
struct Container {
    jvm: Jvm,
    pid: u32,
}

impl Container {
    /// `script` ends with the start of a command, which `java` completes.
    fn start(script: &str, java: &Command) -> Result<Self> {
        let mut unshare = Command::new("unshare");
        unshare.args([
            "--pid",
            "--mount",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-ec",
            &format!("{script} \"$@\""),
            "sh",
        ]);
        let jvm = Jvm::start(unshare.arg(java.get_program()).args(java.get_args()).args(COUNTS))?;
        let pid = fs::read_to_string(format!("/proc/{0}/task/{0}/children", jvm.0.pid()))?.trim().parse()?;
        Ok(Self { jvm, pid })
    }

    fn trace(&mut self, options: &[&str]) -> Result<Report> {
        let tracer = Tracer::attach(self.pid, options)?;
        self.jvm.play()?;
        tracer.stop()
    }

    fn tmp(&self) -> PathBuf {
        format!("/proc/{}/root/tmp", self.pid).into()
    }

    /// What is in its /tmp, apart from the JVM's own files.
    fn litter(&self) -> Result<Vec<String>> {
        let names = fs::read_dir(self.tmp())?.flatten().flat_map(|entry| entry.file_name().into_string());
        Ok(names.filter(|name| name != ".java_pid1" && !name.starts_with("hsperfdata")).collect())
    }

    fn assert_sampled(&mut self) -> Result<()> {
        assert!(
            self.trace(&["--rate", "5000"])?.list("methods").iter().any(|method| method["class"] == "Counts")
        );
        Ok(())
    }
}

/// A copy of the classes that any user can read.
fn public_classes() -> Result<TempDir> {
    let classes = TempDir::new()?;
    Jdk::copy_classes(classes.path()).map(|()| classes)
}

fn java(jdk: &Jdk, classes: &Path) -> Command {
    let mut java = Command::new(jdk.tool("java"));
    java.arg("-cp").arg(classes);
    java
}

/// The start of a script that gives a container a /tmp of its own, and the classes in /mnt.
fn private_tmp(classes: &TempDir) -> String {
    format!("mount --bind {} /mnt; mount -t tmpfs none /tmp", classes.path().display())
}

fn a_user_namespace_with_another_jdk(jdk: &Jdk) -> Result<()> {
    let (classes, other) = (public_classes()?, Jdk::find(21)?);
    let script = format!(
        "mount --bind {} {}; {}; exec {AS_NOBODY} --pdeathsig KILL unshare --map-root-user",
        other.home.display(),
        jdk.home.display(),
        private_tmp(&classes)
    );
    let mut container = Container::start(&script, &java(jdk, "/mnt".as_ref()))?;
    let report = container.trace(&TRACE)?;
    assert_counts(&report, 4000);
    assert!(report.json["jvm"]["version"].as_str().unwrap().starts_with("21."));
    container.assert_sampled()?;
    assert_eq!(container.litter()?, [""; 0]);
    container.jvm.finish().map(drop)
}

fn a_read_only_root(jdk: &Jdk) -> Result<()> {
    let classes = public_classes()?;
    let start = |tmp: &str| {
        let read_only = "mount -o remount,bind,ro /; mount -t tmpfs -o ro none /dev/shm; mount -t tmpfs -o ro none /var/tmp";
        let script = format!("{}; mount -o remount,{tmp} /tmp; {read_only}; exec", private_tmp(&classes));
        Container::start(&script, &java(jdk, "/mnt".as_ref()))
    };
    let mut container = start("rw")?;
    // What a run that was killed while it attached has left.
    fs::File::create(container.tmp().join(".jvmprobe-0-0.so"))?.set_modified(SystemTime::UNIX_EPOCH)?;
    assert_counts(&container.trace(&TRACE)?, 4000);
    assert_eq!(container.litter()?, [""; 0]);
    container.jvm.finish()?;

    for (tmp, cause) in [("ro", "no writable /tmp"), ("noexec", "mount one writable and exec")] {
        let mut container = start(tmp)?;
        assert_contains(&refusal(container.pid)?, cause);
        container.assert_sampled()?;
        assert_eq!(container.litter()?, [""; 0]);
        container.jvm.finish()?;
    }
    Ok(())
}

fn planted_links_are_not_followed(jdk: &Jdk) -> Result<()> {
    // The JVM has a /tmp of its own, so these paths lead somewhere only for a loader that leaves its root.
    let (classes, ours) = (public_classes()?, TempDir::new()?);
    let listener = UnixListener::bind(ours.path().join("socket"))?;
    listener.set_nonblocking(true)?;
    run(Command::new("chmod").args(["-R", "a+rwx"]).arg(ours.path()))?;
    let script = format!("{}; exec {AS_NOBODY} --pdeathsig KILL", private_tmp(&classes));
    let mut container = Container::start(&script, &java(jdk, "/mnt".as_ref()))?;
    for (link, to) in [(".attach_pid1", "created"), (".java_pid1", "socket")] {
        symlink(ours.path().join(to), container.tmp().join(link))?;
        std::os::unix::fs::lchown(container.tmp().join(link), Some(NOBODY), Some(NOBODY))?;
    }
    assert_counts(&container.trace(&TRACE)?, 4000);
    assert!(listener.accept().is_err() && !ours.path().join("created").exists());
    container.jvm.finish().map(drop)
}

/// Debian has no JDK for musl, so a library with the name of musl's loader stands in.
fn musl_is_refused(jdk: &Jdk) -> Result<()> {
    let folder = TempDir::new()?;
    let musl = folder.path().join("ld-musl-x86_64.so.1");
    fs::copy("/usr/lib/x86_64-linux-gnu/libanl.so.1", &musl)?;
    let mut jvm = Jvm::start(jdk.java().env("LD_PRELOAD", musl).args(COUNTS))?;
    assert_contains(&refusal(jvm.0.pid())?, "uses musl");
    assert_untouched(jvm.0.pid())?;
    jvm.play()?;
    jvm.finish().map(drop)
}

/// Neither the helper nor the attach listener has been started.
fn assert_untouched(pid: u32) -> Result<()> {
    assert!(!fs::read_to_string(format!("/proc/{pid}/maps"))?.contains("jvmprobe-"));
    let sockets = fs::read_to_string(format!("/proc/{pid}/net/unix"))?;
    assert!(!sockets.contains(&format!("/.java_pid{pid}.tmp")));
    Ok(())
}

/// A JDK that calls a field of its code cache something else.
fn unknown_internals_are_refused(jdk: &Jdk) -> Result<()> {
    let (folder, mut bytes, field) = (TempDir::new()?, fs::read(jdk.libjvm())?, b"_segmap\0");
    let at = bytes.windows(field.len()).position(|text| text == field).unwrap();
    bytes[at + 1] = b'S';
    let library = folder.path().join("libjvm.so");
    fs::write(&library, bytes)?;
    let script = format!(
        "mount --bind {} {}; mount -t tmpfs none /tmp; exec",
        library.display(),
        jdk.libjvm().display()
    );
    let mut container = Container::start(&script, jdk.java().arg(METHOD_PROBES))?;
    assert_contains(&refusal(container.pid)?, "does not know the stack frames");
    let (status, text) = outcome(&["doctor", "--pid", &container.pid.to_string()])?;
    assert_eq!(status, Some(1));
    assert_contains(&text, "no callers and CPU by sampling");
    assert_contains(&text, "yes exact counts of every method");
    assert_counts(&container.trace(&[])?, 4000);
    container.jvm.finish().map(drop)
}

fn the_fewest_capabilities(jdk: &Jdk) -> Result<()> {
    const OWN: &[&str] = &["bpf", "perfmon", "checkpoint_restore"];
    const OTHERS: &[&str] = &["sys_ptrace", "dac_read_search", "setuid", "setgid"];
    let files = public_classes()?;
    run(Command::new("install").arg(jvmprobe()).arg(files.path()))?;
    let tracer = |capabilities: &[&str], jvm: &Jvm, options: &[&str]| {
        let list = format!("+{}", capabilities.join(",+"));
        let script =
            format!("chown 65534 . && exec {AS_NOBODY} --inh-caps {list} --ambient-caps {list} \"$@\"");
        let mut command = Command::new("sh");
        command.args(["-c", &script, "sh"]).arg(files.path().join("jvmprobe"));
        command.args(Tracer::command(options).get_args()).args(["--pid", &jvm.0.pid().to_string()]);
        command
    };
    for (user, needed) in [(NOBODY, OWN.to_vec()), (NOBODY - 1, [OWN, OTHERS].concat())] {
        let start =
            |flags: &[&str]| Jvm::start(java(jdk, files.path()).uid(user).gid(user).args(flags).args(COUNTS));
        for (flags, options) in [(&[][..], &["--rate", "5000"][..]), (&[], &TRACE), (&[METHOD_PROBES], &[])] {
            let mut jvm = start(flags)?;
            let running = Tracer::start(&mut tracer(&needed, &jvm, options))?;
            jvm.play()?;
            match running.stop()? {
                report if report.json["source"] == "sample" => {
                    assert!(report.text.contains("Counts."), "{}", report.text)
                }
                report => assert_counts(&report, 4000),
            }
            jvm.finish()?;
        }
        let jvm = start(&[])?;
        for left_out in &needed {
            let rest: Vec<_> = needed.iter().copied().filter(|other| other != left_out).collect();
            let mut refused = Running::spawn(tracer(&rest, &jvm, &TRACE).args(["-d", "1s"]))?;
            assert_eq!(refused.finish()?.code(), Some(1), "{left_out}: {}", refused.text());
            assert_contains(&refused.text(), &format!("add CAP_{}", left_out.to_uppercase()));
        }
        jvm.finish()?;
    }
    Ok(())
}

pub fn outcome(arguments: &[&str]) -> Result<(Option<i32>, String)> {
    let mut running = Running::spawn(Command::new(jvmprobe()).args(arguments))?;
    Ok((running.finish()?.code(), running.text()))
}

fn list_and_doctor_change_nothing(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("-Dpassword=secret").args(COUNTS))?;
    let container =
        Container::start("mount -t tmpfs none /tmp; exec", jdk.java().arg("-XX:+DisableAttachMechanism"))?;
    let (pid, contained) = (jvm.0.pid().to_string(), container.pid.to_string());

    let (status, list) = outcome(&["list"])?;
    assert_eq!(status, Some(0));
    for (pid, is_contained) in [(&pid, false), (&contained, true)] {
        let row: Vec<_> = list
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .find(|row| row[0] == pid)
            .unwrap();
        assert!(row[2].trim_start_matches("1.").starts_with(&jdk.version.to_string()), "{row:?}");
        assert_eq!((row[1], row[4] != "-", &row[5..]), ("root", is_contained, &["Counts"][..]));
    }

    let (status, text) = outcome(&["doctor", "--pid", &pid])?;
    assert_eq!(status, Some(0), "{text}");
    assert_contains(&text, "yes exact counts with --trace");
    assert_contains(
        &text,
        if jdk.has_usdt_notes() { "yes HotSpot's USDT probes" } else { "built without them" },
    );
    assert_eq!(text.contains("discard"), jdk.version < 23, "{text}");
    let (status, text) = outcome(&["doctor", "--pid", &contained])?;
    assert_eq!(status, Some(0), "{text}");
    assert_contains(&text, "no exact counts with --trace: it was started with -XX:+DisableAttachMechanism");

    // Nor does the default run load anything, so it creates no JVMTI environment.
    jvm.trace(&[])?;
    assert_untouched(jvm.0.pid())?;
    container.jvm.finish()?;
    jvm.finish().map(drop)
}
