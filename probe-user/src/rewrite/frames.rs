//! Stack map frames. The existing ones are patched, since computing them anew would load classes.

use super::{
    Skip,
    class_file::{ClassFile, Method, list},
    pool::Pool,
};
use ristretto_classfile::{
    attributes::{StackFrame, VerificationType as Type},
    byte_reader::ByteReader,
};

/// Frames times locals: what writing all frames in full may cost.
const MAX_CELLS: usize = 1 << 21;

pub struct Frame {
    pub position: u16,
    pub locals: Vec<Type>,
    pub stack: Vec<Type>,
}

/// Turns a StackMapTable, where each frame is a change to the one before, into whole frames.
pub fn expand(
    class: &ClassFile<'_>,
    method: &Method<'_>,
    max_locals: u16,
    table: &[u8],
    pool: &mut Pool<'_>,
) -> Result<Vec<Frame>, Skip> {
    let changes = list(&mut ByteReader::new(table), |reader| Ok(StackFrame::from_bytes(reader)?))?;
    if changes.len() * usize::from(max_locals) > MAX_CELLS {
        return Err(Skip::TooLarge);
    }
    let mut locals = parameters(class, method, pool)?;
    let mut frames: Vec<Frame> = Vec::with_capacity(changes.len());
    for change in changes {
        let after_last = frames.last().map_or(0, |last| u32::from(last.position) + 1);
        let position =
            u16::try_from(after_last + u32::from(change.offset_delta())).map_err(|_| Skip::Malformed)?;
        let mut stack = Vec::new();
        match change {
            StackFrame::SameFrame { .. } | StackFrame::SameFrameExtended { .. } => {}
            StackFrame::SameLocals1StackItemFrame { stack: item, .. }
            | StackFrame::SameLocals1StackItemFrameExtended { stack: item, .. } => stack = item,
            StackFrame::ChopFrame { frame_type, .. } => {
                locals.truncate(
                    locals.len().checked_sub(usize::from(251 - frame_type)).ok_or(Skip::Malformed)?,
                );
            }
            StackFrame::AppendFrame { locals: more, .. } => locals.extend(more),
            StackFrame::FullFrame { locals: all, stack: items, .. } => (locals, stack) = (all, items),
        }
        if slots(&locals) > usize::from(max_locals) {
            return Err(Skip::Malformed);
        }
        frames.push(Frame { position, locals: locals.clone(), stack });
    }
    Ok(frames)
}

fn slots(locals: &[Type]) -> usize {
    locals.iter().map(|local| if matches!(local, Type::Long | Type::Double) { 2 } else { 1 }).sum()
}

/// The locals at a method's start.
fn parameters(class: &ClassFile<'_>, method: &Method<'_>, pool: &mut Pool<'_>) -> Result<Vec<Type>, Skip> {
    let mut locals = match class.text(method.name)? {
        b"<init>" => vec![Type::UninitializedThis],
        b"<clinit>" => vec![],
        _ if method.is_static() => vec![],
        _ => vec![Type::Object { cpool_index: class.this_class }],
    };
    let mut rest = class.text(method.descriptor)?.strip_prefix(b"(").ok_or(Skip::Malformed)?;
    while !rest.starts_with(b")") {
        let element = rest.iter().position(|&letter| letter != b'[').ok_or(Skip::Malformed)?;
        let last = match rest[element] {
            b'L' => rest.iter().position(|&letter| letter == b';').ok_or(Skip::Malformed)?,
            _ => element,
        };
        locals.push(match rest.split_off(..=last).ok_or(Skip::Malformed)? {
            b"J" => Type::Long,
            b"D" => Type::Double,
            b"F" => Type::Float,
            [_] => Type::Integer,
            [b'L', name @ .., b';'] | name => Type::Object { cpool_index: pool.class(name)? },
        });
    }
    Ok(locals)
}

/// Writes a StackMapTable in which every frame has a `long` in the local `token`.
pub fn encode(frames: Vec<Frame>, token: Option<u16>) -> Result<Vec<u8>, Skip> {
    let mut table = u16::try_from(frames.len()).map_err(|_| Skip::TooLarge)?.to_be_bytes().to_vec();
    let mut after_last = 0;
    for Frame { position, mut locals, stack } in frames {
        if let Some(token) = token {
            let unused = usize::from(token).checked_sub(slots(&locals)).ok_or(Skip::Malformed)?;
            locals.extend(std::iter::repeat_n(Type::Top, unused).chain([Type::Long]));
        }
        let offset_delta = position.checked_sub(after_last).ok_or(Skip::Malformed)?;
        StackFrame::FullFrame { frame_type: 255, offset_delta, locals, stack }.to_bytes(&mut table)?;
        after_last = position.saturating_add(1);
    }
    Ok(table)
}
