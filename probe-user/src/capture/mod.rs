//! Runs the plan against a live JVM, and turns what it gathers into [`Chunk`]s.

mod btf;
mod budget;
mod events;
mod extras;
mod frames;
mod harvest;
mod helper;
mod kernel;
mod mapped;
mod multi_uprobe;
mod native;
mod nodes;
mod placing;
mod programs;
mod records;
mod sleepers;
mod slow;
mod stacks;
mod threads;
mod timer;
pub mod trial;
mod usdt;
mod walked;
mod weave;
mod weaver;

pub use helper::{Helper, LIBRARY as HELPER_LIBRARY};

use crate::{
    hotspot::Jvm,
    model::{self, Activity, Chunk, Lost, Run, Source, ThreadId, Wait},
    plan::{self, Plan},
    target::{Target, attach},
};
use anyhow::{Context, Result, bail, ensure};
use budget::Budget;
use harvest::Said;
use kernel::Kernel;
use nodes::Nodes;
use probe_common::{
    events::Event,
    protocol::{Command, Extras, Purpose},
    tree::Arena,
};
use rustix::time::{ClockId, clock_gettime};
use slow::Moments;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use threads::Threads;
use tokio::sync::Notify;
use usdt::Usdt;
use walked::Walked;
use weave::Weave;

/// Compiled code must be read before the JVM frees it.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// While the kernel's buffer is filling fast.
const SHORT_POLL_INTERVAL: Duration = Duration::from_millis(20);
const CHUNK_NS: u64 = 1_000_000_000;

const PROBES_ARE_SLOW: &str = "HotSpot's method probes cost microseconds a call. --trace PATTERN, on a JVM without \
    their flag, costs nanoseconds.";
const APPROXIMATE: &str = "Time among inlined methods is approximate: this JVM records them only at safepoints. Start it \
                           with -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints for the exact split.";

pub struct Capture<'a> {
    target: &'a Target,
    jvm: Jvm,
    plan: Plan,
    kernel: Kernel,
    helper: Option<Helper>,
    /// False if it is only there to hold the JVM at its exit.
    is_helper_serving: bool,
    budget: Option<Budget>,
    /// The class of each object, by its id less one.
    object_classes: Vec<String>,
    /// Each is present for its own source.
    usdt: Option<Usdt>,
    weave: Option<Weave>,
    walked: Walked,
    nodes: Nodes,
    moments: Moments,
    /// Since the last chunk.
    waits: BTreeMap<(Option<ThreadId>, Activity, bool), Wait>,
    threads: Threads,
    run: Run,
    /// The next one, as far as it has been filled.
    chunk: Chunk,
    said: Said,
    started_ns: u64,
    harvested_ns: u64,
    is_busy: bool,
    /// Signalled when the JVM is about to exit. It waits for [`Self::finish`].
    pub dying: Arc<Notify>,
}

fn clock_ns(clock: ClockId) -> u64 {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_nanos() as u64
}

fn unavailable(plan: &Plan) -> Option<String> {
    let what = match [Event::SafepointEnd, Event::Synchronized].map(|event| plan.safepoints.has(event)) {
        [false, _] => "Safepoints are not shown: this JDK has neither USDT probes nor symbols.",
        [true, false] => {
            "Time to safepoint, and the thread that arrived last, are not shown: this JDK has no symbols."
        }
        [true, true] => return None,
    };
    Some(what.into())
}

impl<'a> Capture<'a> {
    /// `waiting` is the helper of a JVM that is only starting, and that then waits for [`Self::release`].
    pub fn start(target: &'a Target, jvm: Jvm, plan: &Plan, waiting: Option<Helper>) -> Result<Self> {
        let was_started = waiting.is_some();
        let mut command = target.command_line();
        if was_started && command.len() > 1 {
            // Our own -agentpath.
            command.remove(1);
        }
        let about = model::Jvm { pid: target.pid, version: jvm.version(), command, was_started };
        let budget = plan.budget(was_started);
        let left_out = if budget.is_some() && !was_started {
            budget::scout(target, &plan.request)?
        } else {
            Default::default()
        };
        let extras = Extras { latency: plan.request.latency, objects: plan.request.objects };
        let mut capture = Self {
            kernel: Kernel::attach(target, &jvm, plan)?,
            threads: Threads::new(&target.namespace()?),
            run: Run {
                source: plan.source,
                jvm: about,
                budget,
                slow: plan.slow_limits(),
                has_safepoints: plan.safepoints.has(Event::SafepointEnd),
                has_objects: plan.request.objects,
                notes: unavailable(plan).into_iter().collect(),
                ..Run::default()
            },
            plan: plan.clone(),
            moments: Moments::default(),
            waits: BTreeMap::new(),
            usdt: (plan.source == Source::Usdt).then(|| Usdt::new(&plan.method_sites)),
            weave: (plan.source == Source::Weave).then(|| Weave::new(plan.request.selection.clone(), extras)),
            walked: Walked::default(),
            helper: None,
            is_helper_serving: false,
            budget: budget.map(Budget::new),
            object_classes: Vec::new(),
            nodes: Nodes::default(),
            chunk: Chunk::default(),
            said: Said::default(),
            started_ns: 0,
            harvested_ns: 0,
            is_busy: false,
            dying: Arc::default(),
            target,
            jvm,
        };
        capture.weave.iter().for_each(|weave| weave.weaver().left_out.clone_from(&left_out));
        capture.walked.keeps_samples = plan.request.slow.is_some();
        match plan.source {
            Source::Sample => capture.start_sampling(plan, waiting)?,
            Source::Usdt => capture.start_probing(plan, waiting)?,
            Source::Weave => {
                capture.start_weaving(plan, waiting).context("cannot use --trace on this JVM")?
            }
        }
        Ok(capture)
    }

    fn start_sampling(&mut self, plan: &Plan, waiting: Option<Helper>) -> Result<()> {
        if waiting.is_some() {
            self.open_helper(
                plan,
                waiting,
                if self.wants_sampler() { Purpose::Describing } else { Purpose::Holding },
            )?;
        } else {
            self.prepare_walker()?;
            self.run.is_approximate = !self.jvm.is_on(plan::DEBUG_INFO);
            self.run.notes.extend(self.run.is_approximate.then(|| APPROXIMATE.into()));
            if self.wants_sampler() {
                // There is another way to sample allocations.
                let _ = self
                    .open_helper(plan, None, Purpose::Describing)
                    .inspect_err(|error| log::debug!("{error:#}"));
            }
        }
        self.begin_with_jvm()
    }

    /// The run covers a starting JVM's first instruction, but the helper can do nothing until just before `main`.
    fn begin_with_jvm(&mut self) -> Result<()> {
        if self.run.jvm.was_started {
            self.begin();
            self.run_up_to_main()?;
        }
        self.walked.prepare(&self.jvm, &self.kernel);
        self.start_allocations()?;
        if !self.run.jvm.was_started {
            self.begin();
        }
        Ok(())
    }

    fn start_probing(&mut self, plan: &Plan, waiting: Option<Helper>) -> Result<()> {
        match self.open_helper(plan, waiting, Purpose::Describing) {
            Err(error) if !self.run.jvm.was_started => {
                self.run.notes.push(format!("Source files, lines and loaders are missing: {error:#}."));
            }
            other => other?,
        }
        self.run.notes.push(PROBES_ARE_SLOW.into());
        self.begin_with_jvm()
    }

    fn start_weaving(&mut self, plan: &Plan, waiting: Option<Helper>) -> Result<()> {
        self.open_helper(plan, waiting, Purpose::Weaving)?;
        self.run_up_to_main()?;
        self.prepare_walker()?;
        self.jvm.discard_warning().inspect(|warning| crate::say(warning));
        if let (Some(weave), Some(helper)) = (&mut self.weave, &self.helper) {
            weave.start(self.target, &self.jvm, plan, &mut self.kernel, helper, self.run.jvm.was_started)?;
        }
        self.start_allocations()?;
        self.begin();
        Ok(())
    }

    fn prepare_walker(&mut self) -> Result<()> {
        let version = self.run.jvm.version.as_deref().unwrap_or("of unknown version");
        ensure!(
            self.walked.prepare(&self.jvm, &self.kernel),
            "jvmprobe does not know the stack frames of JDK {version}; try a newer jvmprobe"
        );
        Ok(())
    }

    fn open_helper(&mut self, plan: &Plan, waiting: Option<Helper>, purpose: Purpose) -> Result<()> {
        let mut helper = match (waiting, self.jvm.agent_obstacle()) {
            (Some(helper), _) => helper,
            (None, Some(obstacle)) => bail!("the helper cannot be loaded, since {obstacle}"),
            (None, None) => Helper::greet(attach::load_helper(self.target, HELPER_LIBRARY, || {
                self.jvm.reopens_attach_socket()
            })?)?,
        };
        let mut weave = self.weave.as_ref().map(Weave::class_handler);
        helper.open(purpose, Arc::clone(&self.dying), move |loader, bytes| weave.as_mut()?(loader, bytes))?;
        for &(flag, value) in &plan.flags {
            helper.call::<()>(&Command::SetFlag { address: flag.address, value })?;
        }
        (self.helper, self.is_helper_serving) = (Some(helper), purpose != Purpose::Holding);
        Ok(())
    }

    fn run_up_to_main(&self) -> Result<()> {
        let Some(helper) = self.serving_helper().filter(|_| self.run.jvm.was_started) else {
            return Ok(());
        };
        helper.resume().and_then(|()| helper.answer()).context("the JVM ended before it had started")
    }

    fn begin(&mut self) {
        self.loader_time();
        self.run.started_ns = clock_ns(ClockId::Realtime);
        self.started_ns = clock_ns(ClockId::Monotonic);
        self.kernel.control().started_ns.set(self.started_ns);
        self.kernel.control().running.set(1);
        // Classes are woven at different moments, and all must start counting at the same one.
        self.kernel.header().inspect(|header| header.live.set(1));
    }

    /// Lets a starting JVM go on.
    pub fn release(&mut self) -> Result<()> {
        self.helper.as_ref().map_or(Ok(()), Helper::resume)?;
        // The walker is needed from the first bytecode, some milliseconds from now.
        for _ in 0..1000 {
            if self.walked.prepare(&self.jvm, &self.kernel)
                || self.target.exits_within(Duration::from_millis(2))
            {
                break;
            }
        }
        Ok(())
    }

    fn serving_helper(&self) -> Option<&Helper> {
        self.helper.as_ref().filter(|_| self.is_helper_serving)
    }

    /// What is being traced, to follow the word "Tracing".
    pub fn subject(&self) -> String {
        match self.weave.as_ref().map(Weave::counts) {
            None if self.usdt.is_some() => "every method, through HotSpot's own probes,".into(),
            None => "all threads, by sampling,".into(),
            Some((0, _, 0)) => "0 methods so far".into(),
            Some((methods, classes, 0)) => format!("{methods} methods of {classes} classes"),
            Some((methods, classes, skipped)) => {
                format!("{methods} methods of {classes} classes ({skipped} left out)")
            }
        }
    }

    pub fn warnings(&self) -> &[String] {
        match &self.weave {
            Some(weave) => &weave.warnings,
            None if self.usdt.is_some() => &self.run.notes,
            None => &[],
        }
    }

    /// When [`Self::poll`] should next be called.
    pub fn poll_interval(&self) -> Duration {
        if self.is_busy { SHORT_POLL_INTERVAL } else { POLL_INTERVAL }
    }

    /// Gives a chunk about once a second.
    pub fn poll(&mut self) -> Option<Chunk> {
        self.drain();
        // A new period starts the timer again, so it must not come too often.
        if !self.is_busy || fastrand::u8(..10) == 0 {
            self.kernel.timer.vary();
        }
        let elapsed_ns = clock_ns(ClockId::Monotonic) - self.started_ns;
        // The budget must not wait a second for its first figures.
        let is_urgent = self.budget.is_some() && elapsed_ns < CHUNK_NS;
        if elapsed_ns < self.harvested_ns + if is_urgent { CHUNK_NS / 5 } else { CHUNK_NS } {
            return None;
        }

        if self.harvested_ns == 0 {
            self.survey_threads();
        }
        self.name_threads(self.harvested_ns == 0);
        self.harvested_ns = elapsed_ns;
        Some(self.harvest(None))
    }

    /// Whether there is nothing left to trace.
    pub fn has_ended(&self) -> bool {
        let has_lost_helper = self.weave.is_some() && !self.helper.as_ref().is_some_and(Helper::is_connected);
        has_lost_helper || self.target.exits_within(Duration::ZERO)
    }

    fn survey_threads(&mut self) {
        self.threads.survey(&self.jvm, &self.walked.heap.unwrap_or_default(), self.target.tasks());
    }

    /// Has the helper name the threads that have ended and, if asked, the live ones.
    fn name_threads(&mut self, live: bool) {
        self.jvm.memory.refresh();
        if let Some(threads) =
            self.serving_helper().and_then(|helper| helper.call(&Command::Threads { live }).ok())
        {
            self.threads.hear_from_helper(&self.jvm, threads);
        }
        self.collect_objects();
        if let (Some(usdt), Some(helper)) = (&mut self.usdt, &self.helper) {
            usdt.describe(&self.jvm, helper);
        }
    }

    /// Stops tracing, and leaves the JVM as it was found.
    pub fn finish(mut self) -> Chunk {
        self.drain();
        self.chunk.figures.loader_ns = self.loader_time();
        // Afterwards, a new thread would pass for one that had slept all along.
        self.survey_threads();
        let survey = self.survey_sleepers();
        let is_frozen =
            self.serving_helper().is_some_and(|helper| helper.call::<()>(&Command::Freeze).is_ok());
        self.kernel.control().running.set(0);
        let ended_ns = clock_ns(ClockId::Monotonic);
        self.drain();
        self.name_threads(true);
        // This spares the JVM the traps while the report is made.
        [Event::MethodEntry, Event::MethodReturn, Event::Allocated]
            .into_iter()
            .for_each(|event| self.kernel.programs.detach(event));
        if let (Some(weave), Some(helper)) = (&self.weave, &self.helper) {
            self.run.notes.extend(weave.conclude(helper));
        }
        let unrestored = self.serving_helper().and_then(|helper| helper.call::<u32>(&Command::Close).ok());
        self.chunk.figures.lost.push((Lost::UnrestoredClasses, unrestored.unwrap_or(0).into()));
        self.helper = None;
        if self.weave.is_some() && !is_frozen && !self.target.exits_within(POLL_INTERVAL) {
            self.run.was_cut_short = true;
            self.run.notes.push("Counting stopped early: the JVM and jvmprobe lost contact.".into());
        }
        self.harvest(Some((ended_ns, survey)))
    }
}
