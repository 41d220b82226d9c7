//! Arguments of USDT probes. A site's attach cookie is its index in [`SITES`], with its event above.

use crate::maps::{QUIETLY, RECORDS, Run, volatile};
use aya_ebpf::{
    EbpfContext,
    helpers::{bpf_get_attach_cookie, generated::bpf_probe_read_user},
    macros::map,
    maps::Array,
    programs::ProbeContext,
};
use probe_common::{
    events::Event,
    heap::Span,
    kernel::{Loss, Text},
    operand::{Registers, Site},
    shadow::Frames,
    tree::opaque,
};

#[map]
static SITES: Array<Site> = Array::with_max_entries(256, 0);

pub struct Arguments {
    site: &'static Site,
    /// A copy, because the verifier allows no variable offset into the context.
    pub registers: Registers,
}

impl Arguments {
    #[inline(always)]
    pub fn of(context: &ProbeContext) -> Option<Self> {
        Self::at(0, context)
    }

    /// `known_site` is one more than the site's index, which saves a call, or 0.
    #[inline(always)]
    pub fn at(known_site: u32, context: &ProbeContext) -> Option<Self> {
        // SAFETY: the context is the program's own.
        let cookie = || unsafe { bpf_get_attach_cookie(context.as_ptr()) } as u32;
        let site = SITES.get(known_site.checked_sub(1).unwrap_or_else(cookie))?;
        // SAFETY: a probe's context is the user's registers.
        let r = unsafe { &*context.regs };
        macro_rules! registers {
            ($($name:ident)*) => { [$(volatile(&r.$name)),*] };
        }
        Some(Self {
            site,
            registers: registers!(rax rcx rdx rbx rsp rbp rsi rdi r8 r9 r10 r11 r12 r13 r14 r15),
        })
    }

    /// The bytes whose address is this argument, and whose length is the next.
    #[inline(always)]
    pub fn span(&self, index: usize) -> Option<Span> {
        Some(Span::new(self.get(index)?, self.get(index + 1)?.min(u16::MAX.into()) as u16))
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<u64> {
        self.site.get(index)?.evaluate(&self.registers, read_user)
    }
}

/// A test for the event that the probed site stands for.
#[inline(always)]
pub fn is(context: &ProbeContext) -> impl Fn(Event) -> bool + use<> {
    // SAFETY: the context is the program's own.
    let cookie = unsafe { bpf_get_attach_cookie(context.as_ptr()) };
    move |event| cookie >> 32 == event as u64
}

/// Reads a little-endian integer of up to eight bytes.
#[inline(always)]
pub fn read_user(address: u64, size: u8) -> Option<u64> {
    let mut value = 0u64;
    let size = (opaque(size.wrapping_sub(1).into()) & 7) + 1;
    // SAFETY: `value` is writable for eight bytes, and the kernel checks the source.
    let status = unsafe { bpf_probe_read_user((&raw mut value).cast(), size as u32, address as *const _) };
    (status == 0).then_some(value)
}

impl Run {
    /// Sends a string of the JVM's to the loader, whole: a symbol is at most 65,535 bytes.
    #[inline(always)]
    pub fn emit_text(&self, tag: u32, subject: u32, form: u32, bytes: Span) -> Option<()> {
        let sent = emit_text(tag, subject, form, bytes);
        if !sent {
            self.lose(Loss::RingFull, 1);
        }
        sent.then_some(())
    }
}

/// A reservation's size must be a constant, so there are three.
#[inline(never)]
fn emit_text(tag: u32, subject: u32, form: u32, bytes: Span) -> bool {
    let text = Text { tag, subject, form, length: bytes.length().into(), uncopied_at: bytes.address() };
    match text.length {
        ..128 => emit_sized::<128>(text),
        128..1024 => emit_sized::<1024>(text),
        _ => emit_sized::<65_536>(text),
    }
}

#[inline(always)]
fn emit_sized<const ROOM: usize>(mut text: Text) -> bool {
    #[repr(C)]
    struct Record<const ROOM: usize>(Text, [u8; ROOM]);

    let Some(mut entry) = RECORDS.reserve::<Record<ROOM>>(0) else { return false };
    let record = entry.as_mut_ptr();
    let length = opaque(text.length as usize) & (ROOM - 1);
    // SAFETY: both writes stay inside the reservation, and the kernel checks the source.
    unsafe {
        if bpf_probe_read_user((&raw mut (*record).1).cast(), length as u32, text.uncopied_at as *const _)
            == 0
        {
            text.uncopied_at = 0;
        }
        (&raw mut (*record).0).write(text);
    }
    entry.submit(QUIETLY);
    true
}
