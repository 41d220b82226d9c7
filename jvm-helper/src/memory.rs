//! Where the kernel's maps appear in the JVM.
//!
//! A woven frame may still be running long after its run, so this address range is never unmapped:
//! between runs, private zero pages stand in for the maps. Such a frame writes only to its thread's slot,
//! and each run has its slots in a different window, where frames of earlier runs cannot disturb it.

use crate::lock;
use anyhow::{Context, Result, bail, ensure};
use probe_common::{
    mapped::Trees,
    protocol::Layout,
    slots::{SLOTS, Slot},
    tree::{Arena, Detail, MAX_CAPACITY, Node, NodeId},
};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use std::{
    ops::Range,
    os::fd::OwnedFd,
    slice,
    sync::{
        Mutex,
        atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
};

const DETAILS: usize = MAX_CAPACITY as usize * size_of::<Node>();
const WINDOWS: usize = DETAILS + MAX_CAPACITY as usize * size_of::<Detail>();
const WINDOW_SIZE: u32 = SLOTS * size_of::<Slot>() as u32;
/// Window 0 takes the writes of calls that are not counted.
const WINDOW_COUNT: u32 = 64;
const SIZE: usize = WINDOWS + (WINDOW_COUNT * WINDOW_SIZE) as usize;
/// Below 2 GiB, the JIT folds the base address into each instruction.
const LOW_ADDRESS: usize = 1 << 30;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static BASE: AtomicUsize = AtomicUsize::new(0);
static WINDOW: AtomicU32 = AtomicU32::new(0);
/// 0 between runs.
static CAPACITY: AtomicU32 = AtomicU32::new(0);
static MAPPED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

/// What woven code keeps while a call lasts: which slot to reset, and to which node.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Token(i64);

impl Token {
    pub const UNCOUNTED: Self = Self(0);

    pub fn new(slot: u32, parent: NodeId) -> Self {
        Self(i64::from(window() + slot * size_of::<Slot>() as u32) << 32 | i64::from(parent.0))
    }

    /// `None` for a token of another run.
    pub fn open(self, trees: &Trees<'static>) -> Option<(&'static Slot, NodeId)> {
        let offset = ((self.0 >> 32) as u32).checked_sub(window())?;
        Some((trees.slots.get(offset as usize / size_of::<Slot>())?, NodeId(self.0 as u32)))
    }
}

/// The offset of this run's slots from the first window.
pub fn window() -> u32 {
    WINDOW.load(SeqCst) * WINDOW_SIZE
}

/// The trees, if a run is counting.
pub fn trees() -> Option<Trees<'static>> {
    let capacity = CAPACITY.load(SeqCst) as usize;
    let base = BASE.load(SeqCst);
    // SAFETY: a capacity is published once its ranges are writable, and they stay so for ever. Any bytes
    // are valid for these types.
    (capacity != 0).then(|| unsafe {
        Trees {
            nodes: slice::from_raw_parts(base as *const Node, capacity),
            details: slice::from_raw_parts((base + DETAILS) as *const Detail, capacity),
            slots: slice::from_raw_parts((base + WINDOWS + window() as usize) as *const Slot, SLOTS as usize),
        }
    })
}

pub fn map(capacity: u32, maps: &[OwnedFd]) -> Result<Layout> {
    let [nodes, details, slots] = maps else { bail!("expected three maps") };
    ensure!(capacity <= MAX_CAPACITY, "too many nodes");
    let base = reserve()?;
    WINDOW.store(WINDOW.load(SeqCst) % (WINDOW_COUNT - 1) + 1, SeqCst);
    for (map, offset, size) in [
        (nodes, 0, capacity as usize * size_of::<Node>()),
        (details, DETAILS, capacity as usize * size_of::<Detail>()),
        (slots, WINDOWS + window() as usize, WINDOW_SIZE as usize),
    ] {
        lock(&MAPPED).push(base + offset..base + offset + size);
        // SAFETY: replaces part of the helper's own reservation.
        unsafe {
            mmap((base + offset) as *mut _, size, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, map, 0)
        }
        .context("cannot map the call trees into the JVM")?;
    }
    CAPACITY.store(capacity, SeqCst);
    trees().as_ref().and_then(Arena::header).context("too few nodes")?.live.set(1);
    let outermost_call = crate::callers::begin();
    Ok(Layout { nodes: base as u64, windows: (base + WINDOWS) as u64, outermost_call })
}

/// Takes the maps out of the JVM. Woven code then finds no nodes, and counts nothing.
pub fn freeze() -> Result<()> {
    CAPACITY.store(0, SeqCst);
    lock(&MAPPED).drain(..).try_for_each(zero)
}

fn reserve() -> Result<usize> {
    if BASE.load(SeqCst) == 0 {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: without `FIXED` the address is only a hint, so nothing is replaced.
        let base = unsafe { mmap_anonymous(LOW_ADDRESS as *mut _, SIZE, ProtFlags::empty(), flags) }
            .context("cannot reserve address space in the JVM")? as usize;
        zero(base + WINDOWS..base + WINDOWS + size_of::<Slot>())?;
        BASE.store(base, SeqCst);
    }
    Ok(BASE.load(SeqCst))
}

fn zero(range: Range<usize>) -> Result<()> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
    // SAFETY: replaces part of the helper's own reservation, atomically, with memory that is as accessible.
    unsafe { mmap_anonymous(range.start as *mut _, range.len(), READ_WRITE, flags) }?;
    Ok(())
}
