//! Functions that do nothing, for the kernel to probe and read the arguments of.

/// The kernel probes the first instruction, and can emulate a `nop` without single-stepping.
macro_rules! landmark {
    ($visibility:vis fn $name:ident($($parameters:tt)*)) => {
        #[unsafe(naked)]
        $visibility extern "C" fn $name($($parameters)*) {
            std::arch::naked_asm!("nop", "ret")
        }
    };
}
pub(crate) use landmark;
