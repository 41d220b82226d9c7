//! Recognizes the few instructions with which HotSpot builds and removes frames on x86-64.
//!
//! They come from `MacroAssembler::verified_entry`, `C1_MacroAssembler::build_frame`, `MachEpilogNode::emit`
//! and the interpreter's `remove_activation`. Each function takes the bytes at an address, in memory order.

/// No prologue is longer.
pub const PROLOGUE_BYTES: u64 = 32;

const PUSH_RBP: u8 = 0x55;
const POP_RBP: u8 = 0x5d;
const RET: u8 = 0xc3;

/// How much of a frame is on the stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Built {
    ReturnAddress,
    /// And the caller's rbp.
    FramePointer,
    /// All its space, but rbp is not saved yet.
    Space,
    Whole,
}

/// `before` is the byte before the instruction.
#[inline(always)]
pub fn in_prologue(before: u8, code: [u8; 8]) -> Built {
    match code {
        // The stack bang, then `push rbp`.
        [0x89, 0x84, 0x24, _, _, _, 0xff, _] | [PUSH_RBP, ..] => Built::ReturnAddress,
        // `mov rbp, rsp`
        [0x48, 0x89, 0xe5, ..] | [0x48, 0x8b, 0xec, ..] if before == PUSH_RBP => Built::FramePointer,
        // `sub rsp, n`, after `push rbp` or `mov rbp, rsp`
        [0x48, 0x81 | 0x83, 0xec, ..] if matches!(before, PUSH_RBP | 0xe5 | 0xec) => Built::FramePointer,
        // `mov [rsp + n], rbp`
        [0x48, 0x89, 0x6c | 0xac, 0x24, ..] => Built::Space,
        _ => Built::Whole,
    }
}

/// The length of an instruction that may lie between `pop rbp` and `ret`; 0 for `ret` itself.
#[inline(always)]
pub fn epilogue_step(code: [u8; 8]) -> Option<u64> {
    match code {
        [RET, ..] => Some(0),
        // `cmp rsp, [r15 + n]`, `mov r10, [r15 + n]`
        [0x49, 0x3b, 0x67, ..] | [0x4d, 0x8b, 0x57, ..] => Some(4),
        [0x49, 0x3b, 0xa7, ..] | [0x4d, 0x8b, 0x97, ..] => Some(7),
        // `ja`, `jne`, `test [rip + n], eax`
        [0x0f, 0x87 | 0x85, ..] | [0x85, 0x05, ..] => Some(6),
        // `mov r10, n`, `test [r10], eax`
        [0x49, 0xba, ..] => Some(10),
        [0x41, 0x85, 0x02, ..] => Some(3),
        // `cmp qword [r15 + n], 0`
        [0x49, 0x83, 0x7f, ..] => Some(5),
        [0x49, 0x81, 0x7f, ..] => Some(8),
        _ => None,
    }
}

#[inline(always)]
pub fn is_pop_rbp(code: [u8; 8]) -> bool {
    code[0] == POP_RBP
}

/// After the interpreter's `leave` come `pop r13`, `mov rsp, rbx` and `jmp r13`. Returns whether the return
/// address is still on the stack.
#[inline(always)]
pub fn in_interpreter_return(code: [u8; 8]) -> Option<bool> {
    match code {
        [0x41, 0x5d, 0x48, 0x8b, 0xe3, ..] => Some(true),
        [0x48, 0x8b, 0xe3, 0x41, 0xff, 0xe5, ..] | [0x41, 0xff, 0xe5, ..] => Some(false),
        _ => None,
    }
}
