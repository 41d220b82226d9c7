//! The rewriter's output is read back by the library's own decoder. The live tests have real JVMs verify it.

use super::{Skip, rewrite};
use probe_common::protocol::Extras;
use proptest::prelude::*;
use ristretto_classfile::{
    ClassFile, ConstantPool, JAVA_5, Method, MethodAccessFlags,
    attributes::{Attribute, Instruction, Instruction::*, TableSwitch},
};

/// A class with one static method. Constant 6 is a reference to that method.
fn class(name: &str, code: Vec<Instruction>, constants: usize) -> Vec<u8> {
    let mut pool = ConstantPool::new();
    let this_class = pool.add_class("Sample").unwrap();
    assert_eq!(pool.add_method_ref(this_class, name, "()V"), Ok(6));
    let code = Attribute::Code {
        name_index: pool.add_utf8("Code").unwrap(),
        max_stack: 2,
        max_locals: 1,
        code,
        exception_table: vec![],
        attributes: vec![],
    };
    while pool.len() < constants {
        pool.add_integer(0).unwrap();
    }
    let method = Method {
        access_flags: MethodAccessFlags::STATIC,
        name_index: 3,
        descriptor_index: 4,
        attributes: vec![code],
    };
    let class = ClassFile {
        version: JAVA_5,
        constant_pool: pool,
        this_class,
        methods: vec![method],
        ..ClassFile::default()
    };
    let mut bytes = vec![];
    class.to_bytes(&mut bytes).unwrap();
    bytes
}

const PROBE: super::Probe<'_> =
    super::Probe { class: "Probe", extras: Extras { latency: false, objects: false } };

/// The woven method, with jumps as instruction indices.
fn woven(class: &[u8]) -> Result<Vec<Instruction>, Skip> {
    let mut rewritten = rewrite(class, PROBE, |_| Some((7, true)))?;
    rewritten.methods.pop().ok_or(Skip::Malformed)?.1?;
    match ClassFile::from_bytes(&rewritten.woven.unwrap().bytes)?.methods.remove(0).attributes.remove(0) {
        Attribute::Code { code, .. } => Ok(code),
        _ => Err(Skip::Malformed),
    }
}

fn nops(count: usize) -> Vec<Instruction> {
    [vec![Nop; count], vec![Return]].concat()
}

#[test]
fn methods_near_a_limit_are_skipped() {
    // Entry takes 8 bytes and the exit 5.
    assert!(woven(&class("m", nops(7986), 0)).is_ok());
    assert_eq!(woven(&class("m", nops(7987), 0)), Err(Skip::TooLargeToCompile));
    assert!(woven(&class("m", nops(8000), 0)).is_ok());
    assert!(woven(&class("m", nops(65_521), 0)).is_ok());
    assert_eq!(woven(&class("m", nops(65_522), 0)), Err(Skip::TooLarge));
    assert_eq!(woven(&class("m", nops(40), 65_530)), Err(Skip::PoolFull));
    assert_eq!(woven(&class("finalize", nops(0), 0)), Err(Skip::EmptyFinalizer));

    let over_a_return = |count: usize| [vec![Goto(count as u16 + 2)], nops(count), vec![Return]].concat();
    assert!(woven(&class("m", over_a_return(32_758), 0)).is_ok());
    assert_eq!(woven(&class("m", over_a_return(32_759), 0)), Err(Skip::BranchTooFar));
}

#[test]
fn a_constructor_that_branches_round_its_delegation_is_skipped() {
    let plain = vec![Aload_0, Invokespecial(6), Return];
    assert!(woven(&class("<init>", plain, 0)).is_ok());
    let twice = vec![Iconst_0, Ifeq(5), Aload_0, Invokespecial(6), Return, Aload_0, Invokespecial(6), Return];
    assert_eq!(woven(&class("<init>", twice, 0)), Err(Skip::UnusualConstructor));
}

/// The instruction at `index`, given where each of its targets lies.
fn instruction(kind: u8, index: usize, targets: [usize; 2]) -> Instruction {
    let relative = |target: usize| target as i32 - index as i32;
    match kind {
        0 => Return,
        1 => Ifeq(targets[0] as u16),
        2 => Goto_w(targets[0] as i32),
        3 => Jsr(targets[0] as u16),
        4 => Tableswitch(Box::new(TableSwitch {
            default: relative(targets[0]),
            low: 0,
            high: 0,
            offsets: vec![relative(targets[1])],
        })),
        5 => Iinc_w(0, 300),
        _ => Iconst_1,
    }
}

fn programs() -> impl Strategy<Value = Vec<(u8, [usize; 2])>> {
    (1..60usize).prop_flat_map(|length| prop::collection::vec((0..8u8, [0..length, 0..length]), length))
}

fn assemble(program: &[(u8, [usize; 2])]) -> Vec<u8> {
    let code = program.iter().enumerate().map(|(index, &(kind, targets))| instruction(kind, index, targets));
    class("m", code.chain([Invokestatic(6)]).collect(), 0)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_jump_follows_its_target(program in programs()) {
        let code = woven(&assemble(&program)).unwrap();
        // Three instructions go first, and two before each return; a jump to a return lands on those.
        let start = |old: usize| 3 + old + 2 * program[..old].iter().filter(|(kind, _)| *kind == 0).count();
        for (old, &(kind, targets)) in program.iter().enumerate() {
            let new = start(old) + if kind == 0 { 2 } else { 0 };
            prop_assert_eq!(&code[new], &instruction(kind, new, targets.map(start)));
        }
    }

    #[test]
    fn damaged_classes_never_panic(program in programs(), damage in prop::collection::vec((any::<usize>(), any::<u8>()), 1..6)) {
        let mut bytes = assemble(&program);
        let length = bytes.len();
        damage.into_iter().for_each(|(at, byte)| bytes[at % length] = byte);
        if let Ok(rewritten) = rewrite(&bytes, PROBE, |_| Some((7, true))) {
            prop_assert_eq!(rewritten.woven.is_some(), rewritten.methods.iter().any(|(_, outcome)| outcome.is_ok()));
        }
    }
}

#[test]
fn a_version_from_the_future_is_woven() {
    let mut bytes = class("m", nops(1), 0);
    bytes[6..8].copy_from_slice(&200u16.to_be_bytes());
    assert_eq!(rewrite(&bytes, PROBE, |_| Some((7, true))).unwrap().woven.unwrap().bytes[..8], bytes[..8]);
}

#[test]
fn a_small_class_cannot_unfold_without_bound() {
    // Each of the methods names the same 60 KB.
    let bytes = class(&"m".repeat(60_000), nops(0), 0);
    let mut many = ClassFile::from_bytes(&bytes).unwrap();
    many.methods = vec![many.methods[0].clone(); 1000];
    let mut bytes = vec![];
    many.to_bytes(&mut bytes).unwrap();
    assert_eq!(rewrite(&bytes, PROBE, |_| Some((7, true))).err(), Some(Skip::ClassTooLarge));
}
