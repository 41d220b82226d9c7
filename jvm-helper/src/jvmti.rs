//! The part of JVMTI that the helper uses, in terms of the `jni` crate. Nothing else imports the bindings.
//!
//! <https://docs.oracle.com/en/java/javase/25/docs/specs/jvmti.html>

use crate::{allocations, classes, guarded, probe, session, threads};
use anyhow::{Context, Result, anyhow};
use jni::{
    Env, EnvUnowned, JavaVM, Outcome,
    objects::{JClass, JObject},
};
use jvmti_bindings::{
    env::Jvmti as Raw,
    sys::{
        jni::{JNIEnv, jclass, jint, jmethodID, jobject},
        jvmti::{self as sys, jvmtiEnv, jvmtiError},
    },
};
use std::{
    ffi::{CStr, c_char},
    ptr::null_mut,
    sync::OnceLock,
};

/// One for the JVM's life: HotSpot never frees all of an environment.
static ENVIRONMENT: OnceLock<Jvmti> = OnceLock::new();

pub struct Jvmti(Raw);

// SAFETY: a JVMTI environment may be used from any thread.
unsafe impl Send for Jvmti {}
// SAFETY: and from several at once.
unsafe impl Sync for Jvmti {}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Event {
    VmInit = sys::JVMTI_EVENT_VM_INIT,
    VmDeath = sys::JVMTI_EVENT_VM_DEATH,
    ThreadEnd = sys::JVMTI_EVENT_THREAD_END,
    ClassBytes = sys::JVMTI_EVENT_CLASS_FILE_LOAD_HOOK,
    ClassPrepare = sys::JVMTI_EVENT_CLASS_PREPARE,
}

/// Valid while its class is referenced, or one of its frames is on the current stack.
#[derive(Clone, Copy)]
pub struct MethodId(jmethodID);

impl MethodId {
    pub fn address(self) -> u64 {
        self.0 as u64
    }
}

pub struct ThreadInfo {
    pub name: String,
    pub group: Option<String>,
    pub daemon: bool,
}

fn checked<T>(result: Result<T, jvmtiError>) -> Result<T> {
    result.map_err(|error| anyhow!("{}", sys::error_name(error)))
}

fn raw<'a>(object: &impl AsRef<JObject<'a>>) -> jobject {
    object.as_ref().as_raw().cast()
}

pub fn jvmti() -> Result<&'static Jvmti> {
    ENVIRONMENT.get().context("no JVMTI environment")
}

// In the `unsafe` blocks below, references come from the `jni` crate's live wrappers, and those that JVMTI
// returns are new local references of the current frame.
impl Jvmti {
    fn new() -> Result<Self> {
        // SAFETY: the pointer is the one that the JVM passed to the agent.
        let environment = unsafe { Raw::from_java_vm_raw(JavaVM::singleton()?.get_raw().cast()) };
        Ok(Self(environment.map_err(|code| anyhow!("GetEnv gave {code}"))?))
    }

    pub fn for_tags() -> Result<Self> {
        let this = Self::new()?;
        checked(this.0.add_capabilities_with(|wanted| wanted.set_can_tag_objects(true)))?;
        Ok(this)
    }

    pub fn dispose(self) -> Result<()> {
        // SAFETY: this is its only handle, and it has no callbacks.
        checked(unsafe { self.0.dispose_environment() })
    }

    /// Only one environment at a time may have the sampler, so `None` also gives it up.
    pub fn sample_allocations(&self, interval: Option<jint>) -> Result<()> {
        let mut sampler = sys::jvmtiCapabilities::default();
        sampler.set_can_generate_sampled_object_alloc_events(true);
        let Some(interval) = interval else {
            self.notify_raw(sys::JVMTI_EVENT_SAMPLED_OBJECT_ALLOC, false)?;
            return checked(self.0.relinquish_capabilities(&sampler));
        };
        checked(self.0.add_capabilities(&sampler))?;
        checked(self.0.set_heap_sampling_interval(interval))?;
        self.notify_raw(sys::JVMTI_EVENT_SAMPLED_OBJECT_ALLOC, true)
    }

    pub fn open(weaving: bool) -> Result<&'static Self> {
        if ENVIRONMENT.get().is_none() {
            let _ = ENVIRONMENT.set(Self::new()?);
        }
        let this = jvmti()?;
        let has_virtual_threads = checked(this.0.get_potential_capabilities())?.can_support_virtual_threads();
        checked(this.0.add_capabilities_with(|wanted| {
            wanted.set_can_get_source_file_name(true);
            wanted.set_can_get_line_numbers(true);
            wanted.set_can_tag_objects(true);
            wanted.set_can_retransform_classes(weaving);
            wanted.set_can_support_virtual_threads(weaving && has_virtual_threads);
        }))?;
        let mut callbacks = sys::jvmtiEventCallbacks::default();
        callbacks.VMInit = Some(on_vm_init);
        callbacks.VMDeath = Some(on_vm_death);
        callbacks.ThreadEnd = Some(on_thread_end);
        callbacks.VirtualThreadEnd = Some(on_virtual_thread_end);
        callbacks.ClassFileLoadHook = Some(on_class_bytes);
        callbacks.SampledObjectAlloc = Some(on_allocation);
        callbacks.ClassPrepare = Some(on_class_prepare);
        checked(this.0.set_event_callbacks(callbacks))?;
        Ok(this)
    }

    pub fn notify(&self, event: Event, enabled: bool) -> Result<()> {
        self.notify_raw(event as u32, enabled)
    }

    fn notify_raw(&self, event: u32, enabled: bool) -> Result<()> {
        // SAFETY: a null thread means all threads.
        checked(unsafe { self.0.set_event_notification_mode(enabled, event, null_mut()) })
    }

    /// Mounts, unmounts and ends. Returns false on a JVM that has no virtual threads.
    pub fn notify_virtual_threads(&self, enabled: bool) -> Result<bool> {
        if !checked(self.0.get_capabilities())?.can_support_virtual_threads() {
            return Ok(false);
        }
        for event in checked(self.0.get_extension_events())? {
            let callback: ThreadCallback = match event.id.as_deref() {
                Some("com.sun.hotspot.events.VirtualThreadMount") => on_mount,
                Some("com.sun.hotspot.events.VirtualThreadUnmount") => on_unmount,
                _ => continue,
            };
            // SAFETY: both events pass these three pointers, and x86-64 passes variadic ones as fixed ones.
            let callback =
                unsafe { std::mem::transmute::<ThreadCallback, sys::jvmtiExtensionEvent>(callback) };
            checked(
                self.0.set_extension_event_callback(event.extension_event_index, enabled.then_some(callback)),
            )?;
            self.notify_raw(event.extension_event_index as u32, enabled)?;
        }
        self.notify_raw(sys::JVMTI_EVENT_VIRTUAL_THREAD_END, enabled)?;
        Ok(true)
    }

    pub fn is_debug_build(&self) -> bool {
        let says_so = |name| self.0.get_system_property(name).is_ok_and(|value| value.contains("debug"));
        says_so("jdk.debug") || says_so("java.vm.version")
    }

    /// The classes that can be retransformed.
    pub fn classes<'a>(&self, env: &Env<'a>) -> Result<Vec<JClass<'a>>> {
        let classes = checked(self.0.get_loaded_classes())?.into_iter();
        // SAFETY: see above.
        Ok(unsafe {
            classes
                .filter(|&class| self.0.is_modifiable_class(class) == Ok(true))
                .map(|class| JClass::from_raw(env, class.cast()))
                .collect()
        })
    }

    pub fn class_signature(&self, class: &JClass<'_>) -> Result<String> {
        // SAFETY: see above.
        Ok(checked(unsafe { self.0.get_class_signature(raw(class)) })?.0)
    }

    /// Dotted; hidden classes keep a slash before their suffix, as in `Class.getName`.
    pub fn class_name(&self, class: &JClass<'_>) -> Result<String> {
        let signature = self.class_signature(class)?;
        let name = signature.strip_prefix('L').and_then(|name| name.strip_suffix(';')).unwrap_or(&signature);
        let swap = |letter| match letter {
            '/' => '.',
            '.' => '/',
            other => other,
        };
        Ok(name.chars().map(swap).collect())
    }

    pub fn class_loader<'a>(&self, env: &Env<'a>, class: &JClass<'_>) -> Result<JObject<'a>> {
        // SAFETY: see above.
        Ok(unsafe { JObject::from_raw(env, checked(self.0.get_class_loader(raw(class)))?.cast()) })
    }

    pub fn source_file(&self, class: &JClass<'_>) -> Option<String> {
        // SAFETY: see above.
        unsafe { self.0.get_source_file_name(raw(class)) }.ok()
    }

    pub fn is_linked(&self, class: &JClass<'_>) -> bool {
        const PREPARED: jint = 2;
        // SAFETY: see above.
        unsafe { self.0.get_class_status(raw(class)) }.is_ok_and(|status| status & PREPARED != 0)
    }

    /// `None` until the class is linked.
    pub fn methods(&self, class: &JClass<'_>) -> Option<Vec<MethodId>> {
        // SAFETY: see above.
        Some(unsafe { self.0.get_class_methods(raw(class)) }.ok()?.into_iter().map(MethodId).collect())
    }

    /// Name and descriptor.
    pub fn method_name(&self, method: MethodId) -> Result<(String, String)> {
        // SAFETY: see `MethodId`.
        checked(unsafe { self.0.get_method_name(method.0) }).map(|(name, descriptor, _)| (name, descriptor))
    }

    pub fn method_class<'a>(&self, env: &Env<'a>, method: MethodId) -> Result<JClass<'a>> {
        // SAFETY: see `MethodId`, and above.
        Ok(unsafe { JClass::from_raw(env, checked(self.0.get_method_declaring_class(method.0))?.cast()) })
    }

    pub fn first_line(&self, method: MethodId) -> Option<u32> {
        // SAFETY: see `MethodId`.
        let lines = unsafe { self.0.get_line_number_table(method.0) }.ok()?;
        lines.iter().min_by_key(|line| line.start_location).map(|line| line.line_number as u32)
    }

    /// The top of the current thread's stack.
    pub fn stack(&self, depth: usize) -> Result<Vec<MethodId>> {
        // SAFETY: a null thread means the current one.
        let frames = checked(unsafe { self.0.get_stack_trace(null_mut(), 0, depth as jint) })?;
        Ok(frames.iter().map(|frame| MethodId(frame.method)).collect())
    }

    pub fn retransform(&self, classes: &[JClass<'_>]) -> Result<()> {
        // SAFETY: see above.
        checked(unsafe { self.0.retransform_classes(&classes.iter().map(raw).collect::<Vec<_>>()) })
    }

    /// The object's tag, which `new` supplies the first time. Tags keep nothing alive.
    pub fn tag(&self, object: &JObject<'_>, new: impl FnOnce() -> Result<i64>) -> Result<i64> {
        // SAFETY: see above.
        unsafe {
            match checked(self.0.get_tag(raw(object)))? {
                0 => {
                    let tag = new()?;
                    checked(self.0.set_tag(raw(object), tag)).map(|()| tag)
                }
                tag => Ok(tag),
            }
        }
    }

    pub fn threads<'a>(&self, env: &Env<'a>) -> Result<Vec<JObject<'a>>> {
        let threads = checked(self.0.get_all_threads())?;
        // SAFETY: see above.
        Ok(threads.into_iter().map(|thread| unsafe { JObject::from_raw(env, thread.cast()) }).collect())
    }

    pub fn thread_info(&self, thread: &JObject<'_>) -> Result<ThreadInfo> {
        // SAFETY: see above.
        let (info, group) = unsafe {
            let info = checked(self.0.get_thread_info(raw(thread)))?;
            let group = self.0.get_thread_group_info(info.thread_group).ok().and_then(|group| group.name);
            (info, group)
        };
        Ok(ThreadInfo { name: info.name.unwrap_or_default(), group, daemon: info.is_daemon })
    }
}

/// Runs `work` in a callback or native method, and leaves no exception of its own pending.
///
/// # Safety
/// `env` is the current thread's.
pub unsafe fn with_env<T>(
    env: *mut jni::sys::JNIEnv,
    work: impl FnOnce(&mut Env<'_>) -> Result<T>,
) -> Option<T> {
    // SAFETY: as the caller promises.
    let mut env = unsafe { EnvUnowned::from_raw(env) };
    match env.with_env(work).into_outcome() {
        Outcome::Ok(value) => Some(value),
        Outcome::Err(_) | Outcome::Panic(_) => None,
    }
}

type ThreadCallback = unsafe extern "system" fn(*mut jvmtiEnv, *mut JNIEnv, jobject);

macro_rules! thread_callbacks {
    ($($name:ident => $handler:expr,)*) => {$(
        unsafe extern "system" fn $name(_: *mut jvmtiEnv, env: *mut JNIEnv, thread: jobject) {
            // SAFETY: the JVM passes the current thread's environment and a local reference.
            unsafe {
                with_env(env.cast(), |env| {
                    let thread = JObject::from_raw(env, thread.cast());
                    $handler(env, &thread)
                });
            }
        }
    )*};
}

thread_callbacks! {
    on_vm_init => |env, _| session::jvm_started(env),
    on_thread_end => threads::ended,
    on_virtual_thread_end => threads::virtual_ended,
    on_mount => threads::mounted,
    on_unmount => |_, _| threads::unmounted(),
}

unsafe extern "system" fn on_vm_death(_: *mut jvmtiEnv, _: *mut JNIEnv) {
    guarded(session::jvm_dying);
}

unsafe extern "system" fn on_class_prepare(_: *mut jvmtiEnv, env: *mut JNIEnv, _: jobject, class: jclass) {
    // SAFETY: the JVM passes the current thread's environment and a local reference.
    unsafe {
        with_env(env.cast(), |env| {
            let class = JClass::from_raw(env, class.cast());
            probe::bind_natives(env, &class)
        });
    }
}

unsafe extern "system" fn on_allocation(
    _: *mut jvmtiEnv,
    env: *mut JNIEnv,
    _: jobject,
    _: jobject,
    class: jclass,
    size: i64,
) {
    // SAFETY: the JVM passes the current thread's environment and a local reference.
    unsafe {
        with_env(env.cast(), |env| allocations::sampled(&JClass::from_raw(env, class.cast()), size as u64))
    };
}

unsafe extern "system" fn on_class_bytes(
    _: *mut jvmtiEnv,
    env: *mut JNIEnv,
    _: jclass,
    loader: jobject,
    name: *const c_char,
    _: jobject,
    length: jint,
    bytes: *const u8,
    new_length: *mut jint,
    new_bytes: *mut *mut u8,
) {
    // SAFETY: the pointers are as the specification of ClassFileLoadHook describes, and the JVM frees
    // the new bytes, which come from its own allocator.
    unsafe {
        with_env(env.cast(), |env| {
            let name = name.as_ref().map(|name| CStr::from_ptr(name).to_bytes());
            let loader = JObject::from_raw(env, loader.cast());
            let bytes = std::slice::from_raw_parts(bytes, length as usize);
            if let Some(woven) = classes::loading(env, &loader, name, bytes)? {
                let copy = checked(jvmti()?.0.allocate_raw(woven.len() as i64))?;
                copy.copy_from_nonoverlapping(woven.as_ptr(), woven.len());
                new_bytes.write(copy);
                new_length.write(woven.len() as jint);
            }
            Ok(())
        });
    }
}
