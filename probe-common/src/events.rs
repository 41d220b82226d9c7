//! Records of waits, safepoints and slow calls, and what the kernel keeps while they are under way.
//!
//! A thread is its tid in the JVM's pid namespace, and a stack is its hash. 0 is none, for both.

use crate::{heap::Span, tree::Key};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a probed place in the JVM means. With a site's index, this makes its attach cookie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    MethodEntry,
    MethodReturn,
    ThreadNamed,
    ClassUnloaded,
    SafepointBegin,
    Synchronized,
    SafepointEnd,
    /// For these two, the first argument is the operation's name, or the operation itself.
    OperationRequest,
    OperationBegin,
    OperationEnd,
    /// A thread stops for a safepoint; and before that, if it was in compiled code, is caught by the poll.
    Arrival,
    PageTrap,
    VirtualThreadWait,
    /// Arguments: class, object, size of the new buffer, size of the object.
    InNewTlab,
    /// Arguments: class, object, size.
    OutsideTlab,
    /// The same, where JVMTI samples those inside.
    OutsideSampledTlab,
    /// Arguments: thread id, address and length of the class name, size.
    Allocated,
    /// The first argument is the object that the next `Allocated` is about.
    AboutToAllocate,
    /// In the helper. Arguments: the span of the class name, size, and the bytes that the sample stands for.
    SampledAllocation,
    /// In the helper. The argument is the method's key.
    OutermostCall,
    /// In the helper. The argument is 0 as a virtual thread mounts, and 1 as it unmounts or ends.
    Mount,
}

pub mod state {
    pub const RUNNING: u32 = 0;
    pub const RUN_QUEUE: u32 = 1;
    pub const MONITOR: u32 = 2;
    pub const PARK: u32 = 3;
    pub const IDLE: u32 = 4;
    pub const SAFEPOINT: u32 = 5;
    pub const OTHER: u32 = 6;
    /// Asleep since before the run, and not looked at.
    pub const UNKNOWN: u32 = 7;
}

#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Activity {
    pub state: u32,
    /// One more than its number.
    pub system_call: u32,
    pub class: Span,
    pub stack: u64,
    pub holder_stack: u64,
    pub holder: u32,
    pub padding: u32,
}

impl Activity {
    #[inline(always)]
    pub fn is_lock(&self) -> bool {
        matches!(self.state, state::MONITOR | state::PARK)
    }
}

/// One wait. A thread that waits for a monitor may wake now and then to look at it.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Wait {
    pub tag: u32,
    pub thread: u32,
    /// Its state is `RUNNING` while there is no wait.
    pub activity: Activity,
    pub since_ns: u64,
    /// When the thread had a CPU again, and how long it slept.
    pub until_ns: u64,
    pub blocked_ns: u64,
    /// That of being sampled; see [`crate::meter`].
    pub chance: u32,
    pub is_sampled: u32,
}

/// Time off the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Away {
    pub run_queue_ns: u64,
    pub lock_ns: u64,
    pub safepoint_ns: u64,
    pub other_ns: u64,
}

impl Away {
    #[inline(always)]
    pub fn add(&mut self, state: u32, ns: u64) {
        let part = |is_this: bool, sum: u64| sum.wrapping_add(if is_this { ns } else { 0 });
        self.run_queue_ns = part(state == state::RUN_QUEUE, self.run_queue_ns);
        self.lock_ns = part(matches!(state, state::MONITOR | state::PARK), self.lock_ns);
        self.safepoint_ns = part(state == state::SAFEPOINT, self.safepoint_ns);
        self.other_ns = part(matches!(state, state::IDLE | state::OTHER), self.other_ns);
    }

    #[inline(always)]
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            run_queue_ns: self.run_queue_ns.wrapping_sub(earlier.run_queue_ns),
            lock_ns: self.lock_ns.wrapping_sub(earlier.lock_ns),
            safepoint_ns: self.safepoint_ns.wrapping_sub(earlier.safepoint_ns),
            other_ns: self.other_ns.wrapping_sub(earlier.other_ns),
        }
    }
}

/// Addresses of HotSpot's variables; 0 for one that it lacks or hides.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SafepointVariables {
    pub state: u64,
    pub threads: u64,
    pub initially_running: u64,
    /// Only where threads first spin and then block.
    pub waiting_to_block: u64,
}

/// A time is 0 if its moment was not seen.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Safepoint {
    pub tag: u32,
    /// As the kernel numbers them: the VM thread, the requester and the last to arrive.
    pub coordinator: u32,
    pub requester: u32,
    pub last: u32,
    pub begin_ns: u64,
    pub spun_ns: u64,
    pub arrived_ns: u64,
    pub synchronized_ns: u64,
    pub operation_ns: u64,
    pub operated_ns: u64,
    pub end_ns: u64,
    /// The address of the operation's name, and the first word there: for an operation itself, its vtable.
    pub operation: u64,
    pub vtable: u64,
    pub request_stack: u64,
    pub last_stack: u64,
    pub last_queued_ns: u64,
    pub threads: u32,
    pub initially_running: u32,
    pub waiting_to_block: u32,
    pub arrivals: u32,
    pub page_traps: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ThreadStarted {
    pub tag: u32,
    pub thread: u32,
    pub parent: u32,
    pub padding: u32,
    pub at_ns: u64,
    pub stack: u64,
}

/// A CPU sample or a time off the CPU, inside a traced call.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Moment {
    pub tag: u32,
    /// A thread, or a virtual thread.
    pub subject: u32,
    pub activity: Activity,
    /// The time in that activity, then in the run queue, up to `at_ns`.
    pub ns: u64,
    pub queued_ns: u64,
    pub at_ns: u64,
    /// The start of the thread's outermost traced call. Earlier moments are of no more use.
    pub horizon_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SlowCall {
    pub tag: u32,
    pub thread: u32,
    /// As in its moments.
    pub subject: u32,
    pub padding: u32,
    pub method: Key,
    /// 0 if it returned, 1 if it threw, and 2 if later calls hide which.
    pub ending: u32,
    pub start_ns: u64,
    pub end_ns: u64,
    pub away: Away,
}
