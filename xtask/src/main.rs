//! The project's commands, such as `cargo xtask test`. Each installs what it lacks.

mod bench;
mod dist;
mod fuzz;
mod impact;
mod soak;
mod vm;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use jvmprobe_tests::{
    Jdk, Running, jvmprobe,
    setup::{self, run},
    workspace,
};
use serde_json::Value;
use std::{
    env,
    process::{Command, Stdio},
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start a sample JVM, attach to it, and print a sampled and a counted report
    Demo,
    /// Run the unit tests, and the live tests on five JDKs
    Test {
        /// Run only the tests that have this in their name
        filter: Option<String>,
    },
    /// Measure jvmprobe beside JFR, bpftrace and async-profiler
    Bench(bench::Options),
    /// Run the live tests on Debian's kernel, under QEMU
    Vm {
        /// Run only the tests that have this in their name; `kernel::` is the short set
        filter: Option<String>,
    },
    /// Attach to a loaded Tomcat again and again, and check that it stays as it was
    Soak(soak::Options),
    /// Measure what --trace does to a JVM beside counting: pauses, and lost compiled code
    Impact(impact::Options),
    /// Build a tarball and a .deb in target/dist, with a helper that loads on glibc 2.17 and later
    Dist,
    /// Fuzz a parser that reads what the JVM controls
    Fuzz(fuzz::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => demo(),
        Task::Test { filter } => test(filter),
        Task::Bench(options) => bench::run(&options),
        Task::Dist => dist::run(),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Vm { filter } => vm::run(filter),
        Task::Soak(options) => as_root(|| soak::run(&options)),
        Task::Impact(options) => as_root(|| impact::run(&options)),
    }
}

fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(workspace()).envs(dist::build_environment());
    cargo
}

fn build_jvmprobe() -> Result<()> {
    run(cargo().args(["build", "--release", "--locked"]))
}

/// Builds jvmprobe and the Java programs. Returns the JDK that compiled them.
fn build() -> Result<Jdk> {
    build_jvmprobe()?;
    setup::programs()
}

/// Builds as the user, and then does `work` as root.
fn as_root(work: impl FnOnce() -> Result<()>) -> Result<()> {
    if !setup::is_root() || env::var_os("SUDO_UID").is_none() {
        build_for_every_jdk()?;
    }
    if setup::is_root() {
        work()
    } else {
        run(setup::as_root(env::current_exe()?).args(env::args_os().skip(1)))
    }
}

fn demo() -> Result<()> {
    let jdk = build()?;
    eprintln!("Starting the H2 database on a stock JVM, and letting it warm up.");
    let mut jvm = Running::spawn(jdk.java().args(["Sql", "600"]))?;
    for _ in 0..3 {
        jvm.next_line()?.with_context(|| format!("the JVM ended:\n{}", jvm.text()))?;
    }
    for (shown, options) in [("", &[][..]), (" --trace 'org.h2.*'", &["--trace", "org.h2.*"])] {
        eprintln!("\n$ sudo jvmprobe --pid {} -d 10s{shown}", jvm.pid());
        run(setup::as_root(jvmprobe()).args(["--pid", &jvm.pid().to_string(), "-d", "10s"]).args(options))?;
    }
    Ok(())
}

fn build_for_every_jdk() -> Result<()> {
    build()?;
    for version in Jdk::VERSIONS {
        setup::jdk(version)?;
    }
    setup::jdk(21)?.compile(21)
}

/// Only the test binaries run as root, so that the build's files stay the user's.
fn test(filter: Option<String>) -> Result<()> {
    // A whole run tests the very binary that is packaged. Others keep the build that plain cargo makes.
    if filter
        .as_ref()
        .is_none_or(|filter| ["views", "package", "glibc"].iter().any(|word| filter.contains(word)))
    {
        dist::run()?;
    } else {
        dist::remove();
    }
    let binaries = build_tests(&[])?;
    setup::readers()?;
    binaries.iter().try_for_each(|binary| run(setup::as_root(binary).args(&filter)))
}

/// Returns the path of each test binary.
fn build_tests(choice: &[&str]) -> Result<Vec<String>> {
    build_for_every_jdk()?;
    let packages = ["probe-common", "jvmprobe", "jvmprobe-tests"].map(|package| ["--package", package]);
    let mut build = cargo();
    build
        .args(["test", "--release", "--locked", "--no-run", "--message-format=json-render-diagnostics"])
        .args(packages.as_flattened())
        .args(choice);
    let built = build.stderr(Stdio::inherit()).output()?;
    ensure!(built.status.success(), "the tests did not compile");
    let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>().flatten();
    let tests = messages.filter(|message| message["profile"]["test"] == true);
    Ok(tests.filter_map(|message| message["executable"].as_str().map(String::from)).collect())
}
