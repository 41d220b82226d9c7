//! Loads the kernel programs, and attaches them to the scheduler, the timer and places in the JVM.

use super::{multi_uprobe::MultiUprobes, timer::Timer};
use crate::hotspot::Site;
use anyhow::{Context, Result, anyhow};
use aya::{
    Ebpf,
    maps::{Array, MapData, ProgramArray},
    programs::{
        PerfEvent, Program, ProgramError, RawTracePoint, UProbe,
        uprobe::{UProbeAttachPoint, UProbeScope},
    },
};
use probe_common::{events::Event, operand};
use std::{
    collections::BTreeMap,
    os::fd::{AsFd, OwnedFd},
};

pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probes.o"));

const TRACEPOINTS: [&str; 4] = ["sched_switch", "sched_waking", "sched_wakeup_new", "task_rename"];
const WALKER: &str = "walk_for_scheduler";

type OperandBytes = [u8; size_of::<operand::Site>()];

pub struct Programs {
    pub ebpf: Ebpf,
    multi: MultiUprobes,
    sites: Array<MapData, OperandBytes>,
    site_count: u32,
    /// The links that aya does not hold.
    links: Vec<(&'static str, OwnedFd)>,
}

/// The verifier's log runs to pages, so it is kept for `-v`.
pub fn unfit(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    log::debug!("{error:#}");
    anyhow!(
        "this kernel refused the eBPF programs: {}. jvmprobe needs Linux 5.17 or later with BPF, perf events and \
         uprobes, and not in lockdown; -v shows more",
        error.root_cause()
    )
}

fn program<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut Program, Error = ProgramError>,
{
    Ok(ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
}

fn program_for(event: Event) -> &'static str {
    use Event::*;
    match event {
        MethodEntry => "method_entry",
        MethodReturn => "method_return",
        ClassUnloaded => "class_unloaded",
        ThreadNamed => "thread_named",
        Mount => "mount",
        OutermostCall => "outermost_call",
        VirtualThreadWait => "virtual_thread_wait",
        InNewTlab | OutsideTlab | OutsideSampledTlab | Allocated | AboutToAllocate | SampledAllocation => {
            "allocation"
        }
        SafepointBegin | Synchronized | SafepointEnd | OperationRequest | OperationBegin | OperationEnd
        | Arrival | PageTrap => "safepoint_event",
    }
}

impl Programs {
    /// No map may have been taken from `ebpf` yet.
    pub fn new(mut ebpf: Ebpf) -> Result<Self> {
        let multi = MultiUprobes::new(OBJECT, &ebpf)?;
        let sites = super::mapped::take(&mut ebpf, "SITES")?.try_into()?;
        Ok(Self { ebpf, multi, sites, site_count: 0, links: Vec::new() })
    }

    pub fn attach_scheduler(&mut self, sampler: &str, rate: u32) -> Result<Timer> {
        // Verifying takes most of the time to start, so it is done on all CPUs.
        let is_wanted = |name: &str| TRACEPOINTS.contains(&name) || [WALKER, sampler].contains(&name);
        std::thread::scope(|scope| {
            let wanted = self.ebpf.programs_mut().filter(|(name, _)| is_wanted(name));
            let loading = wanted.map(|(_, program)| {
                scope.spawn(|| match program {
                    Program::PerfEvent(sampler) => sampler.load(),
                    other => <&mut RawTracePoint>::try_from(other)?.load(),
                })
            });
            let loading: Vec<_> = loading.collect();
            loading
                .into_iter()
                .try_for_each(|load| anyhow::Ok(load.join().map_err(|_| anyhow!("loading failed"))??))
        })?;
        let walker = program::<RawTracePoint>(&mut self.ebpf, WALKER)?.fd()?.try_clone()?;
        ProgramArray::try_from(self.ebpf.map_mut("WALKER").context("no map WALKER")?)?.set(0, &walker, 0)?;
        for name in TRACEPOINTS {
            program::<RawTracePoint>(&mut self.ebpf, name)?.attach(name)?;
        }
        Timer::start(
            program::<PerfEvent>(&mut self.ebpf, sampler)?.fd()?.as_fd(),
            1_000_000_000 / u64::from(rate),
        )
    }

    /// Sites are numbered in the order in which they are attached. `file` is the one that holds them.
    pub fn attach_sites(&mut self, pid: u32, file: &str, sites: &[Site]) -> Result<()> {
        let mut by_program = BTreeMap::<_, Vec<_>>::new();
        for site in sites {
            let operands: OperandBytes = zerocopy::transmute!(site.operands);
            self.sites.set(self.site_count, operands, 0)?;
            let cookie = (site.event as u64) << 32 | u64::from(self.site_count);
            by_program.entry(program_for(site.event)).or_default().push((cookie, site.file_offset));
            self.site_count += 1;
        }
        for (name, sites) in by_program {
            match self.multi.attach(name, file, pid, &sites) {
                Ok(link) => self.links.push((name, link)),
                Err(error) => {
                    log::debug!("{name} is attached through perf events: {error:#}");
                    let probe = program::<UProbe>(&mut self.ebpf, name)?;
                    if probe.fd().is_err() {
                        probe.load()?;
                    }
                    for (cookie, offset) in sites {
                        let point = UProbeAttachPoint { location: offset.into(), cookie: Some(cookie) };
                        probe.attach(point, file, UProbeScope::OneProcess(pid.try_into()?))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Takes out all probes of this event's program.
    pub fn detach(&mut self, event: Event) {
        self.links.retain(|&(name, _)| name != program_for(event));
        let _ = program::<UProbe>(&mut self.ebpf, program_for(event)).map(UProbe::unload);
    }
}
