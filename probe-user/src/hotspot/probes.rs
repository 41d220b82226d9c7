//! Where to probe for each event: at HotSpot's USDT probes, or else at the start of the matching function.
//!
//! No function is probed at its return: HotSpot's own stack walks would meet the replaced return address.

use super::{Jvm, Site};
use anyhow::Result;
use probe_common::events::{Event, SafepointVariables};
use rustc_hash::FxHashMap;

const METHOD_PROBES: [(&str, Event); 5] = [
    ("method__entry", Event::MethodEntry),
    ("method__return", Event::MethodReturn),
    ("thread__start", Event::ThreadNamed),
    ("thread__stop", Event::ThreadNamed),
    ("class__unloaded", Event::ClassUnloaded),
];
const SAFEPOINT_PROBES: [(&str, Event); 5] = [
    ("safepoint__begin", Event::SafepointBegin),
    ("safepoint__end", Event::SafepointEnd),
    ("vmops__request", Event::OperationRequest),
    ("vmops__begin", Event::OperationBegin),
    ("vmops__end", Event::OperationEnd),
];

/// The start of a mangled name, its event, and where the event's arguments are.
type Function = (&'static str, Event, &'static str);
pub const ARGUMENTS: &str = "%rdi %rsi %rdx %rcx";

const SAFEPOINT_FUNCTIONS: [Function; 5] = [
    ("_ZN14RuntimeService22record_safepoint_beginE", Event::SafepointBegin, ""),
    ("_ZN14RuntimeService20record_safepoint_endE", Event::SafepointEnd, ""),
    ("_ZN8VMThread7executeE", Event::OperationRequest, ARGUMENTS),
    ("_ZN12VM_Operation8evaluateE", Event::OperationBegin, ARGUMENTS),
    ("_ZN20SafepointSynchronize3endE", Event::OperationEnd, ""),
];
/// No USDT probe marks these moments.
const DETAIL_FUNCTIONS: [Function; 4] = [
    ("_ZN14RuntimeService29record_safepoint_synchronizedE", Event::Synchronized, ""),
    ("_ZN20SafepointSynchronize5blockE", Event::Arrival, ""),
    ("_ZN20SafepointSynchronize29handle_polling_page_exceptionE", Event::PageTrap, ""),
    ("_ZN13ObjectMonitor21vthread_monitor_enterE", Event::VirtualThreadWait, ""),
];
const TLAB_FUNCTIONS: [Function; 6] = [
    ("_ZN11AllocTracer27send_allocation_in_new_tlabE", Event::InNewTlab, ARGUMENTS),
    ("_ZN11AllocTracer28send_allocation_outside_tlabE", Event::OutsideTlab, ARGUMENTS),
    ("_ZN11AllocTracer33send_allocation_in_new_tlab_eventE11KlassHandleP8", Event::InNewTlab, ARGUMENTS),
    ("_ZN11AllocTracer34send_allocation_outside_tlab_eventE11KlassHandleP8", Event::OutsideTlab, ARGUMENTS),
    // Before 8u262 the object is not passed.
    (
        "_ZN11AllocTracer33send_allocation_in_new_tlab_eventE11KlassHandlem",
        Event::InNewTlab,
        "%rdi $0 %rsi %rdx",
    ),
    (
        "_ZN11AllocTracer34send_allocation_outside_tlab_eventE11KlassHandlem",
        Event::OutsideTlab,
        "%rdi $0 %rsi",
    ),
];
/// Those that fire `object__alloc` on the JDKs where its size is wrong.
const ALLOCATION_FUNCTIONS: [Function; 2] = [
    ("_ZN13SharedRuntime19dtrace_object_allocEP7oopDesci", Event::AboutToAllocate, ARGUMENTS),
    ("_ZN13SharedRuntime24dtrace_object_alloc_baseE", Event::AboutToAllocate, "%rsi"),
];

#[derive(Clone, Default)]
pub struct Safepoints {
    /// Empty if this JVM gives no way to see them.
    pub sites: Vec<Site>,
    pub variables: SafepointVariables,
    pub has_cleanup: bool,
    /// The names of operations by their vtables. Empty if the probes pass the names themselves.
    pub operations: FxHashMap<u64, String>,
}

impl Safepoints {
    pub fn has(&self, event: Event) -> bool {
        self.sites.iter().any(|site| site.event == event)
    }
}

impl Jvm {
    pub fn method_sites(&self) -> Result<Vec<Site>> {
        self.library.sites(&METHOD_PROBES)
    }

    /// The compiler's clones of a function, whose names have a dot, take other arguments.
    fn function_sites(&self, symbols: &[(String, u64)], functions: &[Function]) -> Result<Vec<Site>> {
        let site = |&(start, event, arguments): &Function| {
            let (_, address) =
                symbols.iter().find(|(name, _)| name.starts_with(start) && !name.contains('.'))?;
            Some(self.library.function_site(event, *address, arguments))
        };
        functions.iter().filter_map(site).collect()
    }

    pub fn safepoints(&self) -> Result<Safepoints> {
        let is_vtable = |name: &[u8]| {
            name.starts_with(b"_ZTV") && [5, 6].iter().any(|&at| name.get(at..at + 3) == Some(b"VM_"))
        };
        let classes = [
            "_ZN14RuntimeS",
            "_ZN8VMThread",
            "_ZN12VM_Op",
            "_ZN20SafepointS",
            "_ZN16SafepointT",
            "_ZN13ObjectMon",
        ];
        let is_wanted =
            |name: &[u8]| is_vtable(name) || classes.iter().any(|class| name.starts_with(class.as_bytes()));
        let symbols = self.library.symbols(is_wanted).unwrap_or_default();
        let address =
            |wanted: &str| symbols.iter().find(|(name, _)| name == wanted).map_or(0, |&(_, address)| address);

        let mut found = Safepoints { sites: self.library.sites(&SAFEPOINT_PROBES)?, ..Safepoints::default() };
        if !found.has(Event::SafepointEnd) {
            found.sites = self.function_sites(&symbols, &SAFEPOINT_FUNCTIONS)?;
            // An object points two words into its vtable.
            let named =
                |(name, address): &(String, u64)| Some((address + 16, name.split_once("VM_")?.1.to_owned()));
            found.operations =
                symbols.iter().filter(|(name, _)| is_vtable(name.as_bytes())).filter_map(named).collect();
        }
        if !(found.has(Event::SafepointBegin) && found.has(Event::SafepointEnd)) {
            return Ok(Safepoints::default());
        }
        found.sites.extend(self.function_sites(&symbols, &DETAIL_FUNCTIONS)?);
        let initially_running = address("_ZN16SafepointTracing12_nof_runningE");
        // The rework that brought `SafepointTracing` also removed the blocking phase.
        let waiting_to_block =
            if initially_running == 0 { address("_ZN20SafepointSynchronize17_waiting_to_blockE") } else { 0 };
        let threads = self.structs.address("Threads::_number_of_threads").unwrap_or(0);
        let state = address("_ZN20SafepointSynchronize6_stateE");
        found.variables = SafepointVariables { state, threads, initially_running, waiting_to_block };
        found.has_cleanup = address("_ZN20SafepointSynchronize16do_cleanup_tasksEv") != 0;
        Ok(found)
    }

    /// Empty unless the JVM reports every allocation, with its size.
    pub fn exact_allocation_sites(&self) -> Result<Vec<Site>> {
        if !self.is_on("DTraceAllocProbes") {
            return Ok(Vec::new());
        }
        let mut sites = self.library.sites(&[("object__alloc", Event::Allocated)])?;
        // The sizes were mended at about the time that this flag went.
        if self.flag("ExtendedDTraceProbes").is_some() && !sites.is_empty() {
            let symbols =
                self.library.symbols(|name| name.starts_with(b"_ZN13SharedRuntime")).unwrap_or_default();
            let objects = self.function_sites(&symbols, &ALLOCATION_FUNCTIONS)?;
            sites = if objects.len() == ALLOCATION_FUNCTIONS.len() {
                sites.into_iter().chain(objects).collect()
            } else {
                Vec::new()
            };
        }
        Ok(sites)
    }

    /// Empty in a stripped JVM.
    pub fn tlab_sites(&self) -> Result<Vec<Site>> {
        let symbols = self.library.symbols(|name| name.starts_with(b"_ZN11AllocTracer")).unwrap_or_default();
        self.function_sites(&symbols, &TLAB_FUNCTIONS)
    }
}
