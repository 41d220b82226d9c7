//! What the kernel programs, the JVMTI helper and the loader must agree on.
//!
//! The logic here runs in all three, so it cannot panic and every loop in it is bounded.

#![cfg_attr(not(any(test, feature = "std")), no_std)]

pub mod events;
pub mod heap;
pub mod histogram;
pub mod kernel;
#[cfg(feature = "std")]
pub mod mapped;
pub mod meter;
pub mod open_calls;
pub mod operand;
#[cfg(feature = "std")]
pub mod protocol;
pub mod shadow;
mod shared;
pub mod slots;
#[cfg(test)]
mod testing;
pub mod tree;
pub mod walk;

pub use shared::Shared;
