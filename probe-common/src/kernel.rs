//! Settings, per-thread state and records that pass between the kernel programs and the loader.

use crate::{
    Shared,
    shadow::Stack,
    tree::{Key, Position},
};
use core::sync::atomic::{AtomicU32, AtomicU64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Fixed when the programs are loaded, so the verifier drops what a run does not use.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Config {
    /// The JVM's pid namespace, and its pid there.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    pub inner_pid: u32,
    pub weaving: u32,
    pub node_capacity: u32,
    pub verbose: u32,
    /// One more than the index of the site of the entry probe, and of the return probe, if it has only one.
    pub only_entry_site: u32,
    pub only_return_site: u32,
    pub task: TaskOffsets,
}

/// Offsets in the running kernel's `task_struct`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TaskOffsets {
    pub pid: u32,
    pub tgid: u32,
    pub state: u32,
    pub runtime: u32,
    pub tls: u32,
    pub padding: u32,
}

/// Mapped by the loader, never by the JVM.
#[repr(C)]
pub struct Control {
    pub running: Shared<u32>,
    /// The JVM's pid as the kernel numbers it; 0 until one of its threads has been seen.
    pub tgid: Shared<u32>,
    pub threads: AtomicU32,
    pub frames: AtomicU32,
    pub methods: AtomicU64,
    pub lost: [AtomicU64; Loss::ALL.len()],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    EntryWithoutReturn,
    ReturnWithoutEntry,
    EnteredBeforeTracing,
    CallsWithoutThread,
    ThreadTableFull,
    RingFull,
}

impl Loss {
    pub const ALL: [Self; 6] = [
        Self::EntryWithoutReturn,
        Self::ReturnWithoutEntry,
        Self::EnteredBeforeTracing,
        Self::CallsWithoutThread,
        Self::ThreadTableFull,
        Self::RingFull,
    ];
}

#[repr(C, align(64))]
pub struct ThreadEntry {
    /// The thread's tid, or 0 if the entry is free.
    pub owner: AtomicU32,
    pub thread: Shared<Thread>,
}

/// What the kernel keeps for each thread of the JVM.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Thread {
    /// Unique within a run, unlike a tid.
    pub serial: u32,
    /// As the kernel numbers it, and as the JVM does.
    pub tid: u32,
    pub inner_tid: u32,
    /// Nonzero if the last method probe was a return.
    pub after_return: u32,
    pub comm: [u8; 16],
    /// The scheduler's count of CPU time when the thread was first seen, and last seen.
    pub first_runtime_ns: u64,
    pub runtime_ns: u64,
    /// The clock at those two moments.
    pub first_seen_ns: u64,
    pub seen_ns: u64,
    /// When it left the CPU; 0 while it is on one.
    pub left_ns: u64,
    pub left_at: Position,
    pub off_cpu_ns: u64,
    /// The time of the last method probe, less `off_cpu_ns` then.
    pub probed_ns: u64,
    pub stack: Stack,
    pub dropped_samples: u64,
}

/// The first word of each record in the ring buffer.
pub mod tag {
    pub const SAMPLE: u32 = 1;
    pub const THREAD_ENDED: u32 = 2;
    pub const CLASS_NAME: u32 = 3;
    pub const METHOD_NAME: u32 = 4;
    pub const DESCRIPTOR: u32 = 5;
    pub const THREAD_NAME: u32 = 6;
    pub const DAEMON_THREAD_NAME: u32 = 7;
    pub const STACK: u32 = 8;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sample {
    pub tag: u32,
    pub thread: u32,
    pub position: Position,
    /// In the JVM, even if the timer struck in the kernel.
    pub pc: u64,
    pub after_return: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ThreadEnded {
    pub tag: u32,
    pub padding: u32,
    pub thread: Thread,
}

/// Followed by `length` bytes of modified UTF-8.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Text {
    pub tag: u32,
    /// A method's key or a thread's serial.
    pub subject: u32,
    pub length: u64,
    /// Where the bytes are in the JVM, if their page was not resident; otherwise 0.
    pub uncopied_at: u64,
}

/// How many distinct stacks are counted in the kernel at a time, for each CPU and context.
pub const STACK_SLOTS: u32 = 1024;

#[repr(C)]
pub struct StackCount {
    pub hash: Shared<u64>,
    pub count: Shared<u64>,
}

/// Why a stack was walked.
pub mod purpose {
    pub const SAMPLE: u32 = 0;
    pub const CALL: u32 = 1;
}

/// A stack that has just taken a slot. Followed by its frames.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct StackHeader {
    pub tag: u32,
    pub thread: u32,
    pub position: Position,
    pub purpose: u32,
    /// The woven method that is being called, if that is the purpose.
    pub callee: Key,
    pub outcome: u32,
    pub frames: u32,
    pub slot: u32,
    pub padding: u32,
    pub hash: u64,
    /// The count of the stack that had the slot before.
    pub evicted: u64,
    /// HotSpot's structure for the thread, or 0.
    pub java_thread: u64,
}
