//! Messages between the loader and the helper.
//!
//! There are two sockets, each strictly question and answer. On the first the loader sends a
//! [`Command`] and the helper's own thread replies. On the second any JVM thread sends an [`Event`] and
//! waits, for [`PATIENCE`] at most. Both ends are always from the same build.

use crate::tree::Key;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

/// The longest that a JVM thread waits for the loader before the helper ends the run.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// The helper ends the run if no command comes for this long, as when the loader is stopped.
pub const SILENCE: Duration = Duration::from_secs(30);
/// Room for the names of some 400,000 classes.
const MAX_MESSAGE: usize = 32 << 20;
const MAX_DESCRIPTORS: usize = 4;

#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Brings the event socket.
    Open(Purpose),
    /// Sets a `bool` flag of the JVM until the run ends.
    SetFlag { address: u64, value: bool },
    /// Lets a starting JVM go on.
    Resume,
    /// Brings the node, detail, slot and histogram maps. Answered with a [`Layout`].
    Map { capacity: u32, extras: Extras },
    /// Answered with the address of the function that each sample is passed to, as `u64`.
    SampleAllocations,
    /// Answered with an [`ObjectCalls`].
    ObjectCalls,
    /// Defines the probe class, and starts sending classes that have one of these prefixes.
    Install { name: String, class: Vec<u8>, prefixes: Vec<String>, classes_per_pause: usize },
    /// Answered with a `Vec<ClassId>`.
    ListClasses,
    /// Answered with a `Vec<Class>`.
    Describe { names: Vec<String> },
    /// Answered with the classes that the JVM refused, as `Vec<(ClassId, String)>`.
    Retransform { names: Vec<String> },
    /// Answered with a `Vec<JavaThread>`: those ended since the last time and, if asked, the live ones.
    Threads { live: bool },
    /// Stops all counting at once.
    Freeze,
    /// Undoes everything. Answered with the number of classes that could not be restored, as `u32`.
    Close,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// Only to set flags for good, and to hold the JVM at its exit. This creates no JVMTI environment.
    Holding,
    Describing,
    Weaving,
}

/// What woven code does beyond counting.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Extras {
    pub latency: bool,
    pub objects: bool,
}

/// What is new since the last time. An object's id is its number among all classes so far, from 1; 0 is none.
#[derive(Default, Serialize, Deserialize)]
pub struct ObjectCalls {
    /// The class of each new object.
    pub classes: Vec<String>,
    /// Caller and callee, each with its object, and a count.
    pub calls: Vec<([(Key, u32); 2], u64)>,
    pub lost: u64,
}

/// The most objects, and the most pairs of them and their methods.
pub const MAX_OBJECTS: usize = 100_000;

pub type Reply<T> = Result<T, String>;

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Answered with an `Option<Woven>`.
    Class {
        loader: Loader,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// The JVM is about to exit. Answered with `()` once the loader no longer needs it.
    Dying,
}

#[derive(Serialize, Deserialize)]
pub struct Loader {
    pub label: String,
    /// False for a sandbox that hides even `java.lang` classes. Woven code could not be linked there.
    pub sees_probe: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Woven {
    pub name: String,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    pub constructors: Vec<Constructor>,
}

/// Constructors are written as class name and descriptor: `java.util.ArrayList(I)V`.
#[derive(Serialize, Deserialize)]
pub struct Constructor {
    pub key: Key,
    pub signature: String,
    /// The one that it calls first.
    pub delegate: String,
}

/// Addresses in the JVM. They stay the same for as long as it lives.
#[derive(Clone, Copy, Hash, Serialize, Deserialize)]
pub struct Layout {
    pub nodes: u64,
    pub windows: u64,
    /// A function that is called with a method's key, for the kernel to walk its callers.
    pub outermost_call: u64,
    /// And one that is called for a mount or an unmount.
    pub mount: u64,
}

/// What the helper and the generated probe class know each other by.
pub mod probe {
    /// `static int`: the offset of this run's slots from [`super::Layout::windows`].
    pub const WINDOW: &str = "window";
    pub const MISS: (&str, &str) = ("miss", "(Ljava/lang/Thread;JI)J");
    pub const THROWN: (&str, &str) = ("thrown", "(JI)V");
    pub const BEGAN: (&str, &str) = ("began", "(J)V");
    pub const ENDED: (&str, &str) = ("ended", "(J)V");
    /// The key is 0 for a constructor that has no object yet.
    pub const RECEIVED: (&str, &str) = ("received", "(JILjava/lang/Object;)V");
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ClassId {
    /// Dotted.
    pub name: String,
    pub loader: String,
}

pub const BOOT_LOADER: &str = "bootstrap";

#[derive(Serialize, Deserialize)]
pub struct Class {
    pub id: ClassId,
    pub source_file: Option<String>,
    /// `None` until the JVM has linked the class.
    pub methods: Option<Vec<Method>>,
    /// Known before that too, on most JVMs.
    pub method_names: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
pub struct Method {
    pub name: String,
    pub descriptor: String,
    pub line: Option<u32>,
    pub jmethod_id: u64,
}

#[derive(Serialize, Deserialize)]
pub struct JavaThread {
    pub os_thread: OsThread,
    pub name: String,
    pub group: Option<String>,
    pub daemon: bool,
}

#[derive(Serialize, Deserialize)]
pub enum OsThread {
    Tid(u32),
    /// The address of HotSpot's `JavaThread`.
    Native(u64),
}

/// Length-prefixed messages on a socket.
pub struct Channel(pub UnixStream);

impl Channel {
    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let length = check_length(bytes.len() - 4)? as u32;
        bytes[..4].copy_from_slice(&length.to_le_bytes());

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let send = || sendmsg(&self.0, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL);
            rest = &rest[rustix::io::retry_on_intr(send)?..];
            control.clear();
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(self.receive_with_descriptors()?.0)
    }

    pub fn receive_with_descriptors<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut length = [0; 4];
        let received = rustix::io::retry_on_intr(|| {
            recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        (&self.0).read_exact(&mut length[received.bytes..])?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }

        let mut bytes = vec![0; check_length(u32::from_le_bytes(length) as usize)?];
        (&self.0).read_exact(&mut bytes)?;
        Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, descriptors))
    }
}

fn check_length(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE {
        return Err(io::Error::other(format!(
            "a message of {length} bytes is over the limit of {MAX_MESSAGE}"
        )));
    }
    Ok(length)
}
