//! Defines the probe class, which the loader generates and woven code calls.

use crate::{
    calls,
    jvmti::{Event, jvmti},
    latency, lock, memory, objects,
};
use anyhow::{Context, Result};
use jni::{
    Env, JValue, NativeMethod, jni_sig, jni_str,
    objects::{Global, JClass, JClassLoader, JObject},
    strings::JNIString,
};
use probe_common::protocol::probe::{BEGAN, ENDED, MISS, RECEIVED, THROWN, WINDOW};
use std::{collections::BTreeMap, ffi::c_void, sync::Mutex};

/// A class of the boot loader is never unloaded, so later runs use it again.
static DEFINED: Mutex<BTreeMap<String, Global<JClass<'static>>>> = Mutex::new(BTreeMap::new());
/// The class whose native methods are about to be bound.
static UNBOUND: Mutex<Option<String>> = Mutex::new(None);

/// `name` is dotted.
pub fn install(env: &mut Env<'_>, name: &str, bytes: &[u8]) -> Result<()> {
    let mut defined = lock(&DEFINED);
    if !defined.contains_key(name) {
        let class = env.define_class(None::<JNIString>, JClassLoader::null(), bytes)?;
        initialize(env, name).context("cannot initialize the probe class")?;
        defined.insert(name.into(), env.new_global_ref(class)?);
    }
    let window = JValue::Int(memory::window() as i32);
    Ok(env.set_static_field(&defined[name], JNIString::new(WINDOW), jni_sig!("I"), window)?)
}

/// HotSpot prints a warning if natives of a platform class are bound from anywhere but under platform
/// code. The event that `Class.forName` causes is such a place.
fn initialize(env: &mut Env<'_>, name: &str) -> Result<()> {
    *lock(&UNBOUND) = Some(name.into());
    jvmti()?.notify(Event::ClassPrepare, true)?;
    let name = env.new_string(name)?;
    let initialized = env.call_static_method(
        jni_str!("java/lang/Class"),
        jni_str!("forName"),
        jni_sig!("(Ljava/lang/String;ZLjava/lang/ClassLoader;)Ljava/lang/Class;"),
        &[JValue::Object(&name), JValue::Bool(true), JValue::Object(&JObject::null())],
    );
    env.exception_clear();
    jvmti()?.notify(Event::ClassPrepare, false)?;
    initialized?;
    anyhow::ensure!(lock(&UNBOUND).take().is_none(), "its native methods were not bound");
    Ok(())
}

pub fn bind_natives(env: &mut Env<'_>, class: &JClass<'_>) -> Result<()> {
    let prepared = jvmti()?.class_name(class)?;
    if lock(&UNBOUND).as_ref() != Some(&prepared) {
        return Ok(());
    }
    for ((name, descriptor), function) in [
        (MISS, calls::miss as *mut c_void),
        (THROWN, calls::thrown as _),
        (BEGAN, latency::began as _),
        (ENDED, latency::ended as _),
        (RECEIVED, objects::received as _),
    ] {
        let (name, descriptor) = (JNIString::new(name), JNIString::new(descriptor));
        // SAFETY: each function has the parameters of a static method with that descriptor.
        unsafe {
            env.register_native_methods(class, &[NativeMethod::from_raw_parts(&name, &descriptor, function)])
        }?;
    }
    *lock(&UNBOUND) = None;
    Ok(())
}
