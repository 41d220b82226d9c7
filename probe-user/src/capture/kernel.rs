//! Loads and attaches the kernel programs, and reads their maps. They all go when this is dropped.

use super::{btf, multi_uprobe::MultiUprobes, timer::Timer};
use crate::{
    hotspot::{Jvm, Site},
    model::Source,
    plan::{self, Plan},
    target::Target,
};
use anyhow::{Context, Result, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, HashMap, Map, MapData, RingBuf},
    programs::{
        PerfEvent, Program, RawTracePoint, UProbe,
        uprobe::{UProbeAttachPoint, UProbeScope},
    },
};
use aya_log::EbpfLogger;
use probe_common::{
    Shared,
    kernel::{Config, Control, STACK_SLOTS, StackCount, Thread, ThreadEntry},
    mapped::Trees,
    operand,
    shadow::Frame,
    slots::{SLOTS, Slot},
    tree::{Detail, Node, Position, peek},
    walk::Layout,
};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::{
    collections::BTreeMap,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    ptr::null_mut,
};
use zerocopy::IntoBytes;

static PROGRAMS: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probes.o"));

/// Room for the stacks of each CPU between two polls, or for the names of a start-up.
fn ring_bytes(plan: &Plan, cpus: u32) -> u32 {
    const BYTES_PER_HERTZ: u32 = 4096;
    let wanted =
        if plan.source == Source::Usdt { 8 << 20 } else { cpus.saturating_mul(plan.rate * BYTES_PER_HERTZ) };
    wanted.clamp(1 << 20, 16 << 20).next_power_of_two()
}

const BUSY_BYTES: usize = 128 << 10;
const MAX_CUT_TIMES: u32 = 1 << 15;
/// The deepest stacks of all live threads, added up.
const MAX_FRAMES: u32 = 1 << 18;
const MAX_METHODS: u32 = 1 << 17;

pub struct Kernel {
    ebpf: Ebpf,
    links: Vec<OwnedFd>,
    pub timer: Timer,
    layout: Mapped<Shared<Layout>>,
    stacks: Mapped<StackCount>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    ring: RingBuf<MapData>,
    control: Mapped<Control>,
    nodes: Mapped<Node>,
    details: Mapped<Detail>,
    slots: Mapped<Slot>,
    frames: Mapped<Frame>,
    threads: Mapped<ThreadEntry>,
}

impl Kernel {
    /// Nothing is recorded until [`Self::set_running`].
    pub fn attach(target: &Target, jvm: &Jvm, plan: &Plan) -> Result<Self> {
        let namespace = target.namespace()?;
        let is_verbose = log::log_enabled!(log::Level::Debug);
        let config = Config {
            namespace_device: namespace.device,
            namespace_inode: namespace.inode,
            inner_pid: namespace.inner_pid,
            weaving: (plan.source == Source::Weave).into(),
            node_capacity: plan.max_contexts,
            verbose: is_verbose.into(),
            only_entry_site: only_site(plan, plan::METHOD_ENTRY),
            only_return_site: only_site(plan, plan::METHOD_RETURN),
            task: btf::task_offsets()?,
        };
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global("CONFIG", config.as_bytes(), true)
            .map_max_entries("RECORDS", ring_bytes(plan, cpus));
        let stacks = ("STACKS", cpus * 2 * STACK_SLOTS);
        let trees =
            [("NODES", plan.max_contexts), ("DETAILS", plan.max_contexts), ("CUT_TIMES", MAX_CUT_TIMES)];
        let sizes = match plan.source {
            Source::Sample => vec![stacks],
            Source::Weave => [&trees[..], &[stacks, ("SLOTS", SLOTS)]].concat(),
            Source::Usdt => {
                [&trees[..], &[("FRAMES", MAX_FRAMES), ("METHODS", MAX_METHODS), ("RETIRED", SLOTS)]].concat()
            }
        };
        for (name, size) in sizes {
            loader.map_max_entries(name, size);
        }
        let mut ebpf = loader.load(PROGRAMS).map_err(unfit)?;
        let links = attach_sites(&mut ebpf, target, jvm, &plan.sites).map_err(unfit)?;
        let timer = attach_scheduler(&mut ebpf, plan).map_err(unfit)?;

        let kernel = Self {
            logger: is_verbose.then(|| EbpfLogger::init(&mut ebpf)).transpose()?,
            ring: take(&mut ebpf, "RECORDS")?.try_into()?,
            control: Mapped::new(&mut ebpf, "CONTROL")?,
            nodes: Mapped::new(&mut ebpf, "NODES")?,
            details: Mapped::new(&mut ebpf, "DETAILS")?,
            slots: Mapped::new(&mut ebpf, "SLOTS")?,
            frames: Mapped::new(&mut ebpf, "FRAMES")?,
            threads: Mapped::new(&mut ebpf, "THREADS")?,
            layout: Mapped::new(&mut ebpf, "LAYOUT")?,
            stacks: Mapped::new(&mut ebpf, "STACKS")?,
            timer,
            links,
            ebpf,
        };
        if namespace.we_see_all {
            kernel.control().tgid.set(target.pid);
        }
        Ok(kernel)
    }

    pub fn control(&self) -> &Control {
        &self.control[0]
    }

    pub fn set_running(&self, is_running: bool) {
        self.control().running.set(is_running.into());
    }

    pub fn set_layout(&self, layout: &Layout) {
        self.layout[0].set(*layout);
    }

    /// `None` if another stack has taken the slot.
    pub fn stack_count(&self, slot: u32, hash: u64) -> Option<u64> {
        let stack = self.stacks.get(slot as usize)?;
        // The kernel changes the hash first.
        Some(stack.count.get()).filter(|_| stack.hash.get() == hash)
    }

    /// `address` is that of a function in the helper.
    pub fn probe_outermost_calls(&mut self, target: &Target, address: u64) -> Result<()> {
        let mappings = target.mappings()?;
        // The probe is set in this process only, so a JVM that lies about the address harms only itself.
        let helper = mappings.iter().find(|mapping| mapping.is_code && mapping.addresses.contains(&address));
        let helper = helper.context("the helper is not where it says it is")?;
        let (file, offset) =
            (target.open_mapped(helper)?, address - helper.addresses.start + helper.file_offset);
        let probe = program::<UProbe>(&mut self.ebpf, "outermost_call")?;
        probe.load().map_err(unfit)?;
        probe
            .attach(
                offset,
                format!("/proc/self/fd/{}", file.as_raw_fd()),
                UProbeScope::OneProcess(target.pid.try_into()?),
            )
            .map_err(unfit)?;
        Ok(())
    }

    /// Spares the JVM the traps while the report is made.
    pub fn detach_method_probes(&mut self) {
        self.links.clear();
        for probe in [plan::METHOD_ENTRY, plan::METHOD_RETURN] {
            let _ = program::<UProbe>(&mut self.ebpf, program_for(probe)).map(UProbe::unload);
        }
    }

    pub fn trees(&self) -> Trees<'_> {
        Trees { nodes: &self.nodes, details: &self.details, slots: &self.slots }
    }

    /// The maps that the JVM shares: nodes, details and slots.
    pub fn tree_maps(&self) -> [BorrowedFd<'_>; 3] {
        [&self.nodes.map, &self.details.map, &self.slots.map].map(|map| map.fd().as_fd())
    }

    pub fn frames(&self) -> &[Frame] {
        &self.frames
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
        self.threads
            .iter()
            .filter(|entry| peek(&entry.owner) != 0)
            .map(|entry| entry.thread.get())
            .filter(|thread| thread.inner_tid != 0)
            .collect()
    }

    /// CPU and off-CPU time in flat nodes.
    pub fn cut_times(&self) -> Result<Vec<(Position, [u64; 2])>> {
        let map =
            HashMap::<_, u64, [u64; 2]>::try_from(self.ebpf.map("CUT_TIMES").context("no map CUT_TIMES")?)?;
        map.iter()
            .map(|entry| Ok(entry.map(|(position, times)| (zerocopy::transmute!(position), times))?))
            .collect()
    }
}

/// The verifier's log runs to pages, so it is kept for `-v`.
fn unfit(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    log::debug!("{error:#}");
    anyhow::anyhow!(
        "this kernel refused the eBPF programs: {}. jvmprobe needs Linux 5.17 or later with BPF, perf events and \
         uprobes, and not in lockdown; -v shows more",
        error.root_cause()
    )
}

fn take(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name).with_context(|| format!("no map {name}"))
}

fn program<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    Ok(ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
}

fn program_for(probe: &str) -> &'static str {
    match probe {
        plan::METHOD_ENTRY => "method_entry",
        plan::METHOD_RETURN => "method_return",
        plan::CLASS_UNLOADED => "class_unloaded",
        _ => "thread_named",
    }
}

fn only_site(plan: &Plan, probe: &str) -> u32 {
    let numbers: Vec<_> =
        (1..).zip(&plan.sites).filter(|(_, site)| site.probe == probe).map(|(number, _)| number).collect();
    if let [only] = numbers[..] { only } else { 0 }
}

fn attach_scheduler(ebpf: &mut Ebpf, plan: &Plan) -> Result<Timer> {
    for name in ["sched_switch", "sched_process_exit"] {
        let tracepoint = program::<RawTracePoint>(ebpf, name)?;
        tracepoint.load()?;
        tracepoint.attach(name)?;
    }
    let sampler = program::<PerfEvent>(
        ebpf,
        if plan.source == Source::Usdt { "sample_position" } else { "sample_stack" },
    )?;
    sampler.load()?;
    Timer::start(sampler.fd()?.as_fd(), 1_000_000_000 / u64::from(plan.rate))
}

/// Returns the links that aya does not hold.
fn attach_sites(ebpf: &mut Ebpf, target: &Target, jvm: &Jvm, sites: &[Site]) -> Result<Vec<OwnedFd>> {
    type OperandBytes = [u8; size_of::<operand::Site>()];
    if sites.is_empty() {
        return Ok(Vec::new());
    }
    let mut by_program = BTreeMap::<_, Vec<_>>::new();
    for (cookie, site) in (0u32..).zip(sites) {
        let operands: OperandBytes = zerocopy::transmute!(site.operands);
        Array::<_, OperandBytes>::try_from(ebpf.map_mut("SITES").context("no map SITES")?)?
            .set(cookie, operands, 0)?;
        by_program.entry(program_for(site.probe)).or_default().push((cookie, site));
    }

    let (multi, library, mut links) = (MultiUprobes::new(PROGRAMS, ebpf)?, jvm.library.path(), Vec::new());
    for (name, sites) in by_program {
        match multi.attach(name, &library, target.pid, &sites) {
            Ok(link) => links.push(link),
            Err(error) => {
                log::debug!("{name} is attached through perf events: {error:#}");
                let probe = program::<UProbe>(ebpf, name)?;
                probe.load()?;
                for (cookie, site) in sites {
                    let point =
                        UProbeAttachPoint { location: site.file_offset.into(), cookie: Some(cookie.into()) };
                    probe.attach(point, &library, UProbeScope::OneProcess(target.pid.try_into()?))?;
                }
            }
        }
    }
    Ok(links)
}

/// An array map in our address space. `T` is made of words that may change under us, and hold anything.
struct Mapped<T> {
    map: MapData,
    start: *mut T,
    length: usize,
}

impl<T> Mapped<T> {
    fn new(ebpf: &mut Ebpf, name: &str) -> Result<Self> {
        let Map::Array(map) = take(ebpf, name)? else { bail!("{name} is not an array") };
        let length = map.info()?.max_entries() as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start =
            unsafe { mmap(null_mut(), length * size_of::<T>(), access, MapFlags::SHARED, map.fd(), 0) }?;
        Ok(Self { map, start: start.cast(), length })
    }
}

impl<T> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is this long, is page-aligned, and lives until the drop.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives `self`.
        let _ = unsafe { munmap(self.start.cast(), self.length * size_of::<T>()) };
    }
}
