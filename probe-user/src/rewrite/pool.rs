//! Constants added to the end of a class's pool, each once.

use super::{Probe, Skip};
use ristretto_classfile::{Constant, ConstantPool, JavaStr, attributes::Instruction};
use rustc_hash::FxHashMap;
use std::borrow::Cow;

pub struct Pool<'a> {
    pub probe: Probe<'a>,
    count: usize,
    added: Vec<u8>,
    indices: FxHashMap<Vec<u8>, u16>,
}

impl<'a> Pool<'a> {
    pub fn new(original: &ConstantPool<'_>, probe: Probe<'a>) -> Self {
        Self { probe, count: original.len() + 1, added: Vec::new(), indices: FxHashMap::default() }
    }

    /// The class file's `constant_pool_count`.
    pub fn count(&self) -> u16 {
        self.count as u16
    }

    pub fn added(&self) -> &[u8] {
        &self.added
    }

    fn add(&mut self, constant: &Constant<'_>) -> Result<u16, Skip> {
        let mut bytes = Vec::new();
        constant.to_bytes(&mut bytes)?;
        if let Some(&index) = self.indices.get(&bytes) {
            return Ok(index);
        }
        let index = u16::try_from(self.count).ok().filter(|&index| index < u16::MAX).ok_or(Skip::PoolFull)?;
        self.count += 1;
        self.added.extend(&bytes);
        self.indices.insert(bytes, index);
        Ok(index)
    }

    pub fn text(&mut self, modified_utf8: &[u8]) -> Result<u16, Skip> {
        self.add(&Constant::Utf8(Cow::Borrowed(JavaStr::from_mutf8(modified_utf8)?)))
    }

    pub fn class(&mut self, name: &[u8]) -> Result<u16, Skip> {
        let name = self.text(name)?;
        self.add(&Constant::Class(name))
    }

    pub fn push_int(&mut self, value: i32) -> Result<Instruction, Skip> {
        Ok(match i16::try_from(value) {
            Ok(short) => Instruction::Sipush(short),
            Err(_) => Instruction::Ldc_w(self.add(&Constant::Integer(value))?),
        })
    }

    pub fn call_probe(&mut self, (name, descriptor): (&str, &str)) -> Result<Instruction, Skip> {
        let class_index = self.class(self.probe.class.as_bytes())?;
        let (name_index, descriptor_index) = (self.text(name.as_bytes())?, self.text(descriptor.as_bytes())?);
        let name_and_type_index = self.add(&Constant::NameAndType { name_index, descriptor_index })?;
        Ok(Instruction::Invokestatic(self.add(&Constant::MethodRef { class_index, name_and_type_index })?))
    }
}
