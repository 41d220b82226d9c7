//! Counts calls by the objects on both sides. An object's id is a JVMTI tag, which survives collections and
//! keeps nothing alive.

use crate::{
    constructors,
    jvmti::{Jvmti, with_env},
    lock,
    memory::{self, Token},
};
use anyhow::{Context, Result, ensure};
use jni::{
    Env,
    objects::JObject,
    sys::{JNIEnv, jclass, jobject},
};
use probe_common::{
    protocol::{MAX_OBJECTS, ObjectCalls},
    tree::{Arena, Key},
};
use rustc_hash::FxHashMap;
use std::{mem::take, sync::Mutex};

struct Objects {
    /// An environment of its own, so that all tags go with it.
    tags: Jvmti,
    count: usize,
    /// Pairs stay when their counts are taken, so that their number is bounded.
    calls: FxHashMap<[(Key, u32); 2], u64>,
    new: ObjectCalls,
}

/// A thread that waits for this is in native code, and so holds up no safepoint.
static OBJECTS: Mutex<Option<Objects>> = Mutex::new(None);
/// That of an object for which there was no room.
const NO_ID: u32 = u32::MAX;

pub fn begin(is_wanted: bool) -> Result<()> {
    if is_wanted {
        *lock(&OBJECTS) = Some(Objects {
            tags: Jvmti::for_tags()?,
            count: 0,
            calls: FxHashMap::default(),
            new: ObjectCalls::default(),
        });
    }
    Ok(())
}

pub fn forget() -> Result<()> {
    let objects = lock(&OBJECTS).take();
    objects.map_or(Ok(()), |objects| objects.tags.dispose())
}

pub fn report() -> Result<ObjectCalls> {
    let mut objects = lock(&OBJECTS);
    let objects = objects.as_mut().context("objects are not being recorded")?;
    let calls =
        objects.calls.iter_mut().filter(|(_, calls)| **calls > 0).map(|(&pair, calls)| (pair, take(calls)));
    Ok(ObjectCalls { calls: calls.collect(), ..take(&mut objects.new) })
}

impl Objects {
    fn id(&mut self, env: &mut Env<'_>, object: &JObject<'_>) -> Result<u32> {
        if object.is_null() {
            return Ok(0);
        }
        let new = || {
            ensure!(self.count < MAX_OBJECTS, "too many objects");
            let mut class = self.tags.class_name(&env.get_object_class(object)?)?;
            // All of them must fit in one message.
            class.truncate(class.floor_char_boundary(250));
            self.new.classes.push(class);
            self.count += 1;
            Ok(self.count as i64)
        };
        Ok(self.tags.tag(object, new)? as u32)
    }
}

/// The method `key` has been entered, on `object`.
///
/// # Safety
/// Only the JVM calls this, as a native method.
pub unsafe extern "system" fn received(env: *mut JNIEnv, _: jclass, token: Token, key: Key, object: jobject) {
    // SAFETY: the JVM passes the current thread's environment and a local reference.
    unsafe {
        with_env(env, |env| {
            let object = JObject::from_raw(env, object);
            if let Some(objects) = &mut *lock(&OBJECTS) {
                let is_counted = count(objects, env, token, key, &object).is_some();
                objects.new.lost += u64::from(!is_counted && key != 0 && memory::is_counting());
            }
            Ok(())
        });
    }
}

fn count(
    objects: &mut Objects,
    env: &mut Env<'_>,
    token: Token,
    key: Key,
    object: &JObject<'_>,
) -> Option<()> {
    let trees = memory::trees()?;
    let node = token.open(&trees)?.0.current.get();
    let (call, id) = (memory::call(&trees, node)?, objects.id(env, object).unwrap_or(NO_ID));
    call.object.set(id);
    let parent = trees.detail(node).filter(|_| key != 0)?.parent.get();
    let caller = match constructors::enclosing(&trees, parent) {
        // A constructor calls `super(...)` on its own object.
        Some(constructor) => (trees.node(constructor)?.key.get(), id),
        None => (trees.node(parent)?.key.get(), memory::call(&trees, parent)?.object.get()),
    };
    let pair = [caller, (key, id)];
    let has_room = objects.calls.len() < MAX_OBJECTS || objects.calls.contains_key(&pair);
    (has_room && id != NO_ID && caller.1 != NO_ID).then(|| *objects.calls.entry(pair).or_default() += 1)
}
