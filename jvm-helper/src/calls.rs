//! The slow path of woven code: a new node, a new thread, or an exit by exception.

use crate::{
    callers, constructors, guarded,
    jvmti::with_env,
    memory::{self, Token},
    threads,
};
use jni::{
    objects::JObject,
    sys::{JNIEnv, jclass, jobject},
};
use probe_common::{
    mapped::Trees,
    slots::Slot,
    tree::{Arena, Key, NodeId, Position},
};
use std::sync::atomic::Ordering::Relaxed;

/// Enters the method `key`, whose node woven code did not find.
///
/// # Safety
/// Only the JVM calls this, as a native method.
pub unsafe extern "system" fn miss(env: *mut JNIEnv, _: jclass, thread: jobject, id: i64, key: Key) -> Token {
    let enter = || {
        let trees = memory::trees()?;
        // SAFETY: the JVM passes the current thread's environment and a local reference.
        let register = || unsafe {
            with_env(env, |env| {
                let thread = JObject::from_raw(env, thread);
                threads::register(env, &trees, &thread, id)
            })
        };
        let Some((index, slot)) = threads::find(&trees, id).or_else(|| register().flatten()) else {
            trees.header()?.homeless_calls.fetch_add((key > 0).into(), Relaxed);
            return None;
        };
        let Position { node: mut current, cut_at } = slot.position();
        let mut caller = current;
        if constructors::is_delegation(&trees, current) {
            // SAFETY: as above.
            (current, caller) =
                unsafe { with_env(env, |env| constructors::locate(env, &trees, current, key)) }?;
        }
        let root = slot.root.get();
        let is_outermost = callers::past_gate(&trees, caller) == root;
        let callee =
            trees.enter(root, Position { node: if is_outermost { root } else { caller }, cut_at }, key);
        if is_outermost {
            callers::observe(&trees, root, callee.node, key);
            current = callers::gate(&trees, root);
        }
        slot.cut_at.set(callee.cut_at);
        slot.current.set(callee.node);
        Some(Token::new(index, current))
    };
    guarded(|| Ok(enter())).flatten().unwrap_or(Token::UNCOUNTED)
}

/// Leaves the method `key` by an exception.
pub extern "system" fn thrown(_: *mut JNIEnv, _: jclass, token: Token, key: Key) {
    let leave = || {
        crate::latency::end(token);
        let trees = memory::trees()?;
        let (slot, parent) = token.open(&trees)?;
        // The kernel may look at any moment, and must find the throw counted once the call has gone.
        count_throw(&trees, slot, parent, key);
        slot.current.set(constructors::after_failure(&trees, parent, key));
        Some(())
    };
    guarded(|| Ok(leave()));
}

fn count_throw(trees: &Trees<'_>, slot: &Slot, parent: NodeId, key: Key) -> Option<()> {
    let parent = callers::past_gate(trees, parent);
    let own = trees.child(parent, key).or_else(|| {
        trees.entered(slot.root.get(), constructors::enclosing(trees, parent).unwrap_or(parent), key)
    })?;
    trees.detail(own)?.throws.add(1);
    count_silent_exits(trees, slot.current.get(), own)
}

/// Close to a stack overflow, a frame has no room to report its own exit.
fn count_silent_exits(trees: &Trees<'_>, mut node: NodeId, own: NodeId) -> Option<()> {
    // A child always lies after its parent, so this ends.
    while node > own && !trees.is_flat(node) {
        // A failed delegation shows in its own counter, and stands for its constructor.
        let constructor = constructors::enclosing(trees, node);
        let detail = trees.detail(constructor.unwrap_or(node))?;
        if constructor.is_none() {
            detail.throws.add(1);
        }
        node = Some(detail.parent.get()).filter(|&parent| parent < node)?;
    }
    Some(())
}
