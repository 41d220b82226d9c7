//! Puts the probes into one method:
//!
//! ```text
//! long token = Probe.enter(key);
//! try { ...; Probe.exit(token); return result; }
//! catch (Throwable e) { Probe.thrown(token, key); throw e; }
//! ```
//!
//! Code that cannot throw gets no handler, and a small leaf only `Probe.count(key)`.

use super::{
    Skip,
    class_file::{ClassFile, Method, list},
    code::{Code, Handler, is_inert, is_return, overwrites_this, retarget, words},
    constructor::{Delegation, delegation},
    frames::{self, Frame},
    pool::Pool,
    probe_class::{COUNT, DELEGATED, ENTER, EXIT},
};
use probe_common::{
    protocol::{
        Extras,
        probe::{BEGAN, ENDED, RECEIVED, THROWN},
    },
    tree::Key,
};
use ristretto_classfile::{
    Constant,
    attributes::{Instruction, VerificationType as Type},
    byte_reader::ByteReader,
};
use std::{io::Cursor, ops::Range};

/// HotSpot's `HugeMethodLimit`.
const COMPILE_LIMIT: u16 = 8000;
/// A leaf never becomes the current node, so while it is interpreted its caller gets its CPU time.
const MAX_LEAF: u16 = 35;
/// The first class file version that has stack map frames.
const VERSION_WITH_FRAMES: u16 = 50;

pub struct Body {
    /// The content of the new Code attribute.
    pub attribute: Vec<u8>,
    /// For a constructor, the one that it calls first.
    pub delegate: String,
}

/// What goes where.
#[derive(Default)]
struct Insertions {
    prologue: Vec<Instruction>,
    before_return: Vec<Instruction>,
    /// An instruction's index, with what goes before and after it.
    around: Option<(usize, Vec<Instruction>, Vec<Instruction>)>,
    rethrow: Vec<Instruction>,
    /// The instructions that each copy of `rethrow` covers, with the locals that its frame must name.
    guarded: Vec<(Range<usize>, Vec<Type>)>,
    locals: u16,
}

/// Where the old instructions went.
struct Moves {
    /// By old position: where the instruction, or what was put before it, now starts.
    starts: Vec<Option<u16>>,
    /// By index: the new span of the instruction itself.
    spans: Vec<Range<u16>>,
}

impl Moves {
    fn of(&self, old: u16) -> Result<u16, Skip> {
        self.starts.get(usize::from(old)).copied().flatten().ok_or(Skip::Malformed)
    }

    /// For debug tables, whose first entries should cover the prologue too.
    fn of_debug(&self, old: u16) -> Result<u16, Skip> {
        if old == 0 { Ok(0) } else { self.of(old) }
    }
}

pub fn weave(
    class: &ClassFile<'_>,
    method: &Method<'_>,
    code: &Code<'_>,
    key: Key,
    pool: &mut Pool<'_>,
) -> Result<Body, Skip> {
    let jumps = code.jumps()?;
    let is_constructor = class.text(method.name)? == b"<init>";
    let delegation = is_constructor.then(|| delegation(class, code, &jumps)).transpose()?;
    let inert = inert_instructions(class, method, code, &jumps);
    let Extras { latency, objects } = pool.probe.extras;
    let is_leaf = !(latency || objects)
        && code.length <= MAX_LEAF
        && !inert.contains(&false)
        && jumps.iter().all(|(from, to)| from < to);
    let insertions = if is_leaf {
        Insertions { prologue: vec![pool.push_int(key)?, pool.call_probe(COUNT)?], ..Insertions::default() }
    } else {
        let mut insertions = plan(code, key, delegation.as_ref(), &inert, pool)?;
        let has_this = !method.is_static() && class.text(method.name)? != b"<clinit>";
        add_extras(&mut insertions, code.max_locals, key, has_this, delegation.as_ref(), pool)?;
        insertions
    };

    // The first pass only finds the new positions, which the second needs for its jumps.
    let (_, moves) = assemble(code, &insertions, None)?;
    let (mut bytes, _) = assemble(code, &insertions, Some(&moves))?;
    let mut handlers = Vec::new();
    for old in &code.handlers {
        let (start, end, target) = (moves.of(old.start)?, moves.of(old.end)?, moves.of(old.target)?);
        handlers.push(Handler { start, end, target, class: old.class });
    }
    let mut frames = moved_frames(class, method, code, delegation.as_ref(), &moves, pool)?;
    for (range, locals) in &insertions.guarded {
        let target = emit(&mut bytes, &insertions.rethrow)?.start;
        let (start, end) = (moves.spans[range.start].start, moves.spans[range.end - 1].end);
        handlers.push(Handler { start, end, target, class: 0 });
        let stack = vec![Type::Object { cpool_index: pool.class(b"java/lang/Throwable")? }];
        frames.push(Frame { position: target, locals: locals.clone(), stack });
    }
    let bytes = bytes.into_inner();
    if code.length <= COMPILE_LIMIT && bytes.len() > COMPILE_LIMIT.into() {
        return Err(Skip::TooLargeToCompile);
    }

    let mut attributes = debug_tables(class, code, &moves)?;
    if class.version >= VERSION_WITH_FRAMES && !frames.is_empty() {
        let token = (!is_leaf).then_some(code.max_locals);
        attributes.push((pool.text(b"StackMapTable")?, frames::encode(frames, token)?));
    }
    let grown = |size: u16, by| size.checked_add(by).ok_or(Skip::TooLarge);
    let mut attribute = Vec::new();
    put(
        &mut attribute,
        [grown(code.max_stack, 4)?, grown(code.max_locals, insertions.locals)?, 0, bytes.len() as u16],
    );
    attribute.extend(bytes);
    put(&mut attribute, [u16::try_from(handlers.len()).map_err(|_| Skip::TooLarge)?]);
    for Handler { start, end, target, class } in handlers {
        put(&mut attribute, [start, end, target, class]);
    }
    put(&mut attribute, [u16::try_from(attributes.len()).map_err(|_| Skip::TooLarge)?]);
    for (name, content) in attributes {
        put(&mut attribute, [name]);
        attribute.extend((content.len() as u32).to_be_bytes());
        attribute.extend(content);
    }
    let delegate = delegation.map(|Delegation { callee, .. }| callee.class + &callee.descriptor);
    Ok(Body { attribute, delegate: delegate.unwrap_or_default() })
}

fn put<const N: usize>(bytes: &mut Vec<u8>, words: [u16; N]) {
    bytes.extend(words.map(u16::to_be_bytes).as_flattened());
}

/// For each instruction: whether it can neither throw nor run other code.
fn inert_instructions(
    class: &ClassFile<'_>,
    method: &Method<'_>,
    code: &Code<'_>,
    jumps: &[(u16, u16)],
) -> Vec<bool> {
    let has_this = !method.is_static() && !code.instructions.iter().any(|(_, other)| overwrites_this(other));
    let mut targets: Vec<_> =
        jumps.iter().map(|&(_, to)| to).chain(code.handlers.iter().map(|h| h.target)).collect();
    targets.sort_unstable();
    let mut previous = &Instruction::Nop;
    let inert = code.instructions.iter().map(|(position, instruction)| {
        let follows_this =
            has_this && *previous == Instruction::Aload_0 && targets.binary_search(position).is_err();
        previous = instruction;
        match instruction {
            Instruction::Getfield(field) => follows_this && class.declares_field(*field),
            Instruction::Ldc(index) => is_number(class, (*index).into()),
            Instruction::Ldc_w(index) | Instruction::Ldc2_w(index) => is_number(class, *index),
            other => is_inert(other),
        }
    });
    inert.collect()
}

fn is_number(class: &ClassFile<'_>, index: u16) -> bool {
    use Constant::{Double, Float, Integer, Long};
    matches!(class.pool.get(index), Some(Integer(_) | Long(_) | Float(_) | Double(_)))
}

fn plan(
    code: &Code<'_>,
    key: Key,
    delegation: Option<&Delegation>,
    inert: &[bool],
    pool: &mut Pool<'_>,
) -> Result<Insertions, Skip> {
    let token = code.max_locals;
    let store = |local: u16| u8::try_from(local).map_or(Instruction::Lstore_w(local), Instruction::Lstore);
    let mut insertions = Insertions {
        prologue: vec![pool.push_int(key)?, pool.call_probe(ENTER)?, store(token)],
        before_return: vec![load(token), pool.call_probe(EXIT)?],
        rethrow: vec![load(token), pool.push_int(key)?, pool.call_probe(THROWN)?, Instruction::Athrow],
        guarded: vec![(0..inert.len(), vec![])],
        around: None,
        locals: 2,
    };
    if let Some(delegation) = delegation {
        let index = delegation.index;
        insertions.guarded =
            vec![(0..index, vec![Type::UninitializedThis]), (index + 1..inert.len(), vec![])];
        if delegation.may_throw() {
            let inner = token.checked_add(2).ok_or(Skip::TooLarge)?;
            let before = vec![pool.push_int(-key)?, pool.call_probe(ENTER)?, store(inner)];
            let after = vec![load(inner), pool.push_int(-key)?, pool.call_probe(DELEGATED)?];
            (insertions.around, insertions.locals) = (Some((index, before, after)), 4);
        }
    }
    insertions.guarded.retain(|(range, _)| inert[range.clone()].contains(&false));
    Ok(insertions)
}

fn load(local: u16) -> Instruction {
    u8::try_from(local).map_or(Instruction::Lload_w(local), Instruction::Lload)
}

fn add_extras(
    insertions: &mut Insertions,
    token: u16,
    key: Key,
    has_this: bool,
    delegation: Option<&Delegation>,
    pool: &mut Pool<'_>,
) -> Result<(), Skip> {
    if pool.probe.extras.objects {
        let mut received = |key, object| {
            Ok::<_, Skip>([load(token), pool.push_int(key)?, object, pool.call_probe(RECEIVED)?])
        };
        let counted = received(key, if has_this { Instruction::Aload_0 } else { Instruction::Aconst_null })?;
        match delegation {
            // No code may see `this` before `super(...)` has returned.
            Some(Delegation { index, .. }) => {
                insertions.prologue.extend(received(0, Instruction::Aconst_null)?);
                insertions.around.get_or_insert((*index, Vec::new(), Vec::new())).2.extend(counted);
            }
            None => insertions.prologue.extend(counted),
        }
    }
    if pool.probe.extras.latency {
        insertions.prologue.extend([load(token), pool.call_probe(BEGAN)?]);
        insertions.before_return.splice(..0, [load(token), pool.call_probe(ENDED)?]);
    }
    Ok(())
}

fn emit(bytes: &mut Cursor<Vec<u8>>, instructions: &[Instruction]) -> Result<Range<u16>, Skip> {
    let start = bytes.position() as u16;
    instructions.iter().try_for_each(|instruction| instruction.to_bytes(bytes))?;
    Ok(start..u16::try_from(bytes.position()).map_err(|_| Skip::TooLarge)?)
}

fn assemble(
    code: &Code<'_>,
    insertions: &Insertions,
    known: Option<&Moves>,
) -> Result<(Cursor<Vec<u8>>, Moves), Skip> {
    let mut bytes = Cursor::new(Vec::with_capacity(usize::from(code.length) + 64));
    let mut moves = Moves { starts: vec![None; usize::from(code.length) + 1], spans: Vec::new() };
    let mut end = emit(&mut bytes, &insertions.prologue)?.end;
    for (index, (old, instruction)) in code.instructions.iter().enumerate() {
        let (before, after): (&[_], &[_]) = match &insertions.around {
            Some((at, before, after)) if *at == index => (before, after),
            _ if is_return(instruction) => (&insertions.before_return, &[]),
            _ => (&[], &[]),
        };
        moves.starts[usize::from(*old)] = Some(end);
        let new = emit(&mut bytes, before)?.end;
        let mut moved = instruction.clone();
        retarget(&mut moved, *old, new, |target| known.map_or(Ok(new), |known| known.of(target)))?;
        moves.spans.push(emit(&mut bytes, &[moved])?);
        end = emit(&mut bytes, after)?.end;
    }
    moves.starts[usize::from(code.length)] = Some(end);
    Ok((bytes, moves))
}

fn moved_frames(
    class: &ClassFile<'_>,
    method: &Method<'_>,
    code: &Code<'_>,
    delegation: Option<&Delegation>,
    moves: &Moves,
    pool: &mut Pool<'_>,
) -> Result<Vec<Frame>, Skip> {
    let table =
        class.attribute(&code.attributes, "StackMapTable").filter(|_| class.version >= VERSION_WITH_FRAMES);
    let Some(table) = table else { return Ok(Vec::new()) };
    let mut frames = frames::expand(class, method, code.max_locals, table.bytes, pool)?;
    for frame in &mut frames {
        if let Some(delegation) = delegation {
            let is_before = frame.position <= code.instructions[delegation.index].0;
            if is_before != (frame.locals.first() == Some(&Type::UninitializedThis)) {
                return Err(Skip::UnusualConstructor);
            }
        }
        frame.position = moves.of(frame.position)?;
        for value in frame.locals.iter_mut().chain(&mut frame.stack) {
            if let Type::Uninitialized { offset } = value {
                *offset = moves.of(*offset)?;
            }
        }
    }
    Ok(frames)
}

/// Line numbers and local variables. HotSpot keeps no other attribute of code.
fn debug_tables(class: &ClassFile<'_>, code: &Code<'_>, moves: &Moves) -> Result<Vec<(u16, Vec<u8>)>, Skip> {
    let mut tables = Vec::new();
    for attribute in &code.attributes {
        let reader = &mut ByteReader::new(attribute.bytes);
        let mut table = attribute.bytes.get(..2).unwrap_or_default().to_vec();
        match class.text(attribute.name)? {
            b"LineNumberTable" => {
                for [start, line] in list(reader, words)? {
                    put(&mut table, [moves.of_debug(start)?, line]);
                }
            }
            b"LocalVariableTable" | b"LocalVariableTypeTable" => {
                for [start, length, name, descriptor, slot] in list(reader, words)? {
                    let (start, end) =
                        (moves.of_debug(start)?, moves.of_debug(start.saturating_add(length))?);
                    put(&mut table, [start, end - start, name, descriptor, slot]);
                }
            }
            _ => continue,
        }
        tables.push((attribute.name, table));
    }
    Ok(tables)
}
