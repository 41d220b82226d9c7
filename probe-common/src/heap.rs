//! Reads Java objects from outside. A collector may move them meanwhile, so any result may be stale.

use crate::walk::Memory;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAX_TEXT_LENGTH: u32 = 4096;

pub mod class_form {
    pub const WIDE: u32 = 0;
    pub const NARROW: u32 = 1;
    /// In the upper 22 bits of the mark word.
    pub const COMPACT: u32 = 2;
}

/// All zero until the JVM has loaded its first classes. Fields are offsets, unless they say otherwise.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Heap {
    /// How compressed references and class pointers are expanded.
    pub reference_base: u64,
    pub class_base: u64,
    pub reference_shift: u32,
    pub class_shift: u32,
    pub has_narrow_references: u32,
    pub class_form: u32,
    /// Whether threads and monitors refer to their objects through a handle.
    pub has_handles: u32,
    /// In bytes.
    pub object_alignment: u32,
    pub array_length: u32,
    // In a `JavaThread`. The monitor that it waits on lies two words after the one that it wants to enter.
    pub thread_object: u32,
    pub pending_monitor: u32,
    pub allocated_bytes: u32,
    pub tlab: u32,
    pub monitor_object: u32,
    // In a `Klass`, and in a `Symbol`.
    pub class_name: u32,
    pub primary_supers: u32,
    pub layout_helper: u32,
    pub symbol_length: u32,
    pub symbol_body: u32,
    // In a `java.lang.Thread`. From JDK 19, `daemon` and `group` are in its `holder`, which is 0 before.
    pub name: u32,
    pub native_thread: u32,
    pub park_blocker: u32,
    pub holder: u32,
    pub daemon: u32,
    pub group: u32,
    pub group_name: u32,
    // In a `String`; JDK 8 has no `coder`.
    pub characters: u32,
    pub coder: u32,
}

/// Where some bytes of the JVM's are, and how many: a user address leaves 16 bits free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Span(pub u64);

impl Span {
    #[inline(always)]
    pub fn new(address: u64, length: u16) -> Self {
        Self(address << 16 | u64::from(length))
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0 >> 16
    }

    #[inline(always)]
    pub fn length(self) -> u16 {
        self.0 as u16
    }
}

/// What a sleeping thread waits for.
#[derive(Clone, Copy)]
pub enum Awaited {
    /// An `ObjectMonitor`, to enter it or to be notified.
    Monitor(u64),
    Notification(u64),
    /// The object that was passed to `LockSupport.park`.
    Blocker(u64),
}

#[inline(always)]
fn pointer(memory: &impl Memory, base: u64, offset: u32) -> Option<u64> {
    memory.field(base, offset).filter(|&pointer| pointer != 0)
}

/// Generational ZGC keeps an address above 16 bits of color, shifted by as much as one of those bits says.
#[inline(always)]
pub fn uncolored(reference: u64) -> u64 {
    match reference >> 12 {
        _ if reference >> 47 == 0 => reference,
        color if color & 1 != 0 => reference >> 13,
        color if color & 2 != 0 => reference >> 14,
        color if color & 4 != 0 => reference >> 15,
        _ => reference >> 16,
    }
}

impl Heap {
    /// Where the reference is that a field of HotSpot's own stands for.
    #[inline(always)]
    pub fn root(&self, memory: &impl Memory, base: u64, offset: u32) -> Option<u64> {
        if self.has_handles != 0 {
            pointer(memory, base, offset)
        } else {
            Some(base.wrapping_add(offset.into()))
        }
    }

    #[inline(always)]
    fn rooted(&self, memory: &impl Memory, base: u64, offset: u32) -> Option<u64> {
        pointer(memory, self.root(memory, base, offset)?, 0).map(uncolored)
    }

    /// `None` unless `java_thread` is a live `JavaThread`.
    #[inline(always)]
    pub fn thread_object(&self, memory: &impl Memory, java_thread: u64) -> Option<u64> {
        let thread = self.rooted(memory, java_thread, self.thread_object)?;
        (self.native_thread != 0 && memory.field(thread, self.native_thread) == Some(java_thread))
            .then_some(thread)
    }

    #[inline(always)]
    pub fn monitor_object(&self, memory: &impl Memory, monitor: u64) -> Option<u64> {
        self.rooted(memory, monitor, self.monitor_object)
    }

    #[inline(always)]
    pub fn reference(&self, memory: &impl Memory, object: u64, field: u32) -> Option<u64> {
        if self.has_narrow_references == 0 {
            return pointer(memory, object, field).map(uncolored);
        }
        let narrow = memory.field::<u32>(object, field).filter(|&narrow| narrow != 0)?;
        Some(self.reference_base.wrapping_add(u64::from(narrow).wrapping_shl(self.reference_shift)))
    }

    #[inline(always)]
    pub fn class_of(&self, memory: &impl Memory, object: u64) -> Option<u64> {
        let word: u64 = memory.field(object, if self.class_form == class_form::COMPACT { 0 } else { 8 })?;
        let narrow = match self.class_form {
            class_form::WIDE => return Some(word),
            class_form::NARROW => word & u64::from(u32::MAX),
            _ => word >> 42,
        };
        Some(self.class_base.wrapping_add(narrow.wrapping_shl(self.class_shift)))
    }

    #[inline(always)]
    pub fn name_of(&self, memory: &impl Memory, class: u64) -> Option<Span> {
        let symbol = pointer(memory, class, self.class_name)?;
        Some(Span::new(
            symbol.wrapping_add(self.symbol_body.into()),
            memory.field(symbol, self.symbol_length)?,
        ))
    }

    /// In bytes, as `Klass::layout_helper` encodes it.
    #[inline(always)]
    pub fn size_of(&self, memory: &impl Memory, object: u64) -> Option<u64> {
        let helper: u32 = memory.field(self.class_of(memory, object)?, self.layout_helper)?;
        if helper as i32 > 0 {
            return Some((helper & !1).into());
        }
        let elements = u64::from(memory.field::<u32>(object, self.array_length)?) << (helper & 3);
        let slack = u64::from(self.object_alignment).wrapping_sub(1);
        Some(elements.wrapping_add((helper >> 16 & 0xff).into()).wrapping_add(slack) & !slack)
    }

    #[inline(always)]
    pub fn awaited(&self, memory: &impl Memory, java_thread: u64) -> Option<Awaited> {
        match memory.field::<[u64; 3]>(java_thread, self.pending_monitor)? {
            [0, _, 0] => {
                let thread = self.rooted(memory, java_thread, self.thread_object)?;
                self.reference(memory, thread, self.park_blocker).map(Awaited::Blocker)
            }
            [0, _, monitor] => Some(Awaited::Notification(monitor)),
            [monitor, ..] => Some(Awaited::Monitor(monitor)),
        }
    }

    /// Whether to park on an object of this class is contention: true of `StampedLock`, and of all built on
    /// `AbstractOwnableSynchronizer` but `CountDownLatch`.
    #[inline(always)]
    pub fn is_lock(&self, memory: &impl Memory, class: u64) -> bool {
        let word = |class: u64, at: u32| memory.field::<u64>(self.name_of(memory, class)?.address(), at);
        let is = |found: Option<u64>, text: &[u8; 8]| found == Some(u64::from_le_bytes(*text));
        // Counted from the start of "java/util/concurrent/locks/".
        let Some(base) = pointer(memory, class, self.primary_supers.wrapping_add(8)) else { return false };
        let name = word(base, 28);
        (is(name, b"bstractO") || is(name, b"tampedLo"))
            && is(word(base, 19), b"t/locks/")
            && !is(word(class, 21), b"CountDow")
    }

    /// Where `daemon` and `group` are.
    #[inline(always)]
    pub fn settings(&self, memory: &impl Memory, thread: u64) -> Option<u64> {
        if self.holder == 0 { Some(thread) } else { self.reference(memory, thread, self.holder) }
    }

    /// The bytes of the `String` in a field, and whether they are UTF-16 rather than Latin-1.
    #[inline(always)]
    pub fn string(&self, memory: &impl Memory, object: u64, field: u32) -> Option<(Span, bool)> {
        let string = self.reference(memory, object, field)?;
        let array = self.reference(memory, string, self.characters)?;
        let length =
            memory.field::<u32>(array, self.array_length).filter(|&length| length <= MAX_TEXT_LENGTH)?;
        let helper: u32 = memory.field(self.class_of(memory, array)?, self.layout_helper)?;
        let start = array.wrapping_add((helper >> 16 & 0xff).into());
        if self.coder == 0 {
            return Some((Span::new(start, 2 * length as u16), true));
        }
        let coder = memory.field::<u8>(string, self.coder).filter(|&coder| coder < 2)?;
        Some((Span::new(start, length as u16), coder != 0))
    }
}
