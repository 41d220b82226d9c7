//! The loader's end of the two sockets to the helper.

use anyhow::{Context, Result, anyhow};
use probe_common::protocol::{Channel, Class, Command, Event, Loader, Purpose, Reply, Woven};
use serde::de::DeserializeOwned;
use std::{
    cell::Cell,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, mpsc},
    time::Duration,
};
use tokio::sync::Notify;

pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/helper.so"));

/// Outlasts a long garbage collection, or the retransformation of a large application.
const TIMEOUT: Duration = Duration::from_secs(120);
/// Keeps each answer well under the limit of a message.
const DESCRIBED_AT_ONCE: usize = 4000;

pub struct Helper {
    commands: Channel,
    is_connected: Cell<bool>,
    /// A dying JVM is held until this is dropped.
    hold: Option<mpsc::Sender<()>>,
}

impl Helper {
    /// Waits for the helper's greeting.
    pub fn greet(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let helper = Self { commands: Channel(socket), is_connected: Cell::new(true), hold: None };
        helper.answer::<()>()?;
        Ok(helper)
    }

    /// Starts answering the JVM's events: `weave` gets a loader's name and class bytes.
    pub fn open(
        &mut self,
        purpose: Purpose,
        dying: Arc<Notify>,
        mut weave: impl FnMut(Loader, &[u8]) -> Option<Woven> + Send + 'static,
    ) -> Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        let (hold, released) = mpsc::channel();
        self.hold = Some(hold);
        std::thread::spawn(move || -> std::io::Result<()> {
            let events = Channel(ours);
            loop {
                match events.receive()? {
                    Event::Class { loader, bytes } => events.send(&weave(loader, &bytes), &[])?,
                    Event::Dying => {
                        dying.notify_one();
                        let _ = released.recv();
                        events.send(&(), &[])?;
                    }
                }
            }
        });
        self.call_with(&Command::Open(purpose), &[theirs.as_fd()])
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected.get()
    }

    pub fn call<T: DeserializeOwned>(&self, command: &Command) -> Result<T> {
        self.call_with(command, &[])
    }

    pub fn call_with<T: DeserializeOwned>(
        &self,
        command: &Command,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<T> {
        self.checked(self.commands.send(command, descriptors))?;
        self.answer()
    }

    pub fn describe(&self, classes: impl IntoIterator<Item = String>) -> Result<Vec<Class>> {
        let names: Vec<_> = classes.into_iter().collect();
        let batches = names
            .chunks(DESCRIBED_AT_ONCE)
            .map(|names| self.call(&Command::Describe { names: names.into() }));
        Ok(batches.collect::<Result<Vec<Vec<Class>>>>()?.into_iter().flatten().collect())
    }

    /// Lets a starting JVM go on.
    pub fn resume(&self) -> Result<()> {
        self.checked(self.commands.send(&Command::Resume, &[]))
    }

    pub fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        self.checked(self.commands.receive::<Reply<T>>())?.map_err(|message| anyhow!("{message}"))
    }

    /// After a failure, answers could no longer be matched with commands.
    fn checked<T>(&self, result: std::io::Result<T>) -> Result<T> {
        if result.is_err() {
            self.is_connected.set(false);
            let _ = self.commands.0.shutdown(std::net::Shutdown::Both);
        }
        result.context("lost contact with the helper in the JVM")
    }
}
