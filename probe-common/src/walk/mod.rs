//! Walks a HotSpot thread's stack, without frame pointers and without stopping the JVM.
//!
//! Call [`Walk::start`], then [`Walk::step`] until it returns false. Each step is small and bounded, so that
//! the kernel can verify it once.
//!
//! Every frame but the top one is at a call, and can be stepped over exactly. The top one may be anywhere,
//! so its caller is a guess, which the next few steps must bear out; if they do not, the next guess is tried.

mod generated;
mod layout;
#[cfg(test)]
mod tests;
mod x86;

pub use layout::{CONST_METHOD_BYTES, CodeHeap, Identity, Layout, MAX_HEAPS, Memory, mix};

use crate::{kernel::StackHeader, tree::opaque};
use core::cell::Cell;
use layout::BLOB_BYTES;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Room for 1,024 Java frames, the stubs between them, and native and kernel frames on top.
pub const MAX_FRAMES: usize = 1280;
pub const MAX_STEPS: u32 = 2048;
const MAX_NATIVE_FRAMES: u32 = 96;
/// How many callers of the top frame must be found before the guess stands.
const PROOF_STEPS: u32 = 3;
const SCANNED_SLOTS: u32 = 64;
/// A frame pointer further up than this belongs to some caller, not to a stub.
const STUB_FRAME_BYTES: u64 = 1024;
/// For a thread that is not the JVM's.
const ASSUMED_STACK_BYTES: u64 = 8 << 20;
/// How much of an interpreted frame is read, below its frame pointer.
const SLOTS_BELOW: usize = 8 * 8;

pub mod kind {
    pub const KERNEL: u32 = 0;
    pub const NATIVE: u32 = 1;
    /// The address is the blob's, and the check is part of its name's address.
    pub const STUB: u32 = 2;
    /// The address is the nmethod's, the check is its compile id, and the offset leads to the pc.
    pub const COMPILED: u32 = 3;
    /// The address is the `Method*`, the check is its [`super::Identity`], and the offset is the bytecode index.
    pub const INTERPRETED: u32 = 4;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Frame {
    pub address: u64,
    pub check: u32,
    kind_and_offset: u32,
}

impl Frame {
    #[inline(always)]
    pub const fn new(kind: u32, address: u64, check: u32, offset: u64) -> Self {
        Self { address, check, kind_and_offset: kind << 29 | (offset as u32 & (u32::MAX >> 3)) }
    }

    pub fn kind(self) -> u32 {
        self.kind_and_offset >> 29
    }

    pub fn offset(self) -> u32 {
        self.kind_and_offset & (u32::MAX >> 3)
    }

    #[inline(always)]
    pub fn hash(self, hash: u64) -> u64 {
        mix(mix(hash, self.address), u64::from(self.check) << 32 | u64::from(self.kind_and_offset))
    }
}

/// How a walk ended.
pub mod outcome {
    /// At the thread's first Java frame.
    pub const WHOLE: u32 = 0;
    /// The thread is not running Java code, and has none below.
    pub const NOT_JAVA: u32 = 1;
    pub const TOO_DEEP: u32 = 2;
    pub const UNREADABLE: u32 = 3;
    /// A return address leads to no code of the JVM's.
    pub const UNKNOWN_CODE: u32 = 4;
    pub const BAD_INTERPRETED_FRAME: u32 = 5;
    /// No guess at the top frame's caller held.
    pub const TOP_FRAME: u32 = 6;
    /// Between Java and the JVM's own code, with no trace of the last Java frame.
    pub const NO_ANCHOR: u32 = 7;
}

#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
    pub rax: u64,
    pub rbx: u64,
    /// In the interpreter: the bytecode pointer or, during a call, the caller's sp.
    pub r13: u64,
    /// In generated code: the `JavaThread`.
    pub r15: u64,
    pub tls: u64,
}

/// Also the layout of a `JavaFrameAnchor`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
struct Cursor {
    sp: u64,
    pc: u64,
    fp: u64,
}

mod phase {
    pub const NATIVE: u32 = 0;
    pub const TOP: u32 = 1;
    pub const GUESS: u32 = 2;
    pub const CALLER: u32 = 3;
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Walk {
    top: Registers,
    at: Cursor,
    anchor: Cursor,
    stack_end: u64,
    /// The size of the top frame, if that is compiled; otherwise 0.
    top_bytes: u64,
    /// The last method, and the last name of a blob with its first bytes: the next frame often has the same.
    method: u64,
    identity: Identity,
    name: u64,
    name_start: u64,
    /// Copies of the current frame's structures, too large for the kernel's stack.
    blob: [u8; BLOB_BYTES],
    const_method: [u8; CONST_METHOD_BYTES],
    slots: [u8; SLOTS_BELOW + 16],
    phase: u32,
    is_in_java: u32,
    /// The number of the next guess, the steps that must still succeed, and the frames that are certain.
    guess: u32,
    unproved: u32,
    certain: u32,
    natives: u32,
    pub record: Record,
}

/// A walk's result, as it goes to the loader. The walker sets the header's `frames`, `outcome` and `java_thread`.
#[derive(FromBytes)]
#[repr(C)]
pub struct Record {
    pub header: StackHeader,
    /// Innermost first.
    pub frames: [Frame; MAX_FRAMES],
}

struct Watched<'a, M> {
    memory: &'a M,
    has_failed: Cell<bool>,
}

impl<M: Memory> Memory for Watched<'_, M> {
    #[inline(always)]
    fn fill(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let filled = self.memory.fill(address, bytes);
        if filled.is_none() {
            self.has_failed.set(true);
        }
        filled
    }
}

/// `Err` ends the walk, with that outcome.
type Step = Result<(), u32>;

#[inline(always)]
fn readable<T>(value: Option<T>) -> Result<T, u32> {
    value.ok_or(outcome::UNREADABLE)
}

impl Walk {
    /// Frames that are already there, such as the kernel's, stay on top.
    #[inline(always)]
    pub fn start(&mut self, layout: &Layout, memory: &impl Memory, top: &Registers) {
        self.reset(layout, top);
        let thread =
            if layout.thread_slot == 0 { Some(top.r15) } else { memory.field(top.tls, layout.thread_slot) };
        if let Some(thread) = thread {
            self.adopt(layout, memory, thread);
        }
    }

    /// Starts at the last Java frame of a thread that is in the JVM's own code or in native code.
    #[inline(always)]
    pub fn start_at_anchor(&mut self, layout: &Layout, memory: &impl Memory, thread: u64) -> Option<()> {
        let sp = memory.field::<u64>(thread, layout.thread_anchor).filter(|&sp| sp != 0)?;
        self.reset(layout, &Registers { sp, ..Registers::default() });
        self.adopt(layout, memory, thread).filter(|()| self.anchor.sp != 0)?;
        self.resume_at(self.anchor, memory).ok()
    }

    #[inline(always)]
    fn reset(&mut self, layout: &Layout, top: &Registers) {
        self.top = *top;
        self.at = Cursor { sp: top.sp, pc: top.pc, fp: top.fp };
        (self.anchor, self.stack_end) = (Cursor::default(), top.sp.wrapping_add(ASSUMED_STACK_BYTES));
        (self.is_in_java, self.guess, self.unproved, self.natives, self.top_bytes) = (0, 0, 0, 0, 0);
        (self.method, self.name, self.record.header.outcome) = (0, 0, outcome::TOO_DEEP);
        self.phase = if layout.is_generated(top.pc) { phase::TOP } else { phase::NATIVE };
    }

    /// Takes `thread` for the current one if its stack is ours.
    #[inline(always)]
    fn adopt(&mut self, layout: &Layout, memory: &impl Memory, thread: u64) -> Option<()> {
        let base: u64 = memory.field(thread, layout.stack_base)?;
        if base.wrapping_sub(self.top.sp) > memory.field(thread, layout.stack_size)? {
            return None;
        }
        (self.record.header.java_thread, self.stack_end) = (thread, base);
        // In a thread of the collector these fields are something else, which will not point into its stack.
        self.is_in_java = (memory.field::<u32>(thread, layout.thread_state)? == layout.in_java).into();
        let anchor: Cursor = memory.field(thread, layout.thread_anchor)?;
        if self.is_on_stack(anchor.sp, self.top.sp) {
            self.anchor = anchor;
        }
        Some(())
    }

    #[inline(always)]
    fn is_on_stack(&self, address: u64, lowest: u64) -> bool {
        address >= lowest && address < self.stack_end
    }

    #[inline(always)]
    pub fn push(&mut self, frame: Frame) -> Step {
        *self.record.frames.get_mut(opaque(self.record.header.frames as usize)).ok_or(outcome::TOO_DEEP)? =
            frame;
        self.record.header.frames += 1;
        Ok(())
    }

    /// Returns false at the end.
    #[inline(always)]
    pub fn step(&mut self, layout: &Layout, memory: &impl Memory) -> bool {
        let memory = &Watched { memory, has_failed: Cell::new(false) };
        let result = match self.phase {
            phase::NATIVE => self.native(layout, memory),
            phase::GUESS => self.next_guess(layout, memory),
            _ => self.generated(layout, memory),
        };
        match result {
            // What could not be read may have been right, and the next guess would then pass over frames.
            _ if memory.has_failed.get() => {
                self.record.header.outcome = outcome::UNREADABLE;
                return false;
            }
            Ok(()) => {}
            Err(outcome::UNREADABLE | outcome::UNKNOWN_CODE | outcome::BAD_INTERPRETED_FRAME)
                if self.unproved > 0 =>
            {
                (self.record.header.frames, self.phase) = (self.certain, phase::GUESS);
            }
            Err(outcome) => {
                self.record.header.outcome = outcome;
                return false;
            }
        }
        true
    }

    /// Follows frame pointers, which libjvm keeps, as far as they go.
    #[inline(always)]
    fn native(&mut self, layout: &Layout, memory: &impl Memory) -> Step {
        let Cursor { sp, pc, fp } = self.at;
        // A return address may lie just past the end of its function.
        self.push(Frame::new(kind::NATIVE, pc.wrapping_sub((self.natives > 0).into()), 0, 0))?;
        self.natives += 1;
        let is_called_by_java = self.anchor.sp == 0 && self.is_in_java != 0;
        // A function without a frame leaves rbp as Java code had it.
        let is_frameless = is_called_by_java
            && self.natives == 1
            && memory.read(sp).is_some_and(|pc| layout.is_generated(pc));

        let is_linked =
            self.is_on_stack(fp, sp) && (self.anchor.sp == 0 || fp < self.anchor.sp) && !is_frameless;
        if let Some([caller_fp, caller_pc]) = is_linked.then(|| memory.read::<[u64; 2]>(fp)).flatten() {
            self.at = Cursor { sp: fp.wrapping_add(16), pc: caller_pc, fp: caller_fp };
            if !layout.is_generated(caller_pc) && caller_pc != 0 && self.natives < MAX_NATIVE_FRAMES {
                return Ok(());
            }
        } else {
            self.at = Cursor { sp: sp.wrapping_add(8), pc: memory.read(sp).unwrap_or(0), fp };
        }
        if self.anchor.sp != 0 {
            return self.resume_at(self.anchor, memory);
        }
        if !is_called_by_java {
            return Err(outcome::NOT_JAVA);
        }
        // r13 is left over from some caller far below.
        (self.top.sp, self.top.fp, self.guess) = (sp, fp, self.guess.max(2));
        self.try_guess(self.at);
        Ok(())
    }

    #[inline(always)]
    fn resume_at(&mut self, anchor: Cursor, memory: &impl Memory) -> Step {
        (self.at, self.phase) = (anchor, phase::CALLER);
        if anchor.pc == 0 {
            self.at.pc = readable(memory.read(anchor.sp.wrapping_sub(8)))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn try_guess(&mut self, caller: Cursor) {
        (self.at, self.phase, self.certain, self.unproved) =
            (caller, phase::CALLER, self.record.header.frames, PROOF_STEPS);
    }

    #[inline(always)]
    fn next_guess(&mut self, layout: &Layout, memory: &impl Memory) -> Step {
        let Registers { sp, fp, rax, r13, .. } = self.top;
        self.guess += 1;
        let caller = match self.guess {
            // An adapter, or an interpreted method's entry: the return address moves between the stack and rax.
            1 | 2 if self.is_on_stack(r13, sp) => Some(Cursor {
                sp: r13,
                pc: if self.guess == 1 { memory.read(sp).unwrap_or(0) } else { rax },
                fp,
            }),
            // A stub that has a frame pointer was tried with it first.
            3 if fp.wrapping_sub(sp) < STUB_FRAME_BYTES
                && (self.natives > 0 || layout.is_interpreter(self.top.pc)) =>
            {
                below(memory, fp.wrapping_add(16))
            }
            // An intrinsic, such as that of `String.compareTo`, has pushed a word.
            3 if self.top_bytes != 0 => below(memory, sp.wrapping_add(self.top_bytes).wrapping_add(8)),
            ..=3 => None,
            guess if guess < 4 + SCANNED_SLOTS => {
                let slot = sp.wrapping_add(u64::from(guess - 4) * 8);
                let word = memory.read(slot).unwrap_or(0);
                if self.natives == 1 && self.relink(layout, memory, slot, word).is_some() {
                    return Ok(());
                }
                Some(Cursor { sp: slot.wrapping_add(8), pc: word, fp })
            }
            _ => return Err(if self.natives > 0 { outcome::NO_ANCHOR } else { outcome::TOP_FRAME }),
        };
        if let Some(caller) = caller.filter(|caller| layout.is_generated(caller.pc)) {
            self.try_guess(caller);
        }
        Ok(())
    }
}

impl Walk {
    /// glibc uses rbp for other things, but saves its caller's on the stack. If `word` is that of a native frame,
    /// the walk goes on from there; if of an interpreted frame, it serves the guesses to come.
    #[inline(always)]
    fn relink(&mut self, layout: &Layout, memory: &impl Memory, slot: u64, word: u64) -> Option<()> {
        let is_near = |upper: u64, lower: u64| upper.wrapping_sub(lower).wrapping_sub(1) < STUB_FRAME_BYTES;
        let [sender_sp, fp, pc] =
            memory.read::<[u64; 3]>(Some(word).filter(|&word| is_near(word, slot))?.wrapping_sub(8))?;
        if layout.is_generated(pc) {
            self.top.fp = if is_near(sender_sp, word) { word } else { self.top.fp };
            return None;
        }
        let is_native = !self.is_on_stack(pc, slot) && pc >> 32 != 0 && is_near(fp, word);
        is_native.then(|| {
            (self.at, self.phase, self.unproved) =
                (Cursor { sp: word.wrapping_add(16), pc, fp }, phase::NATIVE, 0)
        })
    }
}

/// The caller whose stack pointer is `sp`: its return address and frame pointer lie just below.
#[inline(always)]
fn below(memory: &impl Memory, sp: u64) -> Option<Cursor> {
    memory.read::<[u64; 2]>(sp.wrapping_sub(16)).map(|[fp, pc]| Cursor { sp, pc, fp })
}
