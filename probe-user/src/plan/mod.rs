//! Decides what to attach, from the options and from what the JVM can do.

mod pattern;

pub use pattern::{Pattern, Selection};

use crate::hotspot::{Flag, Jvm, Site};
use anyhow::{Result, bail};

pub const METHOD_ENTRY: &str = "method__entry";
pub const METHOD_RETURN: &str = "method__return";
pub const THREAD_START: &str = "thread__start";
pub const THREAD_STOP: &str = "thread__stop";
pub const CLASS_UNLOADED: &str = "class__unloaded";

pub struct Plan {
    pub source: Source,
    pub max_contexts: u32,
    /// JVM flags that the helper sets for the length of the run.
    pub flags: Vec<(Flag, bool)>,
}

pub enum Source {
    Usdt { sites: Vec<Site> },
    Weave { selection: Selection },
}

impl Plan {
    pub fn new(jvm: &Jvm, selection: Selection, max_contexts: u32) -> Result<Self> {
        let (source, flag, value) = if !selection.include.is_empty() {
            // The JIT then records which inlined method each instruction belongs to.
            (Source::Weave { selection }, "DebugNonSafepoints", true)
        } else if jvm.has_method_probes_on() {
            let sites = jvm.library.sites(&[
                METHOD_ENTRY,
                METHOD_RETURN,
                THREAD_START,
                THREAD_STOP,
                CLASS_UNLOADED,
            ])?;
            if ![METHOD_ENTRY, METHOD_RETURN]
                .iter()
                .all(|probe| sites.iter().any(|site| site.probe == *probe))
            {
                bail!(
                    "this JDK was built without USDT probes; name the methods instead, as in --trace 'com.acme.*'"
                );
            }
            // C1 fires no return when an exception leaves an inlined method. With these probes on, C2 never inlines.
            (Source::Usdt { sites }, "Inline", false)
        } else {
            bail!("this JVM has no method probes on; name the methods to trace, as in --trace 'com.acme.*'");
        };
        Ok(Self {
            source,
            max_contexts,
            flags: jvm.flag(flag).map(|flag| (flag, value)).into_iter().collect(),
        })
    }

    pub fn is_weaving(&self) -> bool {
        matches!(self.source, Source::Weave { .. })
    }
}
