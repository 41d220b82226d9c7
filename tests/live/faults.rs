//! Either side fails, and the other lives.

use crate::{
    assert_contains, cases,
    counts::assert_counts,
    safety::{COUNTS, LOG_COMPILATION, compiled_size, refusal},
};
use anyhow::Result;
use jvmprobe_tests::{Jdk, Jvm, Report, Running, Tracer, setup::run};
use rustix::{
    net::{SendFlags, send},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, Signal, pidfd_getfd, pidfd_open, prlimit},
};
use std::{collections::BTreeSet, fs, os::unix::fs::FileExt, process::Command};

cases! {
    a_stopped_loader_is_given_up_on on ONE,
    a_silent_loader_is_given_up_on on ONE,
    a_panic_in_the_helper on ONE,
    a_scribbled_map on ONE,
    nonsense_from_the_jvm on ONE,
    a_failed_load_is_noticed on WITH_VIRTUAL_THREADS,
    a_newborn_or_stopped_jvm_gets_no_signal on OLD_AND_NEW,
}

const TRACE: [&str; 4] = ["--trace", "Counts*", "--budget", "off"];

/// Each round of `Loaders` loads this class anew, so a thread of the JVM has to wait for the loader.
const PLUGIN: [&str; 2] = ["--trace", "Loaders$Plugin"];

fn pid(process: &Running) -> Pid {
    Pid::from_raw(process.pid() as i32).unwrap()
}

fn limit(process: &Running, resource: Resource, value: u64) -> Result<Rlimit> {
    let maximum = rustix::process::getrlimit(resource).maximum;
    Ok(prlimit(Some(pid(process)), resource, Rlimit { current: Some(value), maximum })?)
}

fn assert_cut_short(report: &Report) {
    assert_contains(&report.text, "Counting stopped early");
    assert!(report.traced().all(|method| method["partial"] == true), "{}", report.text);
}

fn a_stopped_loader_is_given_up_on(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().arg("Loaders"))?;
    let tracer = Tracer::attach(jvm.0.pid(), &PLUGIN)?;
    tracer.0.signal(Signal::STOP)?;
    jvm.play()?;
    jvm.wait_until_restored()?;
    tracer.0.signal(Signal::CONT)?;
    assert_cut_short(&tracer.finish()?);
    assert_eq!(jvm.trace(&PLUGIN)?.methods("Loaders$Plugin.step").len(), 3);
    jvm.finish().map(drop)
}

fn a_silent_loader_is_given_up_on(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(LOG_COMPILATION).args(COUNTS))?;
    let original = compiled_size(&mut jvm);
    let tracer = Tracer::attach(jvm.0.pid(), &TRACE)?;
    tracer.0.signal(Signal::STOP)?;
    assert_ne!(compiled_size(&mut jvm), original);
    jvm.wait_until_restored()?;
    assert_eq!(compiled_size(&mut jvm), original);
    Ok(())
}

fn a_panic_in_the_helper(jdk: &Jdk) -> Result<()> {
    let start = |place| Jvm::start(jdk.java().env("JVMPROBE_PANIC_AT", place).arg("Loaders"));
    let mut jvm = start("attach")?;
    assert_contains(&refusal(jvm.0.pid())?, "lost contact with the helper");
    jvm.play()?;
    let untraced = jvm.finish()?;

    // The first panics on the application's thread, as it loads the class, and the second on the helper's own.
    for place in ["class", "command"] {
        let mut jvm = start(place)?;
        let tracer = Tracer::attach(jvm.0.pid(), &PLUGIN)?;
        jvm.play()?;
        assert_cut_short(&tracer.finish()?);
        jvm.wait_until_restored()?;
        jvm.play()?;
        assert_eq!(jvm.finish()?, untraced);
    }
    Ok(())
}

/// Traces a round, lets `spoil` act for the JVM, and expects a report from a loader with little memory.
fn survive(jvm: &mut Jvm, spoil: impl FnOnce(&Running) -> Result<()>) -> Result<()> {
    let tracer = Tracer::attach(jvm.0.pid(), &[&TRACE[..], &["--max-contexts", "20000"]].concat())?;
    limit(&tracer.0, Resource::Data, 512 << 20)?;
    jvm.play()?;
    spoil(&jvm.0)?;
    let report = tracer.stop()?;
    assert!(!report.output.contains("panicked"), "{}", report.output);
    jvm.wait_until_restored()
}

fn a_scribbled_map(jdk: &Jdk) -> Result<()> {
    // Anything at all; then words that pass for node ids, keys and kinds, and so make loops.
    let kinds: [fn(&mut fastrand::Rng) -> u32; 4] = [
        |random| random.u32(..),
        |_| u32::MAX,
        |random| 64 * random.u32(..200),
        |random| [64 * random.u32(..5000), random.u32(..6), random.u32(..30), u32::MAX][random.usize(..4)],
    ];
    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    let mut random = fastrand::Rng::with_seed(1);
    for (word, one_in) in kinds.into_iter().flat_map(|word| [(word, 1), (word, 50)]) {
        survive(&mut jvm, |jvm| {
            let memory =
                fs::File::options().read(true).write(true).open(format!("/proc/{}/mem", jvm.pid()))?;
            let maps = fs::read_to_string(format!("/proc/{}/maps", jvm.pid()))?;
            let shared: Vec<_> =
                maps.lines().filter(|line| line.contains("bpf-map") && line.contains("rw-s")).collect();
            assert!(shared.len() >= 3, "{maps}");
            for line in shared {
                let mut bounds = line.split(['-', ' ']).flat_map(|bound| u64::from_str_radix(bound, 16));
                let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
                let mut bytes = vec![0; (end - start) as usize];
                memory.read_exact_at(&mut bytes, start)?;
                for old in bytes.chunks_mut(4) {
                    if random.u32(..one_in) == 0 {
                        old.copy_from_slice(&word(&mut random).to_le_bytes());
                    }
                }
                memory.write_all_at(&bytes, start)?;
            }
            Ok(())
        })?;
    }
    assert_counts(&jvm.trace(&TRACE)?, 4000);
    jvm.finish().map(drop)
}

/// The open descriptors whose target starts so.
fn descriptors(process: &Running, kind: &str) -> Result<BTreeSet<i32>> {
    let entries = fs::read_dir(format!("/proc/{}/fd", process.pid()))?.flatten();
    let is_of_kind = |entry: &fs::DirEntry| {
        fs::read_link(entry.path()).is_ok_and(|to| to.to_string_lossy().starts_with(kind))
    };
    Ok(entries.filter(is_of_kind).flat_map(|entry| entry.file_name().to_string_lossy().parse()).collect())
}

fn nonsense_from_the_jvm(jdk: &Jdk) -> Result<()> {
    let framed = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    let huge_count = [0, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<_> = (0..4000).map(|_| random.u8(..)).collect();
    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    // The last is well formed, but answers the wrong question.
    for message in [vec![0xff; 4], framed(&huge_count), framed(&noise), framed(&[0; 64]).repeat(20)] {
        survive(&mut jvm, |jvm| {
            let process = pidfd_open(pid(jvm), PidfdFlags::empty())?;
            let sockets = descriptors(jvm, "socket:")?;
            let sockets: Vec<_> = sockets
                .iter()
                .flat_map(|&socket| pidfd_getfd(&process, socket, PidfdGetfdFlags::empty()))
                .collect();
            assert!(
                sockets.iter().flat_map(|socket| send(socket, &message, SendFlags::NOSIGNAL)).count() >= 1
            );
            Ok(())
        })?;
    }
    assert_counts(&jvm.trace(&TRACE)?, 4000);
    jvm.finish().map(drop)
}

/// These JDKs answer that all went well.
fn a_failed_load_is_noticed(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(["-XX:-UseContainerSupport"]).args(COUNTS))?;
    run(Command::new(jdk.tool("jcmd"))
        .args([&jvm.0.pid().to_string(), "VM.uptime"])
        .stdout(std::process::Stdio::null()))?;
    // Room for our connection, but not for the library.
    let open = descriptors(&jvm.0, "")?;
    let old = limit(&jvm.0, Resource::Nofile, (0..).find(|free| !open.contains(free)).unwrap() as u64 + 1)?;
    let message = refusal(jvm.0.pid())?;
    assert_contains(&message, "did not load the helper");
    assert_contains(&message, "Too many open files");
    prlimit(Some(pid(&jvm.0)), Resource::Nofile, old)?;
    assert_counts(&jvm.trace(&TRACE)?, 4000);
    jvm.finish().map(drop)
}

fn a_newborn_or_stopped_jvm_gets_no_signal(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm(Running::spawn(jdk.java().args(COUNTS))?);
    assert_counts(&jvm.trace(&TRACE)?, 4000);
    jvm.finish()?;

    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    jvm.0.signal(Signal::STOP)?;
    assert_contains(&refusal(jvm.0.pid())?, "the JVM is stopped");
    jvm.0.signal(Signal::CONT)?;
    jvm.play()?;
    jvm.finish().map(drop)
}
