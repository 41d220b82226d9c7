//! What will work on this kernel and JVM, and why the rest will not.

use crate::{
    capture::{HELPER_LIBRARY, trial},
    hotspot::{Jvm, Site},
    output::DEFAULT_WIDTH,
    plan,
    target::{self, Target, attach},
};
use anyhow::{Context, Result, bail};
use std::{fs, path::Path};

const UPROBES: &str = "/sys/bus/event_source/devices/uprobe";

#[derive(Default)]
struct Findings {
    lines: Vec<String>,
    /// Whether not even the default run will work.
    is_hopeless: bool,
}

impl Findings {
    fn add(&mut self, verdict: &str, text: &str) {
        let (first, rest) = (format!("  {verdict:5}"), " ".repeat(7));
        let layout = textwrap::Options::new(DEFAULT_WIDTH).initial_indent(&first).subsequent_indent(&rest);
        let layout = layout.word_splitter(textwrap::WordSplitter::NoHyphenation).break_words(false);
        self.lines.extend(textwrap::wrap(text, layout).into_iter().map(String::from));
    }

    /// Returns whether it works.
    fn optional(&mut self, feature: &str, outcome: Result<()>) -> bool {
        match &outcome {
            Ok(()) => self.add("yes", feature),
            Err(error) => self.add("no", &format!("{feature}: {error:#}")),
        }
        outcome.is_ok()
    }

    fn essential(&mut self, feature: &str, outcome: Result<()>) -> bool {
        let works = self.optional(feature, outcome);
        self.is_hopeless |= !works;
        works
    }
}

/// Returns the lines to print, and the exit status: 1 if the default run will not work.
pub fn examine(pid: Option<u32>) -> Result<(Vec<String>, u8)> {
    let target = pid.map(Target::open).transpose()?;
    let mut findings = Findings::default();
    examine_kernel(&mut findings);
    if let Some(target) = &target {
        match Jvm::inspect_running(target) {
            Ok(jvm) => examine_jvm(&mut findings, target, &jvm),
            Err(error) => {
                findings.lines.push(format!("Process {}", target.pid));
                findings.essential("a JVM that can be read", Err(error));
            }
        }
    }
    Ok((findings.lines, findings.is_hopeless.into()))
}

fn examine_kernel(findings: &mut Findings) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    findings.lines.push(format!("Linux {}", release.trim()));
    if findings.essential("privileges", target::require_privileges()) {
        match trial::load_programs() {
            Ok(count) => findings.essential(&format!("all {count} kernel programs load"), Ok(())),
            Err(error) => findings.essential("kernel programs", Err(error)),
        };
    }
    let has_uprobes = Path::new(UPROBES).exists().then_some(());
    findings.essential(
        "uprobes",
        has_uprobes.context("the kernel lacks CONFIG_UPROBE_EVENTS, or /sys is not mounted"),
    );
}

fn examine_jvm(findings: &mut Findings, target: &Target, jvm: &Jvm) {
    let version = jvm.version().unwrap_or("of unknown version".into());
    findings.lines.push(format!("JVM {}, JDK {version}", target.pid));
    let frames = || {
        jvm.layout().map(drop).context("jvmprobe does not know this JDK's stack frames; try a newer jvmprobe")
    };
    findings.essential("callers and CPU by sampling (the default run)", frames());
    if !jvm.is_on(plan::DEBUG_INFO) {
        let advice = "time among inlined methods is approximate without -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints";
        findings.add("note", advice);
    }

    if findings.optional("exact counts with --trace", frames().and_then(|()| helper(target, jvm)))
        && let Some(warning) = jvm.discard_warning()
    {
        findings.add("note", &warning);
    }
    let safepoints =
        jvm.safepoints().and_then(|found| any(&found.sites, "it has neither USDT probes nor symbols"));
    findings.optional("safepoints and GC pauses", safepoints);
    let has_probes = findings.optional(
        "HotSpot's USDT probes",
        jvm.method_sites().and_then(|sites| any(&sites, "this JDK was built without them")),
    );
    if has_probes {
        let is_on = jvm.has_method_probes_on().then_some(());
        let reason = "it was not started with -XX:+DTraceMethodProbes; --trace is far cheaper";
        findings.optional("exact counts of every method, without --trace", is_on.context(reason));
    }
    let symbols = jvm.library.defines("JNI_CreateJavaVM").map(drop);
    findings.optional("names of the JVM's own functions", symbols.context("its libjvm.so is stripped"));
}

fn helper(target: &Target, jvm: &Jvm) -> Result<()> {
    if let Some(obstacle) = jvm.agent_obstacle() {
        bail!(obstacle);
    }
    attach::check(target, HELPER_LIBRARY, || jvm.reopens_attach_socket())
}

fn any(sites: &[Site], otherwise: &'static str) -> Result<()> {
    sites.first().map(drop).context(otherwise)
}
