//! A method's Code attribute, with every position as a byte offset.

use super::{
    Facts, Skip,
    class_file::{Attribute, ClassFile, attribute, list},
    signature,
};
use crate::hotspot::decode;
use ristretto_classfile::{Constant, attributes::Instruction, byte_reader::ByteReader};
use std::collections::BTreeSet;

pub struct Code<'a> {
    pub max_stack: u16,
    pub max_locals: u16,
    pub length: u16,
    pub instructions: Vec<(u16, Instruction)>,
    pub handlers: Vec<Handler>,
    pub attributes: Vec<Attribute<'a>>,
}

#[derive(Clone, Copy)]
pub struct Handler {
    pub start: u16,
    pub end: u16,
    pub target: u16,
    /// 0 catches everything.
    pub class: u16,
}

pub fn words<const N: usize>(reader: &mut ByteReader<'_>) -> Result<[u16; N], Skip> {
    let mut words = [0; N];
    for word in &mut words {
        *word = reader.read_u16()?;
    }
    Ok(words)
}

impl<'a> Code<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Skip> {
        let reader = &mut ByteReader::new(bytes);
        let [max_stack, max_locals, 0, length @ (1..)] = words(reader)? else { return Err(Skip::Malformed) };
        let mut body = ByteReader::new(reader.read_bytes(length.into())?);
        let mut instructions = Vec::with_capacity(usize::from(length) / 2);
        while body.remaining() > 0 {
            // The library adds a wide jump's offset to its position without a check.
            if let [200 | 201, high, ..] = body.remaining_slice()
                && !matches!(high, 0 | 0xff)
            {
                return Err(Skip::Malformed);
            }
            instructions.push((body.position() as u16, Instruction::from_bytes(&mut body)?));
        }
        let handlers = list(reader, |reader| {
            words(reader).map(|[start, end, target, class]| Handler { start, end, target, class })
        })?;
        Ok(Self {
            max_stack,
            max_locals,
            length,
            instructions,
            handlers,
            attributes: list(reader, attribute)?,
        })
    }

    pub fn facts(&self, class: &ClassFile<'_>) -> Facts {
        Facts { line: self.first_line(class), length: self.length, calls: self.calls(class) }
    }

    fn first_line(&self, class: &ClassFile<'_>) -> Option<u32> {
        let table = class.attribute(&self.attributes, "LineNumberTable")?;
        list(&mut ByteReader::new(table.bytes), words::<2>)
            .ok()?
            .into_iter()
            .min()
            .map(|[_, line]| line.into())
    }

    /// The signatures of the methods that it names, sorted.
    fn calls(&self, class: &ClassFile<'_>) -> Vec<u32> {
        use Instruction::{Invokeinterface, Invokespecial, Invokestatic, Invokevirtual};
        let callee = |(_, instruction): &(u16, Instruction)| {
            let (Invokevirtual(callee)
            | Invokespecial(callee)
            | Invokestatic(callee)
            | Invokeinterface(callee, _)) = instruction
            else {
                return None;
            };
            let (Constant::MethodRef { name_and_type_index, .. }
            | Constant::InterfaceMethodRef { name_and_type_index, .. }) = class.pool.get(*callee)?
            else {
                return None;
            };
            let (&name, &descriptor) = class.pool.try_get_name_and_type(*name_and_type_index).ok()?;
            Some(signature(&decode(class.text(name).ok()?), &decode(class.text(descriptor).ok()?)))
        };
        self.instructions.iter().filter_map(callee).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Each jump, as its own position and its target.
    pub fn jumps(&self) -> Result<Vec<(u16, u16)>, Skip> {
        let mut jumps = Vec::new();
        for (position, instruction) in &self.instructions {
            retarget(&mut instruction.clone(), *position, *position, |target| {
                jumps.push((*position, target));
                Ok(target)
            })?;
        }
        Ok(jumps)
    }
}

/// Passes each target of an instruction that moves from `old` to `new` through `map`.
pub fn retarget(
    instruction: &mut Instruction,
    old: u16,
    new: u16,
    mut map: impl FnMut(u16) -> Result<u16, Skip>,
) -> Result<(), Skip> {
    use Instruction::*;
    let mut map_wide = |target: i64| map(u16::try_from(target).map_err(|_| Skip::Malformed)?).map(i32::from);
    let relative: Vec<&mut i32> = match instruction {
        Ifeq(target) | Ifne(target) | Iflt(target) | Ifge(target) | Ifgt(target) | Ifle(target)
        | If_icmpeq(target) | If_icmpne(target) | If_icmplt(target) | If_icmpge(target)
        | If_icmpgt(target) | If_icmple(target) | If_acmpeq(target) | If_acmpne(target) | Goto(target)
        | Jsr(target) | Ifnull(target) | Ifnonnull(target) => {
            let moved = map_wide((*target).into())?;
            i16::try_from(moved - i32::from(new)).map_err(|_| Skip::BranchTooFar)?;
            *target = moved as u16;
            return Ok(());
        }
        Goto_w(target) | Jsr_w(target) => {
            *target = map_wide((*target).into())?;
            return Ok(());
        }
        Tableswitch(switch) => switch.offsets.iter_mut().chain([&mut switch.default]).collect(),
        Lookupswitch(switch) => switch.pairs.values_mut().chain([&mut switch.default]).collect(),
        _ => return Ok(()),
    };
    for offset in relative {
        *offset = map_wide(i64::from(old) + i64::from(*offset))? - i32::from(new);
    }
    Ok(())
}

pub fn is_return(instruction: &Instruction) -> bool {
    (Instruction::Ireturn.code()..=Instruction::Return.code()).contains(&instruction.code())
}

pub fn overwrites_this(instruction: &Instruction) -> bool {
    use Instruction::*;
    matches!(instruction, Istore_0 | Lstore_0 | Fstore_0 | Dstore_0 | Astore_0)
        || matches!(instruction, Istore(0) | Lstore(0) | Fstore(0) | Dstore(0) | Astore(0))
        || matches!(instruction, Istore_w(0) | Lstore_w(0) | Fstore_w(0) | Dstore_w(0) | Astore_w(0))
}

/// Whether an instruction can neither throw nor run other code, whatever its operands.
pub fn is_inert(instruction: &Instruction) -> bool {
    use Instruction::*;
    let within =
        |first: Instruction, last: Instruction| (first.code()..=last.code()).contains(&instruction.code());
    match instruction {
        Idiv | Ldiv | Irem | Lrem | Ldc(_) | Ldc_w(_) | Ldc2_w(_) => false,
        Ifnull(_) | Ifnonnull(_) | Tableswitch(_) | Lookupswitch(_) => true,
        _ => {
            within(Nop, Aload_3)
                || within(Istore(0), Astore_3)
                || within(Pop, Goto(0))
                || is_return(instruction)
        }
    }
}
