//! The maps that several programs use. The loader sets the sizes that are 1 here.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_NOEXIST, BPF_RB_NO_WAKEUP},
    macros::map,
    maps::{Array, HashMap, RingBuf},
};
use core::sync::atomic::Ordering::SeqCst;
use probe_common::{
    heap::Heap,
    kernel::{Config, Control, Loss},
    shadow::{Frame, Frames},
    slots::Slot,
    tree::{Arena, Detail, Node, NodeId, Position, Times},
};

#[unsafe(no_mangle)]
// SAFETY: it is made of integers.
pub static CONFIG: Config = unsafe { core::mem::zeroed() };

/// Reads a field of [`CONFIG`], which the loader rewrites behind the compiler's back.
macro_rules! config {
    ($($field:ident).+) => {
        $crate::maps::volatile(&$crate::maps::CONFIG.$($field).+)
    };
}
pub(crate) use config;

#[inline(always)]
pub fn volatile<T: Copy>(place: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(place) }
}

#[map]
static CONTROL: Array<Control> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static NODES: Array<Node> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static DETAILS: Array<Detail> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SLOTS: Array<Slot> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static FRAMES: Array<Frame> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static HEAP: Array<Heap> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// Time in flat nodes, by the context that led to them.
#[map]
static CUT_TIMES: HashMap<Position, Times> = HashMap::with_max_entries(1, 0);
#[map]
pub static RECORDS: RingBuf = RingBuf::with_byte_size(8 << 20, 0);

/// The loader polls the ring, so that a record never costs a wake-up.
pub const QUIETLY: u64 = BPF_RB_NO_WAKEUP as u64;

/// The maps of a run that is under way.
#[derive(Clone, Copy)]
pub struct Run(pub &'static Control);

impl Run {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        Self::current_or_starting().filter(|run| run.0.running.get() != 0)
    }

    #[inline(always)]
    pub fn current_or_starting() -> Option<Self> {
        CONTROL.get(0).map(Self)
    }

    #[inline(always)]
    pub fn emit<T>(&self, record: &T) {
        if RECORDS.output::<T>(record, QUIETLY).is_err() {
            self.lose(Loss::RingFull, 1);
        }
    }

    /// Where to add time that a thread spent at `position`.
    #[inline(always)]
    pub fn times(&self, position: Position) -> Option<&Times> {
        let detail = self.detail(position.node)?;
        if !self.is_flat(position.node) {
            return Some(&detail.times);
        }
        let lookup = || CUT_TIMES.get_ptr(position);
        let times = lookup().or_else(|| {
            CUT_TIMES.insert(position, Times::default(), BPF_NOEXIST.into()).ok()?;
            lookup()
        });
        // SAFETY: entries of this map are never removed.
        Some(times.map_or(&detail.times, |times| unsafe { &*times }))
    }
}

impl Arena for Run {
    #[inline(always)]
    fn capacity(&self) -> u32 {
        config!(node_capacity)
    }

    /// The verifier of Linux 6.1 keeps every branch of the five searches of a call, and has room for 8,192.
    #[inline(always)]
    fn longest_chain(&self) -> u32 {
        320
    }

    #[inline(always)]
    fn node(&self, id: NodeId) -> Option<&Node> {
        NODES.get(id.index())
    }

    #[inline(always)]
    fn detail(&self, id: NodeId) -> Option<&Detail> {
        DETAILS.get(id.index())
    }
}

impl Frames for Run {
    #[inline(always)]
    fn frame(&self, index: u32) -> Option<&Frame> {
        FRAMES.get(index)
    }

    #[inline(always)]
    fn new_frame(&self) -> Option<u32> {
        let index = self.0.frames.fetch_add(1, SeqCst).wrapping_add(1);
        if self.frame(index).is_none() {
            // Stepping back keeps the counter from ever wrapping round to frames in use.
            self.0.frames.fetch_sub(1, SeqCst);
            return None;
        }
        Some(index)
    }

    #[inline(always)]
    fn lose(&self, what: Loss, count: u64) {
        self.0.lost[what as usize].fetch_add(count, SeqCst);
    }
}
