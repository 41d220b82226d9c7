//! Finds the methods in a class file, and writes it again with some of their code replaced.
//!
//! Attributes stay as raw bytes. A full decode and encode would not be faithful: the library shortens an
//! exception range that reaches the end of a method, and refuses versions that it has not heard of.

use super::{Skip, pool::Pool};
use crate::hotspot::{MethodName, decode};
use ristretto_classfile::{ConstantPool, MethodAccessFlags, byte_reader::ByteReader};
use std::ops::Range;

/// Magic, minor and major version.
const HEADER: usize = 8;
const MAX_ANNOTATION_DEPTH: u32 = 64;

pub struct ClassFile<'a> {
    bytes: &'a [u8],
    pub version: u16,
    pub pool: ConstantPool<'a>,
    pool_end: usize,
    pub this_class: u16,
    pub super_class: u16,
    fields: Vec<Method<'a>>,
    pub methods: Vec<Method<'a>>,
    attributes: Vec<Attribute<'a>>,
}

pub struct Method<'a> {
    flags: MethodAccessFlags,
    pub name: u16,
    pub descriptor: u16,
    pub attributes: Vec<Attribute<'a>>,
}

pub struct Attribute<'a> {
    pub name: u16,
    pub bytes: &'a [u8],
    /// Where its length and content are, in what was being read.
    span: Range<usize>,
}

impl Method<'_> {
    pub fn is_abstract(&self) -> bool {
        self.flags.contains(MethodAccessFlags::ABSTRACT)
    }

    pub fn is_static(&self) -> bool {
        self.flags.contains(MethodAccessFlags::STATIC)
    }
}

/// Reads a count, and that many items.
pub fn list<'a, T>(
    reader: &mut ByteReader<'a>,
    mut item: impl FnMut(&mut ByteReader<'a>) -> Result<T, Skip>,
) -> Result<Vec<T>, Skip> {
    (0..reader.read_u16()?).map(|_| item(reader)).collect()
}

pub fn attribute<'a>(reader: &mut ByteReader<'a>) -> Result<Attribute<'a>, Skip> {
    let name = reader.read_u16()?;
    let start = reader.position();
    let length = reader.read_u32()?;
    Ok(Attribute { name, bytes: reader.read_bytes(length as usize)?, span: start..reader.position() })
}

/// Fields have the same form.
fn member<'a>(reader: &mut ByteReader<'a>) -> Result<Method<'a>, Skip> {
    Ok(Method {
        flags: MethodAccessFlags::from_bits_truncate(reader.read_u16()?),
        name: reader.read_u16()?,
        descriptor: reader.read_u16()?,
        attributes: list(reader, attribute)?,
    })
}

impl<'a> ClassFile<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Skip> {
        let reader = &mut ByteReader::new(bytes);
        let (0xCAFE_BABE, _minor, version) = (reader.read_u32()?, reader.read_u16()?, reader.read_u16()?)
        else {
            return Err(Skip::Malformed);
        };
        let pool = ConstantPool::from_bytes(reader)?;
        let pool_end = reader.position();
        let (_flags, this_class, super_class) = (reader.read_u16()?, reader.read_u16()?, reader.read_u16()?);
        list(reader, |reader| Ok(reader.read_u16()?))?;
        let fields = list(reader, member)?;
        let (methods, attributes) = (list(reader, member)?, list(reader, attribute)?);
        Ok(Self { bytes, version, pool, pool_end, this_class, super_class, fields, methods, attributes })
    }

    pub fn text(&self, index: u16) -> Result<&[u8], Skip> {
        Ok(self.pool.try_get_utf8(index)?.as_bytes())
    }

    pub fn class_name(&self, index: u16) -> Result<&[u8], Skip> {
        Ok(self.pool.try_get_class(index)?.as_bytes())
    }

    /// Dotted.
    pub fn name(&self) -> Result<String, Skip> {
        Ok(decode(self.class_name(self.this_class)?).replace('/', "."))
    }

    pub fn name_of(&self, method: &Method<'_>) -> Result<MethodName, Skip> {
        let class = self.class_name(self.this_class)?;
        Ok(MethodName::from_symbols(class, self.text(method.name)?, self.text(method.descriptor)?))
    }

    /// Whether a field reference names an instance field of this very class, and so cannot fail to link.
    pub fn declares_field(&self, reference: u16) -> bool {
        let is_declared = |(&class, &member)| {
            let (&name, &descriptor) = self.pool.try_get_name_and_type(member).ok()?;
            let mut fields = self.fields.iter().filter(|field| !field.is_static());
            Some(
                class == self.this_class
                    && fields.any(|field| (field.name, field.descriptor) == (name, descriptor)),
            )
        };
        self.pool.try_get_field_ref(reference).ok().and_then(is_declared).unwrap_or(false)
    }

    fn is_named(&self, attribute: &Attribute<'_>, name: &str) -> bool {
        self.text(attribute.name) == Ok(name.as_bytes())
    }

    pub fn attribute<'b>(&self, among: &'b [Attribute<'b>], name: &str) -> Option<&'b Attribute<'b>> {
        among.iter().find(|attribute| self.is_named(attribute, name))
    }

    pub fn source_file(&self) -> Option<String> {
        let index = ByteReader::new(self.attribute(&self.attributes, "SourceFile")?.bytes).read_u16().ok()?;
        self.text(index).ok().map(decode)
    }

    /// The descriptors of the method's annotations.
    pub fn annotations(&self, method: &Method<'_>) -> Result<Vec<String>, Skip> {
        let Some(table) = self.attribute(&method.attributes, "RuntimeVisibleAnnotations") else {
            return Ok(Vec::new());
        };
        list(&mut ByteReader::new(table.bytes), |reader| self.text(annotation(reader, 0)?).map(decode))
    }

    /// `bodies` holds new Code attributes by the index of their method, in order.
    pub fn with_code(&self, pool: &Pool<'_>, bodies: &[(usize, Vec<u8>)]) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.bytes.len() * 2);
        out.extend(&self.bytes[..HEADER]);
        out.extend(pool.count().to_be_bytes());
        out.extend(&self.bytes[HEADER + 2..self.pool_end]);
        out.extend(pool.added());
        let mut copied = self.pool_end;
        for (method, body) in bodies {
            let Some(old) = self.attribute(&self.methods[*method].attributes, "Code") else { continue };
            out.extend(&self.bytes[copied..old.span.start]);
            out.extend((body.len() as u32).to_be_bytes());
            out.extend(body);
            copied = old.span.end;
        }
        out.extend(&self.bytes[copied..]);
        out
    }
}

/// Steps over an annotation, and returns its type. The library's reader recurses without a limit.
fn annotation(reader: &mut ByteReader<'_>, depth: u32) -> Result<u16, Skip> {
    let type_index = reader.read_u16()?;
    list(reader, |reader| reader.skip(2).map_err(Skip::from).and_then(|()| element(reader, depth)))?;
    Ok(type_index)
}

fn element(reader: &mut ByteReader<'_>, depth: u32) -> Result<(), Skip> {
    match reader.read_u8()? {
        _ if depth > MAX_ANNOTATION_DEPTH => Err(Skip::Malformed),
        b'@' => annotation(reader, depth + 1).map(drop),
        b'[' => list(reader, |reader| element(reader, depth + 1)).map(drop),
        b'e' => Ok(reader.skip(4)?),
        _ => Ok(reader.skip(2)?),
    }
}
