//! Finds a constructor's call of `super(...)` or `this(...)`, which no exception handler may cover.

use super::{
    Skip,
    class_file::ClassFile,
    code::{Code, overwrites_this},
};
use crate::hotspot::MethodName;
use ristretto_classfile::{Constant, attributes::Instruction};

/// Their constructors neither throw nor call back.
const HARMLESS: [&str; 4] = ["java.lang.Object", "java.lang.Enum", "java.lang.Number", "java.lang.Record"];

pub struct Delegation {
    /// The index of the `invokespecial`.
    pub index: usize,
    pub callee: MethodName,
}

impl Delegation {
    pub fn may_throw(&self) -> bool {
        !HARMLESS.contains(&self.callee.class.as_str())
    }
}

/// Accepts only code that the call cuts in two: `this` is uninitialized before it and initialized after.
pub fn delegation(class: &ClassFile<'_>, code: &Code<'_>, jumps: &[(u16, u16)]) -> Result<Delegation, Skip> {
    let mut created = Vec::new();
    for (index, (position, instruction)) in code.instructions.iter().enumerate() {
        let callee = match instruction {
            _ if overwrites_this(instruction) => break,
            Instruction::New(new) => {
                created.push(class.class_name(*new)?);
                continue;
            }
            Instruction::Invokespecial(callee) => class.pool.try_get(*callee)?,
            _ => continue,
        };
        let Constant::MethodRef { class_index, name_and_type_index } = callee else { continue };
        let (&name, &descriptor) = class.pool.try_get_name_and_type(*name_and_type_index)?;
        let owner = class.class_name(*class_index)?;
        if class.text(name)? != b"<init>" || created.pop_if(|new| *new == owner).is_some() {
            continue;
        }

        let is_before = |other: u16| other <= *position;
        let is_own =
            [class.this_class, class.super_class].iter().any(|&own| class.class_name(own) == Ok(owner));
        let is_cut = jumps.iter().all(|&(from, to)| is_before(from) == is_before(to))
            && code.handlers.iter().all(|handler| {
                [handler.end, handler.target]
                    .iter()
                    .all(|&other| is_before(other) == is_before(handler.start))
            });
        if !(created.is_empty() && is_own && is_cut) {
            break;
        }
        return Ok(Delegation {
            index,
            callee: MethodName::from_symbols(owner, b"<init>", class.text(descriptor)?),
        });
    }
    Err(Skip::UnusualConstructor)
}
