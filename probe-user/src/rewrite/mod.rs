//! Inserts calls of the probe class into a class's methods. All other bytes stay exactly as they were.
//!
//! <https://docs.oracle.com/javase/specs/jvms/se25/html/jvms-4.html>

mod class_file;
mod code;
mod constructor;
mod frames;
mod pool;
pub mod probe_class;
#[cfg(test)]
mod tests;
mod weave;

use crate::hotspot::{MethodName, intrinsics};
use class_file::{ClassFile, Method};
use code::Code;
use pool::Pool;
use probe_common::{
    protocol::{Constructor, Extras, Woven},
    tree::Key,
};

/// The most names and code that one class may unfold into. A few bytes can stand for megabytes of either.
const MAX_UNFOLDED: usize = 16 << 20;

/// Why a method, or a whole class, is left as it is.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Skip {
    #[error("it is native, and has no bytecode")]
    Native,
    #[error("{0}")]
    Untouchable(&'static str),
    #[error("an empty finalizer with probes would make its objects finalizable")]
    EmptyFinalizer,
    #[error("probes would take it past the limit of 64 KiB, or of 65,535 locals")]
    TooLarge,
    #[error("probes would take it past 8,000 bytes, which HotSpot does not compile")]
    TooLargeToCompile,
    #[error("probes would stretch a branch past 32 KiB")]
    BranchTooFar,
    #[error("its class would take more than 16 MiB to rewrite")]
    ClassTooLarge,
    #[error("its class loader hides the probes, which are in java.lang")]
    Sandboxed,
    #[error("its class's constant pool is full")]
    PoolFull,
    #[error("it calls super(...) or this(...) in a way that javac does not")]
    UnusualConstructor,
    #[error("its bytecode is malformed, or newer than jvmprobe knows")]
    Malformed,
}

impl From<ristretto_classfile::Error> for Skip {
    fn from(_: ristretto_classfile::Error) -> Self {
        Self::Malformed
    }
}

/// What woven code calls: the probe class, by its internal name.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    pub class: &'a str,
    pub extras: Extras,
}

/// What the budget needs to know of a woven method.
#[derive(Clone, Default)]
pub struct Facts {
    pub line: Option<u32>,
    pub length: u16,
    /// The [`signature`] of each method that it calls.
    pub calls: Vec<u32>,
}

/// A hash of a method's name and descriptor, which it shares with those that override it.
pub fn signature(name: &str, descriptor: &str) -> u32 {
    std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, (name, descriptor)) as u32
}

pub struct Rewritten {
    /// Dotted.
    pub class: String,
    pub source_file: Option<String>,
    /// Each method that was asked for, with its facts if it was woven.
    pub methods: Vec<(Key, Result<Facts, Skip>)>,
    /// `None` if no method changed.
    pub woven: Option<Woven>,
}

/// `select` gives the key of each method that is wanted, and whether it is to have probes.
pub fn rewrite(
    bytes: &[u8],
    probe: Probe<'_>,
    mut select: impl FnMut(&MethodName) -> Option<(Key, bool)>,
) -> Result<Rewritten, Skip> {
    let class = ClassFile::parse(bytes)?;
    let mut pool = Pool::new(&class.pool, probe);
    let (mut methods, mut bodies, mut constructors) = (Vec::new(), Vec::new(), Vec::new());
    let mut unfolded = 0;
    for (index, method) in class.methods.iter().enumerate().filter(|(_, method)| !method.is_abstract()) {
        let name = class.name_of(method)?;
        unfolded += name.class.len() + name.name.len() + name.descriptor.len();
        if unfolded > MAX_UNFOLDED {
            return Err(Skip::ClassTooLarge);
        }
        let Some((key, has_probes)) = select(&name) else { continue };
        if !has_probes {
            let code = class
                .attribute(&method.attributes, "Code")
                .ok_or(Skip::Native)
                .and_then(|code| Code::parse(code.bytes));
            methods.push((key, code.map(|code| code.facts(&class))));
            continue;
        }
        let outcome = weave_method(&class, method, &name, key, &mut pool).map(|(body, facts)| {
            unfolded += body.attribute.len() + body.delegate.len();
            if name.name == "<init>" {
                let signature = format!("{}{}", name.class, name.descriptor);
                constructors.push(Constructor { key, signature, delegate: body.delegate });
            }
            bodies.push((index, body.attribute));
            facts
        });
        methods.push((key, outcome));
    }
    let name = class.name()?;
    let woven = (!bodies.is_empty()).then(|| Woven {
        name: name.clone(),
        bytes: class.with_code(&pool, &bodies),
        constructors,
    });
    Ok(Rewritten { class: name, source_file: class.source_file(), methods, woven })
}

fn weave_method(
    class: &ClassFile<'_>,
    method: &Method<'_>,
    name: &MethodName,
    key: Key,
    pool: &mut Pool<'_>,
) -> Result<(weave::Body, Facts), Skip> {
    let attribute = class.attribute(&method.attributes, "Code").ok_or(Skip::Native)?;
    if let Some(reason) = intrinsics::untouchable_method(name, &class.annotations(method)?, class.version) {
        return Err(Skip::Untouchable(reason));
    }
    let code = Code::parse(attribute.bytes)?;
    if name.name == "finalize" && name.descriptor == "()V" && code.length == 1 {
        return Err(Skip::EmptyFinalizer);
    }

    Ok((weave::weave(class, method, &code, key, pool)?, code.facts(class)))
}
