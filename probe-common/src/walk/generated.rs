//! Steps over one frame of code that the JVM generated.

use super::{
    Cursor, Frame, Layout, Memory, Registers, SLOTS_BELOW, STUB_FRAME_BYTES, Step, Walk, below, kind,
    layout::field_in,
    outcome, phase, readable,
    x86::{self, Built},
};

/// The call stub's code lies this close to its return address.
const CALL_STUB_BYTES: u64 = 128;

// Slots below the frame pointer, from `cpu/x86/frame_x86.hpp`.
const SENDER_SP: u32 = 8;
const METHOD: u32 = 3 * 8;
const CALL_WRAPPER: u64 = 6 * 8;

// The first bytes of blobs' names.
pub(super) const NMETHOD: u64 = u64::from_le_bytes(*b"nmethod\0");
const NATIVE_NMETHOD: u64 = u64::from_le_bytes(*b"native n");
const ADAPTER: u64 = u64::from_le_bytes(*b"I2C/C2I ");
const FLUSH_STUB: u64 = u64::from_le_bytes(*b"flush_ic");
const UPCALL_STUB: u64 = u64::from_le_bytes(*b"upcall_s");

impl Walk {
    #[inline(always)]
    pub(super) fn generated(&mut self, layout: &Layout, memory: &impl Memory) -> Step {
        let Cursor { sp, pc, fp } = self.at;
        let is_top = self.phase == phase::TOP;
        let blob = if layout.is_interpreter(pc) { None } else { layout.blob_at(memory, pc) };
        let name_start = blob.and_then(|blob| self.load_blob(layout, memory, blob));
        if is_top && name_start == Some(FLUSH_STUB) {
            // The one stub that the JVM's own code calls often. It has no frame.
            (self.at.pc, self.at.sp, self.phase) =
                (readable(memory.read(sp))?, sp.wrapping_add(8), phase::NATIVE);
            return Ok(());
        }
        if is_top && self.anchor.sp != 0 {
            return self.resume_at(self.anchor, memory);
        }
        if is_top {
            // A guess could pass over whole frames, and is no answer to code that cannot be read.
            if name_start.is_none() && !layout.is_interpreter(pc) {
                return Err(outcome::UNREADABLE);
            }
            // Whatever fails from here on is taken for a wrong guess.
            self.try_guess(self.at);
        }

        let caller = if pc == layout.call_stub_return
            || (is_top && pc.abs_diff(layout.call_stub_return) < CALL_STUB_BYTES)
        {
            let wrapper: u64 = readable(memory.read(fp.wrapping_sub(CALL_WRAPPER)))?;
            if !self.is_on_stack(fp, sp) || !self.is_on_stack(wrapper, fp) {
                return Err(outcome::UNKNOWN_CODE);
            }
            return self.leave_java(memory, wrapper.wrapping_add(layout.wrapper_anchor.into()));
        } else if layout.is_interpreter(pc) {
            self.interpreted(layout, memory, is_top)?
        } else {
            let blob = blob.ok_or(outcome::UNKNOWN_CODE)?;
            let size = u64::from(self.blob_field(layout.blob_frame_size)?) * 8;
            match readable(name_start)? {
                NMETHOD | NATIVE_NMETHOD => self.compiled(layout, memory, blob, size, is_top)?,
                UPCALL_STUB if layout.upcall_frame_data != 0 && !is_top => {
                    let data: u32 = self.blob_field(layout.upcall_frame_data)?;
                    return self.leave_java(memory, sp.wrapping_add(data.into()));
                }
                // Only its frame pointer leads out of such a stub. A top frame that has pushed a word can seem to
                // return into one.
                _ if !is_top && size == 0 && !self.is_on_stack(fp, sp) => return Err(outcome::UNKNOWN_CODE),
                name => {
                    if is_top && name != ADAPTER {
                        // Only an adapter keeps its caller's stack pointer in r13.
                        self.guess = 3;
                    }
                    self.push(Frame::new(
                        kind::STUB,
                        blob,
                        self.name as u32,
                        if is_top { 0 } else { pc.wrapping_sub(blob) },
                    ))?;
                    self.stub(layout, memory, size, is_top)
                }
            }
        };

        if is_top {
            self.certain = self.record.header.frames;
        }
        let caller = readable(caller)?;
        if !self.is_on_stack(caller.sp, sp.wrapping_add((!is_top).into())) || !layout.is_generated(caller.pc)
        {
            return Err(outcome::UNKNOWN_CODE);
        }
        self.unproved = self.unproved.saturating_sub((!is_top).into());
        self.at = caller;
        Ok(())
    }

    /// Returns the first bytes of the blob's name.
    #[inline(always)]
    fn load_blob(&mut self, layout: &Layout, memory: &impl Memory, blob: u64) -> Option<u64> {
        memory.fill(blob, &mut self.blob)?;
        let name = field_in(&self.blob, layout.blob_name).filter(|&name| name != 0)?;
        if name != self.name {
            (self.name_start, self.name) = (memory.read(name)?, name);
        }
        Some(self.name_start)
    }

    #[inline(always)]
    fn blob_field(&self, offset: u32) -> Result<u32, u32> {
        readable(field_in(&self.blob, offset))
    }

    /// Native code called Java here, and saved the anchor of any Java frames further down.
    #[inline(always)]
    fn leave_java(&mut self, memory: &impl Memory, saved_anchor: u64) -> Step {
        let anchor: Cursor = readable(memory.read(saved_anchor))?;
        if anchor.sp != 0 && !self.is_on_stack(anchor.sp, saved_anchor) {
            return Err(outcome::UNKNOWN_CODE);
        }
        self.unproved = 0;
        if anchor.sp == 0 { Err(outcome::WHOLE) } else { self.resume_at(anchor, memory) }
    }

    #[inline(always)]
    fn interpreted(
        &mut self,
        layout: &Layout,
        memory: &impl Memory,
        is_top: bool,
    ) -> Result<Option<Cursor>, u32> {
        let Cursor { sp, pc, fp } = self.at;
        let Registers { rbx, r13, .. } = self.top;
        if is_top && self.is_on_stack(r13, sp) {
            // A call is under way, and the callee's frame is not whole. The guesses cover the time before `push rbp`.
            return Ok(below(memory, fp.wrapping_add(16))
                .filter(|_| fp >= sp && fp < r13)
                .map(|caller| Cursor { sp: r13, ..caller }));
        }
        if is_top && let Some(is_on_stack) = x86::in_interpreter_return(readable(memory.read(pc))?) {
            return Ok(if is_on_stack { memory.read(sp) } else { Some(r13) }.map(|pc| Cursor {
                sp: rbx,
                pc,
                fp,
            }));
        }

        if !self.is_on_stack(fp, sp) {
            return Err(outcome::BAD_INTERPRETED_FRAME);
        }
        readable(memory.fill(fp.wrapping_sub(SLOTS_BELOW as u64), &mut self.slots))?;
        let slot = |offset: u32| {
            readable(field_in::<u64, _>(&self.slots, (SLOTS_BELOW as u32).wrapping_sub(offset)))
        };
        let caller = Cursor { sp: slot(SENDER_SP)?, fp: slot(0)?, pc: slot(8u32.wrapping_neg())? };
        let (method, saved) = (slot(METHOD)?, slot(layout.bytecode_pointer)?);
        if method != self.method || method == 0 {
            self.identity = layout
                .identify(memory, method, &mut self.const_method)
                .ok_or(outcome::BAD_INTERPRETED_FRAME)?;
            self.method = method;
        }
        let identity = self.identity;
        let (live, saved) = (r13.wrapping_sub(identity.bytecode), saved.wrapping_sub(identity.bytecode));
        let size = u64::from(identity.code_size);
        let index = match size {
            // A native method.
            0 => 0,
            _ if is_top && live < size => live,
            _ if saved < size => saved,
            _ => return Err(outcome::BAD_INTERPRETED_FRAME),
        };
        self.push(Frame::new(kind::INTERPRETED, method, identity.check, index))?;
        Ok(Some(caller))
    }

    #[inline(always)]
    fn compiled(
        &mut self,
        layout: &Layout,
        memory: &impl Memory,
        blob: u64,
        size: u64,
        is_top: bool,
    ) -> Result<Option<Cursor>, u32> {
        let Cursor { sp, mut pc, fp } = self.at;
        if is_top {
            // In compiled code r13 and rbp are left over from some caller far below.
            (self.guess, self.top_bytes) = (2, size);
        }
        let offset = |field| self.blob_field(field).map(u64::from);
        let is_in_stubs = pc.wrapping_sub(blob) >= offset(layout.stub_offset)?;
        if is_in_stubs && !is_top {
            // The frame is marked for deoptimization: it returns to a handler, and keeps its real pc in a slot.
            pc = readable(memory.read(sp.wrapping_add(offset(layout.original_pc_offset)?)))?;
        }
        let built = if is_top {
            let built = built_at(memory, readable(self.verified_entry(layout, blob))?, pc, is_in_stubs);
            let Some(built) = built else {
                self.unproved = 0;
                return Err(outcome::UNREADABLE);
            };
            built
        } else {
            Built::Whole
        };
        if !(is_top && is_in_stubs) {
            self.push(Frame::new(
                kind::COMPILED,
                blob,
                offset(layout.compile_id)? as u32,
                pc.wrapping_sub(blob),
            ))?;
        }

        let with_live_fp = |sp: u64| memory.read(sp.wrapping_sub(8)).map(|pc| Cursor { sp, pc, fp });
        Ok(match built {
            Built::ReturnAddress => with_live_fp(sp.wrapping_add(8)),
            Built::FramePointer => below(memory, sp.wrapping_add(16)),
            Built::Space => with_live_fp(sp.wrapping_add(size)),
            // The frame that enters a virtual thread is larger by that thread's stack arguments.
            Built::Whole => match below(memory, sp.wrapping_add(size)) {
                Some(caller)
                    if !layout.is_generated(caller.pc)
                        && !is_top
                        && fp.wrapping_sub(sp.wrapping_add(size)) < 256 =>
                {
                    below(memory, fp.wrapping_add(16))
                }
                caller => caller,
            },
        })
    }

    #[inline(always)]
    fn verified_entry(&self, layout: &Layout, blob: u64) -> Option<u64> {
        if layout.blob_code_offset == 0 {
            return field_in(&self.blob, layout.verified_entry);
        }
        let code = blob.wrapping_add(field_in::<u32, _>(&self.blob, layout.blob_code_offset)?.into());
        Some(code.wrapping_add(field_in::<u16, _>(&self.blob, layout.verified_entry)?.into()))
    }

    #[inline(always)]
    fn stub(&self, layout: &Layout, memory: &impl Memory, size: u64, is_top: bool) -> Option<Cursor> {
        let Cursor { sp, fp, .. } = self.at;
        if is_top && let Some(pc) = Some(memory.read(sp)?).filter(|&pc| layout.is_generated(pc)) {
            return Some(Cursor { sp: sp.wrapping_add(8), pc, fp });
        }
        let has_frame_pointer = fp.wrapping_sub(sp) < STUB_FRAME_BYTES;
        match size {
            0 if is_top && !has_frame_pointer => None,
            1.. if !(is_top && has_frame_pointer) => below(memory, sp.wrapping_add(size)),
            _ => below(memory, fp.wrapping_add(16)),
        }
    }
}

#[inline(always)]
fn built_at(memory: &impl Memory, entry: u64, mut pc: u64, is_in_stubs: bool) -> Option<Built> {
    if pc <= entry || is_in_stubs {
        return Some(Built::ReturnAddress);
    }
    let mut code = memory.read(pc)?;
    if x86::is_pop_rbp(code) {
        return Some(Built::FramePointer);
    }
    if pc - entry < x86::PROLOGUE_BYTES {
        let built = x86::in_prologue(memory.read(pc - 1)?, code);
        if built != Built::Whole {
            return Some(built);
        }
    }
    for _ in 0..3 {
        match x86::epilogue_step(code) {
            Some(0) => return Some(Built::ReturnAddress),
            Some(length) => pc = pc.wrapping_add(length),
            None => break,
        }
        code = memory.read(pc)?;
    }
    Some(Built::Whole)
}
