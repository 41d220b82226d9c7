//! Runs the plan against a live JVM, and turns what it gathers into a [`Profile`].

mod assemble;
mod btf;
mod contexts;
mod frames;
mod helper;
mod kernel;
mod multi_uprobe;
mod native;
mod placing;
mod samples;
mod stacks;
mod threads;
mod timer;
mod usdt;
mod walked;
mod weave;
mod weaver;

pub use helper::{Helper, LIBRARY as HELPER_LIBRARY};

use crate::{
    hotspot::{Jvm, decode},
    model::{self, Lost, Profile, Source},
    plan::{self, Plan},
    target::{Target, attach},
};
use anyhow::{Context, Result, bail, ensure};
use kernel::Kernel;
use probe_common::{
    kernel::{Sample, StackHeader, Text, Thread, ThreadEnded, tag},
    protocol::{Command, Purpose},
    tree::Key,
    walk::Frame,
};
use rustix::time::{ClockId, clock_gettime};
use samples::Samples;
use std::{sync::Arc, time::Duration};
use threads::Threads;
use tokio::sync::Notify;
use usdt::Usdt;
use walked::Walked;
use weave::Weave;
use zerocopy::FromBytes;

/// How often [`Capture::poll`] should be called: compiled code must be read before the JVM frees it.
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Slower chores are done at every so many polls.
const POLLS_PER_SECOND: u32 = 5;

const APPROXIMATE: &str = "Time among inlined methods is approximate: this JVM records them only at safepoints. Start it \
                           with -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints for the exact split.";

pub struct Capture<'a> {
    target: &'a Target,
    jvm: Jvm,
    kernel: Kernel,
    helper: Option<Helper>,
    /// Each is present for its own source.
    usdt: Option<Usdt>,
    weave: Option<Weave>,
    walked: Walked,
    samples: Samples,
    threads: Threads,
    /// Kept until the helper has had the chance to name them.
    ended: Vec<Thread>,
    profile: Profile,
    started_ns: u64,
    loader_started_ns: u64,
    polls: u32,
    /// Signalled when the JVM is about to exit. It waits for [`Self::finish`].
    pub dying: Arc<Notify>,
}

fn clock_ns(clock: ClockId) -> u64 {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_nanos() as u64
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
        let mut capture = Self {
            kernel: Kernel::attach(target, &jvm, plan)?,
            threads: Threads::new(&target.namespace()?),
            profile: Profile { source: plan.source, jvm: about, ..Profile::default() },
            usdt: (plan.source == Source::Usdt).then(|| Usdt::new(&plan.sites)),
            weave: (plan.source == Source::Weave).then(|| Weave::new(plan.selection.clone())),
            walked: Walked::new(),
            helper: None,
            samples: Samples::default(),
            ended: Vec::new(),
            started_ns: 0,
            loader_started_ns: 0,
            polls: 0,
            dying: Arc::default(),
            target,
            jvm,
        };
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
            self.open_helper(plan, waiting, Purpose::Holding)?;
        } else {
            self.prepare_walker()?;
            self.profile.is_approximate = !self.jvm.is_on(plan::DEBUG_INFO);
            self.profile.notes.extend(self.profile.is_approximate.then(|| APPROXIMATE.into()));
        }
        self.begin();
        Ok(())
    }

    fn start_probing(&mut self, plan: &Plan, waiting: Option<Helper>) -> Result<()> {
        match self.open_helper(plan, waiting, Purpose::Describing) {
            Err(error) if !self.profile.jvm.was_started => {
                self.profile.notes.push(format!("Source files, lines and loaders are missing: {error:#}."));
            }
            other => other?,
        }
        self.begin();
        self.run_up_to_main()
    }

    fn start_weaving(&mut self, plan: &Plan, waiting: Option<Helper>) -> Result<()> {
        self.open_helper(plan, waiting, Purpose::Weaving)?;
        self.run_up_to_main()?;
        self.prepare_walker()?;
        if let (Some(weave), Some(helper)) = (&mut self.weave, &self.helper) {
            weave.start(self.target, &self.jvm, &mut self.kernel, helper, self.profile.jvm.was_started)?;
        }
        self.begin();
        Ok(())
    }

    fn prepare_walker(&mut self) -> Result<()> {
        let version = self.profile.jvm.version.as_deref().unwrap_or("of unknown version");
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
        self.helper = Some(helper);
        Ok(())
    }

    fn run_up_to_main(&self) -> Result<()> {
        let Some(helper) = self.helper.as_ref().filter(|_| self.profile.jvm.was_started) else {
            return Ok(());
        };
        helper.resume().and_then(|()| helper.answer()).context("the JVM ended before it had started")
    }

    fn begin(&mut self) {
        self.loader_started_ns = clock_ns(ClockId::ProcessCPUTime);
        self.started_ns = clock_ns(ClockId::Monotonic);
        self.kernel.set_running(true);
    }

    /// Lets a starting JVM go on.
    pub fn release(&mut self) -> Result<()> {
        self.helper.as_ref().map_or(Ok(()), Helper::resume)?;
        // The walker is needed from the first bytecode, some milliseconds from now.
        for _ in 0..1000 {
            if self.usdt.is_some()
                || self.walked.prepare(&self.jvm, &self.kernel)
                || self.target.exits_within(Duration::from_millis(2))
            {
                break;
            }
        }
        Ok(())
    }

    /// The helper, unless it is only there to hold the JVM at its exit.
    fn serving_helper(&self) -> Option<&Helper> {
        self.helper.as_ref().filter(|_| self.profile.source != Source::Sample)
    }

    /// What is being traced, to follow the word "Tracing".
    pub fn subject(&self) -> String {
        match self.weave.as_ref().map(Weave::counts) {
            None if self.usdt.is_some() => "every method, through HotSpot's own probes,".into(),
            None => "all threads, by sampling,".into(),
            Some((0, _, 0)) => "0 methods so far".into(),
            Some((methods, classes, 0)) => format!("{methods} methods of {classes} classes"),
            Some((methods, classes, skipped)) => {
                format!("{methods} methods of {classes} classes ({skipped} skipped)")
            }
        }
    }

    pub fn warnings(&self) -> &[String] {
        match &self.weave {
            Some(weave) => &weave.warnings,
            None if self.usdt.is_some() => &self.profile.notes,
            None => &[],
        }
    }

    /// What has been gathered so far, and of what.
    pub fn progress(&self) -> (u64, &'static str) {
        match self.profile.source {
            Source::Sample => (self.kernel.cached_stack_counts() + self.walked.walks.samples, "samples"),
            Source::Usdt | Source::Weave => (contexts::calls(&self.kernel.trees()), "calls"),
        }
    }

    /// Returns false if the run cannot go on.
    pub fn poll(&mut self) -> bool {
        self.drain();
        self.polls += 1;
        if self.polls.is_multiple_of(POLLS_PER_SECOND) {
            self.kernel.timer.vary();
            self.name_threads(false);
        }
        self.weave.is_none() || self.helper.as_ref().is_some_and(Helper::is_connected)
    }

    fn drain(&mut self) {
        let records = self.kernel.records();
        self.jvm.memory.refresh();
        if self.usdt.is_none() {
            self.walked.prepare(&self.jvm, &self.kernel);
        }
        for record in records {
            self.absorb(&record);
        }
    }

    fn absorb(&mut self, record: &[u8]) -> Option<()> {
        match u32::read_from_prefix(record).ok()?.0 {
            tag::SAMPLE => {
                let sample = Sample::read_from_prefix(record).ok()?.0;
                self.samples.add(sample.thread, self.usdt.as_mut()?.locate(&self.kernel, &sample), 1);
            }
            tag::STACK => {
                let (header, frames) = StackHeader::read_from_prefix(record).ok()?;
                let frames: Vec<_> =
                    frames.chunks(size_of::<Frame>()).flat_map(Frame::read_from_bytes).collect();
                let stack = self.walked.name(self.target, &self.jvm, &frames);
                self.walked.absorb(&header, &stack, self.weave.as_ref(), &self.kernel, &mut self.samples);
                if self.weave.is_none() {
                    self.threads.meet(&self.jvm, header.thread, header.java_thread);
                }
            }
            tag::THREAD_ENDED => self.ended.push(ThreadEnded::read_from_prefix(record).ok()?.0.thread),
            tag => {
                let (header, copied) = Text::read_from_prefix(record).ok()?;
                let text = match header.uncopied_at {
                    0 => copied.get(..header.length as usize)?.to_vec(),
                    address => self.jvm.memory.bytes(address, header.length as usize)?,
                };
                match tag {
                    tag::CLASS_NAME..=tag::DESCRIPTOR => {
                        self.usdt.as_mut()?.name(tag, header.subject as Key, text)
                    }
                    _ => self.threads.name(header.subject, decode(&text), tag == tag::DAEMON_THREAD_NAME),
                }
            }
        }
        Some(())
    }

    /// Names the threads that have ended and, if asked, the live ones.
    fn name_threads(&mut self, live: bool) {
        match self.serving_helper().and_then(|helper| helper.call(&Command::Threads { live }).ok()) {
            Some(threads) => {
                self.jvm.memory.refresh();
                self.threads.describe(&self.jvm, threads);
            }
            None if live => self.threads.survey(&self.jvm),
            None => {}
        }
        if let (Some(usdt), Some(helper)) = (&mut self.usdt, &self.helper) {
            usdt.describe(&self.jvm, helper);
        }
        for thread in std::mem::take(&mut self.ended) {
            self.add_thread(&thread, false);
        }
    }

    fn add_thread(&mut self, thread: &Thread, alive: bool) {
        self.threads.add(thread, alive);
        self.walked.add_dropped(thread, self.weave.is_some(), &mut self.samples);
    }

    /// Stops tracing, and leaves the JVM as it was found.
    pub fn finish(mut self) -> Result<Profile> {
        let is_frozen =
            self.serving_helper().is_some_and(|helper| helper.call::<()>(&Command::Freeze).is_ok());
        self.kernel.set_running(false);
        let ended_ns = clock_ns(ClockId::Monotonic);
        self.profile.duration_ns = ended_ns - self.started_ns;
        self.drain();
        self.profile.overhead.loader_ns = clock_ns(ClockId::ProcessCPUTime) - self.loader_started_ns;

        let (live, tasks) = (self.kernel.live_threads(), self.target.tasks());
        self.name_threads(true);
        self.kernel.detach_method_probes();
        if let (Some(weave), Some(helper)) = (&self.weave, &self.helper) {
            self.profile.notes.extend(weave.conclude(helper));
        }
        let unrestored = self.serving_helper().and_then(|helper| helper.call::<u32>(&Command::Close).ok());
        self.profile.lose(Lost::UnrestoredClasses, unrestored.unwrap_or(0).into());
        self.helper = None;
        let was_cut_short = self.weave.is_some() && !is_frozen && !self.target.exits_within(POLL_INTERVAL);
        if was_cut_short {
            self.profile.notes.push("Counting stopped early: the JVM and jvmprobe lost contact.".into());
        }

        live.iter().for_each(|thread| self.add_thread(thread, true));
        self.threads.add_idle(tasks);
        let mut profile = self.assemble(&live, ended_ns)?;
        let is_partial = was_cut_short || profile.lost.contains_key(&Lost::UncountedCalls);
        profile.methods.iter_mut().for_each(|method| method.partial |= is_partial && method.traced);
        Ok(profile)
    }
}
