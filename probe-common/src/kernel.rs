//! Settings, per-thread state and records that pass between the kernel programs and the loader.

use crate::{
    Shared,
    events::{Away, Safepoint, SafepointVariables, Wait},
    heap::Span,
    open_calls::Watch,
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
    /// 0 unless slow calls are kept.
    pub slow_ns: u64,
    pub latency: u32,
    /// Whether stacks are sampled for HotSpot's method probes.
    pub probing: u32,
    /// One less than the number of entries for threads, which is a power of two.
    pub thread_mask: u64,
    pub safepoint: SafepointVariables,
    pub task: TaskOffsets,
}

/// Offsets in the running kernel's `task_struct`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TaskOffsets {
    /// The tgid follows it.
    pub pid: u32,
    pub state: u32,
    pub runtime: u32,
    pub tls: u32,
    /// Of its `struct pid`; and there, of its level and of its number at each level.
    pub ids: u32,
    pub level: u32,
    pub numbers: u32,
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
    pub started_ns: Shared<u64>,
    /// The one under way, unless its `begin_ns` is 0; and the time in all before it.
    pub safepoint: Shared<Safepoint>,
    pub in_safepoints_ns: Shared<u64>,
    /// The time that stack walks and the scheduler's hooks have taken.
    pub cost_ns: AtomicU64,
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
    VirtualThreadWaits,
    Allocations,
}
impl Loss {
    pub const ALL: [Self; 8] = [
        Self::EntryWithoutReturn,
        Self::ReturnWithoutEntry,
        Self::EnteredBeforeTracing,
        Self::CallsWithoutThread,
        Self::ThreadTableFull,
        Self::RingFull,
        Self::VirtualThreadWaits,
        Self::Allocations,
    ];
}

/// What the kernel keeps for each thread of the JVM.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Thread {
    /// It is sent as a record when it ends.
    pub tag: u32,
    /// Unique within a run, unlike a tid.
    pub serial: u32,
    /// As the kernel numbers it, and as the JVM does.
    pub tid: u32,
    pub inner_tid: u32,
    /// Nonzero if the last method probe was a return.
    pub after_return: u32,
    /// Nonzero if its stack is to be walked when it next leaves the CPU, for a safepoint.
    pub wants_stack: u32,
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
    /// When it last became ready to run; 0 while it sleeps.
    pub ready_ns: u64,
    pub off_cpu_ns: u64,
    pub away: Away,
    pub wait: Wait,
    pub sleep: Sleep,
    /// Its finished waits for locks, each until it had a CPU again.
    pub lock_waits: u64,
    pub lock_wait_ns: u64,
    pub stop: Stop,
    pub watch: Watch,
    /// The thread or virtual thread that is in a traced call here, or 0; and since when.
    pub in_call: u32,
    pub is_mounting: u32,
    pub in_call_ns: u64,
    pub allocating: Allocating,
    /// The time of the last method probe, less `off_cpu_ns` then.
    pub probed_ns: u64,
    pub stack: Stack,
    pub dropped_samples: u64,
}

/// About a thread's latest sleep.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sleep {
    pub began_ns: u64,
    pub woken_ns: u64,
    /// The address that it sleeps on, and the monitor that it wants.
    pub futex: u64,
    pub monitor: u64,
    /// The time in all safepoints when it began.
    pub in_safepoints_ns: u64,
    /// HotSpot's structure for the thread, once it is known to be a Java thread.
    pub java_thread: u64,
    /// Where the reference to its `Thread` object is.
    pub root: u64,
    /// When it last parked: the futex, the object, its class, and the state that this means.
    pub parker: u64,
    pub blocker: u64,
    pub class: u64,
    pub class_state: u64,
}

/// A thread's part in a safepoint.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Stop {
    pub stack: u64,
    pub arrived_ns: u64,
    /// When an operation that it asked for last began.
    pub served_ns: u64,
    /// Its time in the run queue, during the safepoint that began at `begin_ns`.
    pub begin_ns: u64,
    pub queued_ns: u64,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Allocating {
    /// The JVM's count of the thread's bytes at its last slow allocation, and those that no sample has taken yet.
    pub total: u64,
    pub unclaimed: u64,
    /// The count at which its buffer ends, unless an object has reached that already.
    pub end_at: u64,
    /// The usual size of its buffers.
    pub room: u64,
    /// The bytes that JVMTI's samples have stood for.
    pub sampled: u64,
    pub object: u64,
}

/// The first word of each record in the ring buffer.
pub mod tag {
    pub const SAMPLE: u32 = 1;
    pub const THREAD_ENDED: u32 = 2;
    pub const CLASS_NAME: u32 = 3;
    pub const METHOD_NAME: u32 = 4;
    pub const DESCRIPTOR: u32 = 5;
    pub const THREAD_NAME: u32 = 6;
    pub const GROUP_NAME: u32 = 7;
    pub const STACK: u32 = 8;
    pub const THREAD_STARTED: u32 = 9;
    pub const WAIT: u32 = 10;
    pub const SAFEPOINT: u32 = 11;
    pub const MOMENT: u32 = 12;
    pub const SLOW_CALL: u32 = 13;
}

/// The bits of a text's `form`. With neither encoding, it is modified UTF-8.
pub mod form {
    pub const LATIN_1: u32 = 1;
    pub const UTF_16: u32 = 2;
    /// The name of a daemon thread.
    pub const DAEMON: u32 = 4;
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

/// Followed by `length` bytes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Text {
    pub tag: u32,
    /// A method's key or a thread's inner tid.
    pub subject: u32,
    pub form: u32,
    pub length: u32,
    /// Where the bytes are in the JVM, if their page was not resident; otherwise 0.
    pub uncopied_at: u64,
}

/// On each CPU: one for interrupts, and the rest for threads, which may preempt each other.
pub const WALKERS: u32 = 6;
/// How many distinct stacks are counted in the kernel at a time, for each walker.
pub const STACK_SLOTS: u32 = 1024;

#[repr(C)]
pub struct StackCount {
    pub hash: Shared<u64>,
    pub tally: Shared<Tally>,
}

#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Tally {
    pub count: u64,
    /// For allocations. Objects are counted in [`Self::PARTS`].
    pub bytes: u64,
    pub objects: u64,
}

impl Tally {
    pub const PARTS: u64 = 1024;
    pub const ONE: Self = Self { count: 1, bytes: 0, objects: 0 };

    #[inline(always)]
    pub fn combine(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            count: combine(self.count, other.count),
            bytes: combine(self.bytes, other.bytes),
            objects: combine(self.objects, other.objects),
        }
    }
}

/// Why a stack was walked.
pub mod purpose {
    pub const SAMPLE: u32 = 0;
    pub const CALL: u32 = 1;
    pub const ALLOCATION: u32 = 2;
    /// Not counted: a record will refer to it by its hash.
    pub const EVENT: u32 = 3;
    /// The same, for a thread that is letting go of a monitor.
    pub const UNLOCK: u32 = 4;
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
    pub evicted: Tally,
    /// The name of the class that is being allocated.
    pub class: Span,
    /// HotSpot's structure for the thread, or 0.
    pub java_thread: u64,
}
