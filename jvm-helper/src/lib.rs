//! The JVMTI agent. It passes class bytes to the loader, resolves methods, and serves the slow path of
//! woven code. It stays loaded for the JVM's life, idle between runs.

mod allocations;
mod callers;
mod calls;
mod classes;
mod constructors;
mod jvmti;
mod latency;
mod memory;
mod objects;
mod probe;
mod session;
mod threads;

use anyhow::{Context, Result};
use jni::sys::{JNI_ERR, JNI_OK, JavaVM, jint};
use std::{
    ffi::{CStr, c_char, c_void},
    os::{fd::FromRawFd, unix::net::UnixStream},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Mutex, MutexGuard, PoisonError},
};

/// Called for `-agentpath`. The option is the number of an inherited socket.
///
/// # Safety
/// Only the JVM calls this, with its own `vm` and a C string.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Agent_OnLoad(vm: *mut JavaVM, option: *const c_char, _: *mut c_void) -> jint {
    // SAFETY: as the caller promises.
    unsafe {
        start(vm, option, |option| {
            // The loader made this descriptor for the helper alone.
            let socket = UnixStream::from_raw_fd(option.parse()?);
            rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
            session::start_with_jvm(socket)
        });
    }
    // An error here would stop the JVM, which should rather run untraced.
    JNI_OK
}

/// Called for an attach. The option is the path of the loader's socket.
///
/// # Safety
/// Only the JVM calls this, with its own `vm` and a C string.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Agent_OnAttach(vm: *mut JavaVM, option: *const c_char, _: *mut c_void) -> jint {
    // SAFETY: as the caller promises.
    let started =
        unsafe { start(vm, option, |path| session::start_in_background(UnixStream::connect(path)?)) };
    if started { JNI_OK } else { JNI_ERR }
}

/// Called as the JVM exits.
#[unsafe(no_mangle)]
pub extern "system" fn Agent_OnUnload(_: *mut JavaVM) {
    guarded(session::jvm_dying);
}

unsafe fn start(vm: *mut JavaVM, option: *const c_char, begin: impl FnOnce(&str) -> Result<()>) -> bool {
    // The hook belongs to this library's copy of std. The JVM's stderr is not ours to write to.
    std::panic::set_hook(Box::new(|_| {}));
    guarded(|| {
        // SAFETY: the JVM passes itself, and either null or a C string.
        let option = unsafe {
            jni::JavaVM::from_raw(vm);
            option.as_ref().map(|option| CStr::from_ptr(option))
        };
        begin(option.context("no option")?.to_str()?)
    })
    .is_some()
}

/// Wraps every entry from the JVM, so that neither an error nor a panic reaches it.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()?.ok()
}

/// Cleaning up must go on after a panic, so poisoning is ignored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
