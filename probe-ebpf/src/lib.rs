//! The kernel programs of jvmprobe, a file for each family of probes.

#![no_std]

mod allocations;
mod callers;
mod deferred;
mod maps;
mod methods;
mod names;
mod safepoints;
mod scheduler;
mod slow;
mod stacks;
mod thread;
mod timer;
mod usdt;
mod waits;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[cfg(feature = "standalone")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // Never reached: the build fails if a call of this survives.
    loop {
        core::hint::black_box(());
    }
}
