//! The one exit that woven code cannot see.
//!
//! The verifier lets no handler cover a constructor's call of `super(...)` or `this(...)`. Woven code
//! therefore enters a *delegation* node for that call. A thread found in one is either still in the call,
//! or was thrown out of the constructor.

use crate::{callers, jvmti::jvmti, lock};
use anyhow::Result;
use jni::Env;
use probe_common::{
    mapped::Trees,
    protocol::Constructor,
    tree::{Arena, Key, NodeId},
};
use std::{
    collections::BTreeMap,
    iter::successors,
    sync::{Arc, Mutex},
};

static CONSTRUCTORS: Mutex<BTreeMap<Key, Arc<Constructor>>> = Mutex::new(BTreeMap::new());

pub fn remember(constructors: Vec<Constructor>) {
    lock(&CONSTRUCTORS)
        .extend(constructors.into_iter().map(|constructor| (constructor.key, constructor.into())));
}

pub fn forget() {
    lock(&CONSTRUCTORS).clear();
}

fn key_of(trees: &Trees<'_>, node: NodeId) -> Key {
    trees.node(node).map_or(0, |node| node.key.get())
}

/// `None` in a flat node, which does not know its caller's node.
fn parent_of(trees: &Trees<'_>, node: NodeId) -> Option<NodeId> {
    Some(trees.detail(node)?.parent.get()).filter(|&parent| parent < node && !trees.is_flat(node))
}

pub fn is_delegation(trees: &Trees<'_>, node: NodeId) -> bool {
    key_of(trees, node) < 0
}

/// The constructor's node, if `node` is its delegation.
pub fn enclosing(trees: &Trees<'_>, node: NodeId) -> Option<NodeId> {
    parent_of(trees, node).filter(|_| is_delegation(trees, node))
}

/// Where a thread is once `key`, called from `parent`, has thrown: a delegate takes its constructor with it.
pub fn after_failure(trees: &Trees<'_>, parent: NodeId, key: Key) -> NodeId {
    if trees.child(parent, key).is_some() { abandon(trees, parent) } else { parent }
}

/// For a call of `key` found at the delegation `current`: the node to come back to, and the caller's node.
///
/// Only the delegate itself becomes a child of a delegation. Any other call thus comes here every time,
/// and the real stack decides.
pub fn locate(
    env: &mut Env<'_>,
    trees: &Trees<'_>,
    mut current: NodeId,
    key: Key,
) -> Result<(NodeId, NodeId)> {
    while is_delegation(trees, current) {
        let known = |key| lock(&CONSTRUCTORS).get(&key).cloned();
        let Some(constructor) = known(key_of(trees, current).wrapping_neg()) else { break };
        if known(key).is_some_and(|callee| callee.signature == constructor.delegate) {
            break;
        }
        let path = successors(Some(current), |&node| parent_of(trees, node));
        let open_calls = path.filter(|&node| key_of(trees, node) == constructor.key).count().max(1);
        let node = enclosing(trees, current);
        if is_on_stack(env, &constructor, open_calls + usize::from(key == constructor.key))? {
            return Ok((current, node.unwrap_or(current)));
        }
        current = node.map_or(NodeId::NONE, |_| abandon(trees, current));
    }
    Ok((current, current))
}

/// The caller of the outermost constructor that fails along with this delegation.
fn abandon(trees: &Trees<'_>, mut delegation: NodeId) -> NodeId {
    while let Some(caller) =
        enclosing(trees, delegation).and_then(|constructor| parent_of(trees, constructor))
    {
        delegation = caller;
    }
    callers::gate(trees, delegation)
}

fn is_on_stack(env: &mut Env<'_>, constructor: &Constructor, mut times: usize) -> Result<bool> {
    let jvmti = jvmti()?;
    // A running constructor is nearly always close to the top.
    let (mut searched, mut depth) = (0, 16);
    loop {
        let stack = jvmti.stack(depth)?;
        for &method in stack.iter().skip(searched) {
            let (name, descriptor) = jvmti.method_name(method)?;
            if name == "<init>"
                && let Some(class) = constructor.signature.strip_suffix(&descriptor)
                && env.with_local_frame(1, |env| jvmti.class_name(&jvmti.method_class(env, method)?))?
                    == class
            {
                times -= 1;
                if times == 0 {
                    return Ok(true);
                }
            }
        }
        if stack.len() < depth {
            return Ok(false);
        }
        (searched, depth) = (depth, depth * 8);
    }
}
