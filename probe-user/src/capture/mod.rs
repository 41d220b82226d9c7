//! Runs the plan against a live JVM, and turns what it gathers into a [`Profile`].

mod btf;
mod contexts;
mod helper;
mod inlining;
mod kernel;
mod multi_uprobe;
mod samples;
mod threads;
mod usdt;
mod weave;
mod weaver;

pub use helper::{Helper, LIBRARY as HELPER_LIBRARY};

use crate::{
    hotspot::{Jvm, decode},
    model::{self, Lost, Overhead, Profile},
    plan::{self, Plan},
    target::{Target, attach},
};
use anyhow::{Context, Result, bail};
use contexts::Contexts;
use kernel::Kernel;
use probe_common::{
    kernel::{Loss, Sample, Text, Thread, ThreadEnded, tag},
    protocol::Command,
    tree::Key,
};
use rustix::time::{ClockId, clock_gettime};
use samples::Samples;
use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};
use threads::Threads;
use tokio::sync::Notify;
use usdt::Usdt;
use weave::Weave;
use zerocopy::FromBytes;

/// How often [`Capture::poll`] should be called: compiled code must be read before the JVM frees it.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The helper is asked for news at every so many polls.
const POLLS_PER_QUESTION: u32 = 10;

enum Source {
    Usdt(Usdt),
    Weave(Weave),
}

pub struct Capture<'a> {
    target: &'a Target,
    jvm: Jvm,
    kernel: Kernel,
    helper: Option<Helper>,
    source: Source,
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
        let (source, kind) = match &plan.source {
            plan::Source::Usdt { sites } => (Source::Usdt(Usdt::new(sites)), model::Source::Usdt),
            plan::Source::Weave { selection } => {
                (Source::Weave(Weave::new(selection.clone())), model::Source::Weave)
            }
        };
        let mut command = target.command_line();
        if waiting.is_some() && command.len() > 1 {
            // Our own -agentpath.
            command.remove(1);
        }
        let about = model::Jvm { pid: target.pid, version: jvm.version(), command };
        let mut capture = Self {
            kernel: Kernel::attach(target, &jvm, plan)?,
            threads: Threads::new(&target.namespace()?),
            profile: Profile { source: kind, jvm: about, ..Profile::default() },
            helper: None,
            samples: Samples::default(),
            ended: Vec::new(),
            started_ns: 0,
            loader_started_ns: 0,
            polls: 0,
            dying: Arc::default(),
            target,
            jvm,
            source,
        };

        let is_starting = waiting.is_some();
        match waiting.map_or_else(|| capture.load_helper(), Ok).and_then(|helper| capture.open(helper, plan))
        {
            Ok(helper) => capture.helper = Some(helper),
            Err(error) if plan.is_weaving() || is_starting => {
                return Err(error.context("cannot use --trace on this JVM"));
            }
            Err(error) => {
                capture.profile.notes.push(format!("Source files, lines and loaders are missing: {error:#}."))
            }
        }
        if !plan.is_weaving() {
            capture.begin();
        }
        if let Some(helper) = capture.helper.as_ref().filter(|_| is_starting) {
            helper
                .resume()
                .and_then(|()| helper.answer::<()>())
                .context("the JVM ended before it had started")?;
        }
        if let (Source::Weave(weave), Some(helper)) = (&mut capture.source, &capture.helper) {
            weave.start(&capture.jvm, &capture.kernel, helper, is_starting)?;
            capture.begin();
        }
        Ok(capture)
    }

    fn load_helper(&self) -> Result<Helper> {
        if let Some(obstacle) = self.jvm.agent_obstacle() {
            bail!("the helper cannot be loaded, since {obstacle}");
        }
        Helper::greet(attach::load_helper(self.target, HELPER_LIBRARY, || self.jvm.reopens_attach_socket())?)
    }

    fn open(&self, mut helper: Helper, plan: &Plan) -> Result<Helper> {
        let dying = Arc::clone(&self.dying);
        match &self.source {
            Source::Weave(weave) => helper.open(true, dying, weave.class_handler())?,
            Source::Usdt(_) => helper.open(false, dying, |_, _| None)?,
        }
        for &(flag, value) in &plan.flags {
            helper.call::<()>(&Command::SetFlag { address: flag.address, value })?;
        }
        Ok(helper)
    }

    fn begin(&mut self) {
        self.loader_started_ns = clock_ns(ClockId::ProcessCPUTime);
        self.started_ns = clock_ns(ClockId::Monotonic);
        self.kernel.set_running(true);
    }

    /// Lets a starting JVM run its main class.
    pub fn release(&self) -> Result<()> {
        self.helper.as_ref().map_or(Ok(()), Helper::resume)
    }

    /// What is being traced, to follow the word "Tracing".
    pub fn subject(&self) -> String {
        match &self.source {
            Source::Usdt(_) => "every method, through HotSpot's own probes,".into(),
            Source::Weave(weave) => match weave.counts() {
                (0, _, 0) => "0 methods so far".into(),
                (methods, classes, 0) => format!("{methods} methods of {classes} classes"),
                (methods, classes, skipped) => {
                    format!("{methods} methods of {classes} classes ({skipped} skipped)")
                }
            },
        }
    }

    pub fn warnings(&self) -> &[String] {
        match &self.source {
            Source::Usdt(_) => &self.profile.notes,
            Source::Weave(weave) => &weave.warnings,
        }
    }

    /// The calls counted so far.
    pub fn calls(&self) -> u64 {
        contexts::calls(&self.kernel.trees())
    }

    /// Returns false if the run cannot go on.
    pub fn poll(&mut self) -> bool {
        self.drain();
        self.polls += 1;
        if self.polls.is_multiple_of(POLLS_PER_QUESTION) {
            self.ask_helper(false);
        }
        matches!(self.source, Source::Usdt(_)) || self.helper.as_ref().is_some_and(Helper::is_connected)
    }

    fn drain(&mut self) {
        let records = self.kernel.records();
        self.jvm.memory.refresh();
        for record in records {
            self.absorb(&record);
        }
    }

    fn absorb(&mut self, record: &[u8]) -> Option<()> {
        match u32::read_from_prefix(record).ok()?.0 {
            tag::SAMPLE => {
                let sample = Sample::read_from_prefix(record).ok()?.0;
                let spot = match &mut self.source {
                    Source::Usdt(usdt) => usdt.locate(&self.kernel, &sample),
                    Source::Weave(weave) => weave.locate(&self.jvm, &self.kernel, &sample),
                };
                self.samples.add(sample.thread, spot);
            }
            tag::THREAD_ENDED => self.ended.push(ThreadEnded::read_from_prefix(record).ok()?.0.thread),
            tag => {
                let (header, copied) = Text::read_from_prefix(record).ok()?;
                let text = match header.uncopied_at {
                    0 => copied.get(..header.length as usize)?.to_vec(),
                    address => self.jvm.memory.bytes(address, header.length as usize)?,
                };
                match (tag, &mut self.source) {
                    (tag::CLASS_NAME..=tag::DESCRIPTOR, Source::Usdt(usdt)) => {
                        usdt.name(tag, header.subject as Key, text)
                    }
                    _ => self.threads.name(header.subject, decode(&text), tag == tag::DAEMON_THREAD_NAME),
                }
            }
        }
        Some(())
    }

    fn ask_helper(&mut self, live: bool) {
        if let Some(helper) = &self.helper {
            let threads = helper.call(&Command::Threads { live }).unwrap_or_default();
            self.jvm.memory.refresh();
            self.threads.describe(&self.jvm, threads);
            if let Source::Usdt(usdt) = &mut self.source {
                usdt.describe(&self.jvm, helper);
            }
        }
        for thread in self.ended.drain(..) {
            self.threads.add(&thread, false);
        }
    }

    /// Stops tracing, and leaves the JVM as it was found.
    pub fn finish(mut self) -> Result<Profile> {
        let is_frozen =
            self.helper.as_ref().is_some_and(|helper| helper.call::<()>(&Command::Freeze).is_ok());
        self.kernel.set_running(false);
        let ended_ns = clock_ns(ClockId::Monotonic);
        self.profile.duration_ns = ended_ns - self.started_ns;
        self.drain();
        self.profile.overhead.loader_ns = clock_ns(ClockId::ProcessCPUTime) - self.loader_started_ns;
        self.kernel.detach_method_probes();

        let (live, tasks) = (self.kernel.live_threads(), self.target.tasks());
        self.ask_helper(true);
        if let (Source::Weave(weave), Some(helper)) = (&self.source, &self.helper) {
            self.profile.notes.extend(weave.conclude(helper));
        }
        if let Some(helper) = self.helper.take() {
            self.profile
                .lose(Lost::UnrestoredClasses, helper.call::<u32>(&Command::Close).unwrap_or(0).into());
        }
        let was_cut_short = self.profile.source == model::Source::Weave
            && !is_frozen
            && !self.target.exits_within(POLL_INTERVAL);
        if was_cut_short {
            self.profile.notes.push("Counting stopped early: the JVM and jvmprobe lost contact.".into());
        }

        live.iter().for_each(|thread| self.threads.add(thread, true));
        self.threads.add_idle(tasks);
        let mut profile = self.assemble(&live, ended_ns)?;
        let is_partial = was_cut_short || profile.lost.contains_key(&Lost::UncountedCalls);
        profile.methods.iter_mut().for_each(|method| method.partial |= is_partial);
        Ok(profile)
    }

    fn assemble(self, live: &[Thread], ended_ns: u64) -> Result<Profile> {
        let Self { kernel, source, mut samples, threads, mut profile, .. } = self;
        samples.weigh(threads.cpu());
        profile.overhead = Overhead { probes_ns: samples.in_probes_ns(), ..profile.overhead };
        let unstolen_share = threads.unstolen_share();
        let thread_ids;
        (profile.threads, thread_ids) = threads.finish();

        let mut contexts = Contexts::read(kernel.trees(), |tid| *thread_ids.get(&tid)?);
        for (position, [_, off_cpu_ns]) in kernel.cut_times()? {
            contexts.add_time(position, 0, off_cpu_ns);
        }
        // The time since each thread's last event has not been charged yet.
        for thread in live {
            let away_ns = if thread.left_ns == 0 { 0 } else { ended_ns.saturating_sub(thread.left_ns) };
            contexts.add_time(thread.left_at, 0, away_ns);
            if let Some(frame) =
                kernel.frames().get(thread.stack.top as usize).filter(|_| thread.stack.base != 0)
            {
                contexts.add_time(
                    frame.position(),
                    ended_ns.saturating_sub(thread.off_cpu_ns + away_ns + thread.probed_ns),
                    0,
                );
            }
        }
        for slot in
            kernel.trees().slots.iter().filter(|slot| slot.owner() > 0 && slot.unmounted_ns.get() != 0)
        {
            contexts.add_time(slot.position(), 0, ended_ns.saturating_sub(slot.unmounted_ns.get()));
        }
        match source {
            Source::Usdt(usdt) => usdt.finish(contexts, &samples, unstolen_share, &mut profile),
            Source::Weave(weave) => weave.finish(contexts, &samples, &mut profile),
        }

        for (loss, count) in Loss::ALL.into_iter().zip(&kernel.control().lost) {
            let lost = match loss {
                Loss::EntryWithoutReturn => Lost::MissingReturns,
                Loss::ReturnWithoutEntry => Lost::MissingEntries,
                Loss::EnteredBeforeTracing => Lost::CallsBeforeTracing,
                Loss::CallsWithoutThread => Lost::UncountedCalls,
                Loss::ThreadTableFull => Lost::UntrackedThreadEvents,
                Loss::RingFull => Lost::DroppedRecords,
            };
            profile.lose(lost, count.load(SeqCst));
        }
        Ok(profile)
    }
}
