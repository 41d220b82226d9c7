//! One run: serves the loader's commands, and undoes everything when the loader goes, however it goes.

use crate::{
    allocations, callers, classes, guarded,
    jvmti::{Event as JvmEvent, Jvmti, jvmti, with_env},
    lock, memory, objects, panic_if_asked, probe, threads,
};
use anyhow::{Context, Result, bail, ensure};
use jni::{Env, JavaVM, sys};
use probe_common::protocol::{Channel, Command, Event, PATIENCE, Purpose, Reply, SILENCE};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    ptr::null_mut,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU8, Ordering::SeqCst},
    },
};

static BUSY: AtomicBool = AtomicBool::new(false);
static DYING: AtomicBool = AtomicBool::new(false);
static EVENTS: Mutex<Option<Channel>> = Mutex::new(None);
/// The command socket, which is shut down to end the run.
static COMMANDS: Mutex<Option<UnixStream>> = Mutex::new(None);
/// A run that waits for a starting JVM to be ready.
static WAITING: Mutex<Option<Session>> = Mutex::new(None);

/// HotSpot's limit. It allocates local references as they are made, whatever is asked for here.
const LOCAL_REFERENCES: usize = 65_000;

struct Session {
    commands: Channel,
    /// Each changed flag, with its old value.
    flags: Vec<(&'static AtomicU8, u8)>,
    is_open: bool,
}

enum Next {
    Resume,
    End,
}

/// Holds the JVM, which has run no Java code yet, until the loader is ready.
pub fn start_with_jvm(socket: UnixStream) -> Result<()> {
    let mut session = Session::begin(socket)?;
    match session.serve(None) {
        Next::Resume if session.is_open => {
            jvmti()?.notify(JvmEvent::VmInit, true)?;
            *lock(&WAITING) = Some(session);
        }
        // Its flags and its event socket stay until the JVM exits.
        Next::Resume => std::mem::forget(session),
        Next::End => {}
    }
    Ok(())
}

/// Holds the JVM once more, just before `main`, so that classes can be woven.
pub fn jvm_started(env: &mut Env<'_>) -> Result<()> {
    let mut session = lock(&WAITING).take().context("no run is waiting")?;
    session.commands.send(&Reply::Ok(()), &[])?;
    match guarded(|| Ok(session.serve(Some(env)))) {
        Some(Next::Resume) => spawn(session),
        Some(Next::End) | None => session.close(env).map(drop),
    }
}

pub fn start_in_background(socket: UnixStream) -> Result<()> {
    spawn(Session::begin(socket)?)
}

pub fn jvm_dying() -> Result<()> {
    ensure!(!DYING.swap(true, SeqCst), "the loader knows already");
    ask::<()>(&Event::Dying).map(drop)
}

/// Ends the run from any thread. The loader then knows that its counts are incomplete.
pub fn abandon() {
    if let Some(commands) = lock(&COMMANDS).as_ref() {
        let _ = commands.shutdown(Shutdown::Both);
    }
}

/// Puts a question to the loader. If it fails to answer in time, the run ends.
pub fn ask<T: DeserializeOwned>(event: &Event) -> Result<T> {
    let mut events = lock(&EVENTS);
    let channel = events.as_ref().context("the run is over")?;
    let answer = channel.send(event, &[]).and_then(|()| channel.receive());
    if answer.is_err() {
        abandon();
        *events = None;
    }
    Ok(answer?)
}

fn spawn(mut session: Session) -> Result<()> {
    let work = move || {
        as_daemon_thread(|env| {
            guarded(|| {
                while matches!(session.serve(Some(env)), Next::Resume) {}
                Ok(())
            });
            let unrestored = env.with_local_frame(LOCAL_REFERENCES, |env| session.close(env));
            session.restore_flags();
            session.reply(unrestored)
        })
    };
    std::thread::Builder::new().name("jvmprobe".into()).spawn(move || guarded(work))?;
    Ok(())
}

/// The `jni` crate attaches only non-daemon threads, which would keep the JVM from exiting.
fn as_daemon_thread(work: impl FnOnce(&mut Env<'_>) -> Result<()>) -> Result<()> {
    let vm = JavaVM::singleton()?.get_raw();
    let name = c"jvmprobe".as_ptr().cast_mut();
    let mut arguments = sys::JavaVMAttachArgs { version: sys::JNI_VERSION_1_8, name, group: null_mut() };
    let mut env = null_mut();
    // SAFETY: `vm` is the live JVM, and `env` is used only on this thread, between attach and detach.
    unsafe {
        let status = ((**vm).v1_4.AttachCurrentThreadAsDaemon)(vm, &mut env, (&raw mut arguments).cast());
        ensure!(status == sys::JNI_OK, "cannot attach a thread");
        with_env(env.cast(), work);
        ((**vm).v1_4.DetachCurrentThread)(vm);
    }
    Ok(())
}

impl Session {
    fn begin(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(SILENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let commands = Channel(socket);
        if BUSY.swap(true, SeqCst) {
            let refusal = "another jvmprobe is tracing this JVM; wait for it to finish";
            commands.send(&Reply::<()>::Err(refusal.into()), &[])?;
            bail!(refusal);
        }
        let session = Self { commands, flags: Vec::new(), is_open: false };
        panic_if_asked("attach");
        session.reply(Ok(()))?;
        Ok(session)
    }

    fn reply<T: Serialize>(&self, result: Result<T>) -> Result<()> {
        Ok(self.commands.send(&result.map_err(|error| format!("{error:#}")), &[])?)
    }

    /// `env` is `None` before the JVM has started.
    fn serve(&mut self, mut env: Option<&mut Env<'_>>) -> Next {
        loop {
            let Ok((command, descriptors)) = self.commands.receive_with_descriptors() else {
                return Next::End;
            };
            let replied = match (command, &mut env) {
                (Command::Resume, _) => return Next::Resume,
                (Command::Close, _) => return Next::End,
                (Command::Open(purpose), _) => {
                    let opened = self.open(purpose, descriptors);
                    self.reply(opened)
                }
                (Command::SetFlag { address, value }, _) => {
                    // SAFETY: the loader found a `bool` flag here; flags live as long as the JVM.
                    let flag = unsafe { AtomicU8::from_ptr(address as *mut u8) };
                    self.flags.push((flag, flag.swap(value.into(), SeqCst)));
                    self.reply(Ok(()))
                }
                (command, Some(env)) => {
                    env.with_local_frame(LOCAL_REFERENCES, |env| self.execute(env, command, descriptors))
                }
                (_, None) => return Next::End,
            };
            if replied.is_err() {
                return Next::End;
            }
        }
    }

    fn execute(&self, env: &mut Env<'_>, command: Command, descriptors: Vec<OwnedFd>) -> Result<()> {
        match command {
            Command::Map { capacity, extras } => self.reply(memory::map(capacity, extras, &descriptors)),
            Command::SampleAllocations => self.reply(allocations::begin()),
            Command::ObjectCalls => self.reply(objects::report()),
            Command::Install { name, class, prefixes, classes_per_pause } => self.reply(
                probe::install(env, &name, &class)
                    .and_then(|()| threads::follow(env))
                    .and_then(|()| classes::intercept(name, prefixes, classes_per_pause)),
            ),
            Command::ListClasses => self.reply(classes::list(env)),
            Command::Describe { names } => self.reply(classes::describe(env, names)),
            Command::Retransform { names } => {
                self.reply(classes::retransform(env, &names.into_iter().collect()))
            }
            Command::Threads { live } => {
                panic_if_asked("command");
                callers::close_gates();
                self.reply(threads::report(env, live))
            }
            Command::Freeze => self.reply(memory::freeze()),
            _ => bail!("handled by the caller"),
        }
    }

    fn open(&mut self, purpose: Purpose, mut descriptors: Vec<OwnedFd>) -> Result<()> {
        let events = UnixStream::from(descriptors.pop().context("no event socket")?);
        events.set_read_timeout(Some(PATIENCE))?;
        events.set_write_timeout(Some(PATIENCE))?;
        *lock(&EVENTS) = Some(Channel(events));
        *lock(&COMMANDS) = Some(self.commands.0.try_clone()?);
        if purpose == Purpose::Holding {
            return Ok(());
        }
        let jvmti = Jvmti::open(purpose == Purpose::Weaving)?;
        self.is_open = true;
        jvmti.notify(JvmEvent::VmDeath, true)?;
        jvmti.notify(JvmEvent::ThreadEnd, true)
    }

    /// Returns the number of classes that stay woven.
    fn close(&mut self, env: &mut Env<'_>) -> Result<u32> {
        if !self.is_open || DYING.load(SeqCst) {
            return Ok(0);
        }
        // Each step is tried even if an earlier one fails.
        let frozen = memory::freeze().and(objects::forget()).and(allocations::forget());
        *lock(&EVENTS) = None;
        let unrestored = classes::restore(env);
        let quiet = threads::forget().and(jvmti()?.notify(JvmEvent::VmDeath, false));
        frozen.and(quiet).and(unrestored)
    }

    fn restore_flags(&mut self) {
        for (flag, old) in self.flags.drain(..).rev() {
            flag.store(old, SeqCst);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.restore_flags();
        *lock(&EVENTS) = None;
        *lock(&COMMANDS) = None;
        BUSY.store(false, SeqCst);
    }
}
