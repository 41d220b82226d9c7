//! The kernel's maps for one run. They and the programs all go when this is dropped.

use super::{
    btf,
    mapped::{Mapped, take},
    programs::{OBJECT, Programs, unfit},
    timer::Timer,
};
use crate::{
    hotspot::{ARGUMENTS, Jvm, Site, operands},
    model::Source,
    plan::Plan,
    target::Target,
};
use anyhow::{Context, Result};
use aya::{
    EbpfLoader,
    maps::{HashMap, MapData, RingBuf},
};
use aya_log::EbpfLogger;
use probe_common::{
    Shared,
    events::Event,
    heap::Heap,
    histogram::{CELLS, Cell},
    kernel::{Config, Control, STACK_SLOTS, StackCount, Tally, Thread, WALKERS},
    mapped::Trees,
    open_calls::{Passenger, Stamp, Stamps},
    shadow::Frame,
    slots::{SLOTS, Slot},
    tree::{Arena, Detail, Node, NodeId, Position},
    walk::Layout,
};
use std::os::fd::{AsRawFd, BorrowedFd};
use zerocopy::IntoBytes;

/// This much between two polls makes them come faster.
const BUSY_BYTES: usize = 128 << 10;
const MAX_CUT_TIMES: u32 = 1 << 15;
/// The deepest stacks of all live threads, added up.
const MAX_FRAMES: u32 = 1 << 18;
const MAX_METHODS: u32 = 1 << 17;

pub struct Kernel {
    pub programs: Programs,
    pub timer: Timer,
    pub layout: Mapped<Shared<Layout>>,
    pub heap: Mapped<Shared<Heap>>,
    pub frames: Mapped<Frame>,
    /// One for each slot if slow calls are kept.
    pub passengers: Mapped<Shared<Passenger>>,
    pub histograms: Mapped<Cell>,
    stacks: Mapped<StackCount>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    ring: RingBuf<MapData>,
    control: Mapped<Control>,
    nodes: Mapped<Node>,
    details: Mapped<Detail>,
    stamps: Mapped<Shared<Stamp>>,
    slots: Mapped<Slot>,
    owners: Mapped<Shared<u64>>,
    threads: Mapped<Shared<Thread>>,
}

/// Those of the maps that a run needs more than one entry of.
fn map_sizes(plan: &Plan, cpus: u32, contexts: u32) -> Vec<(&'static str, u32)> {
    // Room for the stacks of each CPU between two polls, or for the names of a start-up.
    const BYTES_PER_HERTZ: u32 = 4096;
    let least = if plan.source == Source::Usdt { 8 << 20 } else { 4 << 20 };
    let ring = cpus.saturating_mul(plan.rate * BYTES_PER_HERTZ).clamp(least, 16 << 20).next_power_of_two();
    let mut sizes = vec![("RECORDS", ring), ("STACKS", cpus * WALKERS * STACK_SLOTS)];
    let trees = [("NODES", contexts), ("DETAILS", contexts), ("CUT_TIMES", MAX_CUT_TIMES)];
    match plan.source {
        Source::Sample => {}
        Source::Weave => sizes.extend(trees.into_iter().chain([("SLOTS", SLOTS)])),
        Source::Usdt => {
            sizes.extend(trees.into_iter().chain([
                ("FRAMES", MAX_FRAMES),
                ("METHODS", MAX_METHODS),
                ("RETIRED", SLOTS),
            ]));
        }
    }
    sizes.extend(plan.request.slow.iter().flat_map(|_| [("STAMPS", contexts), ("PASSENGERS", SLOTS)]));
    sizes.extend(plan.request.latency.then_some(("HISTOGRAMS", CELLS)));
    sizes
}

/// Method sites are the first to be attached.
fn only_site(plan: &Plan, event: Event) -> u32 {
    let numbers =
        (1..).zip(&plan.method_sites).filter(|(_, site)| site.event == event).map(|(number, _)| number);
    if let [only] = numbers.collect::<Vec<_>>()[..] { only } else { 0 }
}

impl Kernel {
    /// Nothing is recorded until the control's `running` is set.
    pub fn attach(target: &Target, jvm: &Jvm, plan: &Plan) -> Result<Self> {
        let namespace = target.namespace()?;
        let is_verbose = log::log_enabled!(log::Level::Debug);
        // Room for growth, without the memory for the most in every run.
        let threads = (2 * target.status()?.threads as u32).next_power_of_two().clamp(SLOTS / 2, SLOTS);
        let config = Config {
            thread_mask: (threads - 1).into(),
            namespace_device: namespace.device,
            namespace_inode: namespace.inode,
            inner_pid: namespace.inner_pid,
            weaving: (plan.source == Source::Weave).into(),
            probing: (plan.source == Source::Usdt).into(),
            node_capacity: plan.contexts(jvm.thread_count().unwrap_or(0)),
            verbose: is_verbose.into(),
            only_entry_site: only_site(plan, Event::MethodEntry),
            only_return_site: only_site(plan, Event::MethodReturn),
            slow_ns: plan.slow_limits().map_or(0, |limits| limits.threshold_ns),
            latency: plan.request.latency.into(),
            safepoint: plan.safepoints.variables,
            task: btf::task_offsets()?,
        };
        let mut loader = EbpfLoader::new();
        loader.btf(None).override_global("CONFIG", config.as_bytes(), true);
        loader.map_max_entries("OWNERS", threads).map_max_entries("THREADS", threads);
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
        for (name, size) in map_sizes(plan, cpus, config.node_capacity) {
            loader.map_max_entries(name, size);
        }
        let mut programs = Programs::new(loader.load(OBJECT).map_err(unfit)?)?;
        for sites in [&plan.method_sites, &plan.safepoints.sites, &plan.exact_allocation_sites] {
            programs.attach_sites(target.pid, &jvm.library.path(), sites).map_err(unfit)?;
        }
        let needs_stacks = plan.source != Source::Usdt || plan.request.slow.is_some();
        let sampler = if needs_stacks { "sample_stack" } else { "sample_position" };
        let timer = programs.attach_scheduler(sampler, plan.rate).map_err(unfit)?;
        let ebpf = &mut programs.ebpf;
        let kernel = Self {
            logger: is_verbose.then(|| EbpfLogger::init(ebpf)).transpose()?,
            ring: take(ebpf, "RECORDS")?.try_into()?,
            control: Mapped::new(ebpf, "CONTROL")?,
            nodes: Mapped::new(ebpf, "NODES")?,
            details: Mapped::new(ebpf, "DETAILS")?,
            stamps: Mapped::new(ebpf, "STAMPS")?,
            slots: Mapped::new(ebpf, "SLOTS")?,
            frames: Mapped::new(ebpf, "FRAMES")?,
            histograms: Mapped::new(ebpf, "HISTOGRAMS")?,
            passengers: Mapped::new(ebpf, "PASSENGERS")?,
            owners: Mapped::new(ebpf, "OWNERS")?,
            threads: Mapped::new(ebpf, "THREADS")?,
            layout: Mapped::new(ebpf, "LAYOUT")?,
            heap: Mapped::new(ebpf, "HEAP")?,
            stacks: Mapped::new(ebpf, "STACKS")?,
            timer,
            programs,
        };
        if namespace.we_see_all {
            kernel.control().tgid.set(target.pid);
        }
        Ok(kernel)
    }

    pub fn control(&self) -> &Control {
        &self.control[0]
    }

    /// `None` if another stack has taken the slot.
    pub fn tally(&self, slot: u32, hash: u64) -> Option<Tally> {
        let stack = self.stacks.get(slot as usize)?;
        // The kernel changes the hash first.
        Some(stack.tally.get()).filter(|_| stack.hash.get() == hash)
    }

    /// `address` is that of a function in the helper.
    pub fn probe_helper(&mut self, target: &Target, event: Event, address: u64) -> Result<()> {
        let mappings = target.mappings()?;
        // The probe is set in this process only, so a JVM that lies about the address harms only itself.
        let helper = mappings.iter().find(|mapping| mapping.is_code && mapping.addresses.contains(&address));
        let helper = helper.context("the helper is not where it says it is")?;
        let (file, file_offset) =
            (target.open_mapped(helper)?, address - helper.addresses.start + helper.file_offset);
        let site = Site { event, address, file_offset, operands: operands(ARGUMENTS, |_| None)? };
        self.programs
            .attach_sites(target.pid, &format!("/proc/self/fd/{}", file.as_raw_fd()), &[site])
            .map_err(unfit)
    }

    pub fn trees(&self) -> Trees<'_> {
        Trees { nodes: &self.nodes, details: &self.details, slots: &self.slots }
    }

    /// The maps that the JVM shares.
    pub fn tree_maps(&self) -> [BorrowedFd<'_>; 4] {
        [
            self.nodes.descriptor(),
            self.details.descriptor(),
            self.slots.descriptor(),
            self.histograms.descriptor(),
        ]
    }

    /// Takes what the programs have sent since the last time, and tells whether that was much.
    pub fn records(&mut self) -> (Vec<Vec<u8>>, bool) {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        let records: Vec<_> = std::iter::from_fn(|| self.ring.next().map(|record| record.to_vec())).collect();
        let is_much = records.iter().map(Vec::len).sum::<usize>() > BUSY_BYTES;
        (records, is_much)
    }

    pub fn live_threads(&self) -> Vec<Thread> {
        let used = self.owners.iter().zip(&*self.threads).filter(|(owner, _)| owner.get() != 0);
        // An entry that is being filled or cleared is not the same twice.
        let whole = |(owner, entry): (&Shared<u64>, &Shared<Thread>)| {
            let thread = entry.get();
            let again = entry.get();
            let is_same = (again.tag, again.serial, again.first_runtime_ns)
                == (thread.tag, thread.serial, thread.first_runtime_ns);
            (is_same && thread.tag != 0 && thread.wait.thread != 0 && owner.get() == u64::from(thread.tid))
                .then_some(thread)
        };
        used.filter_map(whole).collect()
    }

    /// CPU and off-CPU time in flat nodes.
    pub fn cut_times(&self) -> Result<Vec<(Position, [u64; 2])>> {
        let map = HashMap::<_, u64, [u64; 2]>::try_from(
            self.programs.ebpf.map("CUT_TIMES").context("no map CUT_TIMES")?,
        )?;
        map.iter()
            .map(|entry| Ok(entry.map(|(position, times)| (zerocopy::transmute!(position), times))?))
            .collect()
    }
}

impl Arena for Kernel {
    fn capacity(&self) -> u32 {
        self.trees().capacity()
    }

    fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id.index() as usize)
    }

    fn detail(&self, id: NodeId) -> Option<&Detail> {
        self.details.get(id.index() as usize)
    }
}

impl Stamps for Kernel {
    fn stamp(&self, node: NodeId) -> Option<&Shared<Stamp>> {
        self.stamps.get(node.index() as usize)
    }
}
