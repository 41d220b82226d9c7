//! Where a USDT probe site keeps an argument: decoded by the loader, evaluated in the kernel.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `method__entry` has the most arguments of the probes that are read.
pub const MAX_ARGUMENTS: usize = 7;
/// rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8 to r15.
pub type Registers = [u64; 16];
pub const RSP: usize = 4;
pub const RBP: usize = 5;

/// `displacement + base + index * scale`, read from memory if `indirect`, then cut to `size` bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Operand {
    pub displacement: i64,
    pub base: u8,
    /// 1 if there is a base register, else 0.
    pub base_scale: u8,
    pub index: u8,
    pub index_scale: u8,
    /// 8 for `%ah` and its kin.
    pub shift: u8,
    pub indirect: u8,
    pub size: u8,
    pub signed: u8,
}

pub type Site = [Operand; MAX_ARGUMENTS];

impl Operand {
    /// `load` reads `size` bytes of the JVM's memory.
    #[inline(always)]
    pub fn evaluate(&self, registers: &Registers, load: impl FnOnce(u64, u8) -> Option<u64>) -> Option<u64> {
        let term = |register: u8, scale: u8| registers[usize::from(register) & 15].wrapping_mul(scale.into());
        let sum = (self.displacement as u64)
            .wrapping_add(term(self.base, self.base_scale))
            .wrapping_add(term(self.index, self.index_scale));
        let value =
            if self.indirect != 0 { load(sum, self.size)? } else { sum.wrapping_shr(self.shift.into()) };
        let unused_bits = 64u32.wrapping_sub(u32::from(self.size) * 8);
        let value = value.wrapping_shl(unused_bits);
        Some(if self.signed != 0 {
            (value as i64).wrapping_shr(unused_bits) as u64
        } else {
            value.wrapping_shr(unused_bits)
        })
    }
}
