//! Decides what to attach, from the options and from what the JVM can do.

mod pattern;

pub use pattern::{Pattern, Selection};

use crate::{
    hotspot::{Flag, Jvm, Site},
    model::Source,
};
use anyhow::{Result, bail};
use std::time::Duration;

pub const DEBUG_INFO: &str = "DebugNonSafepoints";
pub const METHOD_ENTRY: &str = "method__entry";
pub const METHOD_RETURN: &str = "method__return";
pub const THREAD_START: &str = "thread__start";
pub const THREAD_STOP: &str = "thread__stop";
pub const CLASS_UNLOADED: &str = "class__unloaded";

/// What the user asked for.
#[derive(Clone)]
pub struct Request {
    pub selection: Selection,
    pub max_contexts: u32,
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

pub struct Plan {
    pub source: Source,
    pub selection: Selection,
    pub sites: Vec<Site>,
    pub max_contexts: u32,
    /// CPU samples a second, on each CPU.
    pub rate: u32,
    /// JVM flags for the helper to set, if it is loaded.
    pub flags: Vec<(Flag, bool)>,
}

impl Plan {
    pub fn new(jvm: &Jvm, request: &Request) -> Result<Self> {
        let Request { selection, max_contexts, rate, .. } = request.clone();
        // With this flag the JIT records which inlined method each instruction belongs to.
        let inline_scopes = (DEBUG_INFO, true);
        let (source, probes, (flag, value)): (_, &[_], _) = if !selection.include.is_empty() {
            (Source::Weave, &[], inline_scopes)
        } else if jvm.has_method_probes_on() {
            // C1 fires no return when an exception leaves an inlined method. With these probes on, C2 never inlines.
            (
                Source::Usdt,
                &[METHOD_ENTRY, METHOD_RETURN, THREAD_START, THREAD_STOP, CLASS_UNLOADED],
                ("Inline", false),
            )
        } else {
            // It names a thread that ends before its name can be read from the heap.
            (Source::Sample, &[THREAD_STOP], inline_scopes)
        };
        let sites = jvm.library.sites(probes)?;
        let has = |probe| sites.iter().any(|site| site.probe == probe);
        if source == Source::Usdt && !(has(METHOD_ENTRY) && has(METHOD_RETURN)) {
            bail!(
                "this JDK was built without USDT probes; name the methods instead, as in --trace 'com.acme.*'"
            );
        }
        let flags = jvm.flag(flag).map(|flag| (flag, value)).into_iter().collect();
        let rate = rate.unwrap_or(match source {
            Source::Sample => 100,
            Source::Weave => 500,
            // Nearly all of these samples land in the probes, so more are needed.
            Source::Usdt => 2000,
        });
        Ok(Self { source, selection, sites, max_contexts, rate, flags })
    }
}
