//! Decides what to attach, from the options and from what the JVM can do.

mod pattern;

pub use pattern::{Pattern, Selection};

use crate::{
    hotspot::{Flag, Jvm, Safepoints, Site},
    model::{SlowLimits, Source},
};
use anyhow::{Result, bail};
use probe_common::{events::Event, tree::MAX_CAPACITY};
use std::time::Duration;

pub const DEBUG_INFO: &str = "DebugNonSafepoints";
/// With this flag of JDK 8, code from C1 gets a new allocation buffer without a word to any probe.
pub const SILENT_REFILL: &str = "FastTLABRefill";
const DEFAULT_BUDGET: f64 = 0.05;
const USUAL_CONTEXTS: u32 = 1 << 19;
const CONTEXTS_PER_THREAD: u32 = 10_000;

/// What the user asked for.
#[derive(Clone)]
pub struct Request {
    pub selection: Selection,
    pub max_contexts: Option<u32>,
    pub rate: Option<u32>,
    pub slow: Option<Duration>,
    pub slowest: u32,
    pub latency: bool,
    pub alloc: bool,
    pub objects: bool,
    /// `None` for the default.
    pub budget: Option<Budget>,
}

/// A share of the JVM's CPU time, or no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget(pub Option<f64>);

#[derive(Clone)]
pub struct Plan {
    pub source: Source,
    pub request: Request,
    pub method_sites: Vec<Site>,
    pub safepoints: Safepoints,
    /// If empty, allocations are sampled.
    pub exact_allocation_sites: Vec<Site>,
    /// CPU samples a second, on each CPU.
    pub rate: u32,
    /// JVM flags for the helper to set, if it is loaded.
    pub flags: Vec<(Flag, bool)>,
}

impl Plan {
    pub fn new(jvm: &Jvm, request: &Request) -> Result<Self> {
        // With this flag the JIT records which inlined method each instruction belongs to.
        let inline_scopes = (DEBUG_INFO, true);
        let (source, method_sites, (flag, value)) = if !request.selection.include.is_empty() {
            (Source::Weave, Vec::new(), inline_scopes)
        } else if jvm.has_method_probes_on() {
            // C1 fires no return when an exception leaves an inlined method. With these probes on, C2 never inlines.
            (Source::Usdt, jvm.method_sites()?, ("Inline", false))
        } else {
            (Source::Sample, Vec::new(), inline_scopes)
        };
        let has = |event| method_sites.iter().any(|site| site.event == event);
        if source == Source::Usdt && !(has(Event::MethodEntry) && has(Event::MethodReturn)) {
            bail!(
                "this JDK was built without USDT probes; name the methods instead, as in --trace 'com.acme.*'"
            );
        }
        if source == Source::Sample && (request.slow.is_some() || request.latency) {
            bail!("--slow and --latency time traced calls; name the methods, as in --trace 'Shop::buy'");
        }
        let usual_rate = match source {
            Source::Sample => 100,
            // Samples alone would use up a small budget.
            Source::Weave
                if request.budget.is_some_and(|budget| budget.0.is_some_and(|share| share < 0.03)) =>
            {
                100
            }
            Source::Weave => 500,
            // Nearly all of these samples land in the probes, so more are needed.
            Source::Usdt => 2000,
        };
        // A tick is the resolution of slow calls, and should be a twentieth of the threshold.
        let slow_rate =
            request.slow.map_or(0, |threshold| (20.0 / threshold.as_secs_f64()).min(5000.0) as u32);
        let flags = [(flag, value)].into_iter().chain(request.alloc.then_some((SILENT_REFILL, false)));
        Ok(Self {
            source,
            request: request.clone(),
            method_sites,
            safepoints: jvm.safepoints()?,
            exact_allocation_sites: if request.alloc { jvm.exact_allocation_sites()? } else { Vec::new() },
            rate: request.rate.unwrap_or(slow_rate.max(usual_rate)),
            flags: flags.filter_map(|(flag, value)| Some((jvm.flag(flag)?, value))).collect(),
        })
    }

    /// Stacks alone, whatever else `request` asks for.
    pub fn sampling(request: &Request, rate: u32) -> Self {
        let request = Request { slow: None, latency: false, alloc: false, objects: false, ..request.clone() };
        let (method_sites, safepoints, exact_allocation_sites, flags) = Default::default();
        Self {
            source: Source::Sample,
            request,
            method_sites,
            safepoints,
            exact_allocation_sites,
            rate,
            flags,
        }
    }

    /// Each thread has a tree of its own, and the kernel takes the memory for all of them at the start.
    pub fn contexts(&self, threads: u32) -> u32 {
        let wanted =
            if self.request.selection.is_narrow() { 0 } else { threads.saturating_mul(CONTEXTS_PER_THREAD) };
        self.request.max_contexts.unwrap_or(wanted.clamp(USUAL_CONTEXTS, MAX_CAPACITY))
    }

    pub fn slow_limits(&self) -> Option<SlowLimits> {
        self.request.slow.map(|threshold| SlowLimits {
            threshold_ns: threshold.as_nanos().try_into().unwrap_or(u64::MAX),
            // The timer's period varies by a tenth.
            resolution_ns: 1_100_000_000 / u64::from(self.rate),
            kept: self.request.slowest,
        })
    }

    /// Whoever starts a JVM under jvmprobe, or with method probes, has chosen the cost.
    pub fn budget(&self, was_started: bool) -> Option<f64> {
        let default = Budget((!was_started).then_some(DEFAULT_BUDGET));
        self.request.budget.unwrap_or(default).0.filter(|_| self.source == Source::Weave)
    }
}
