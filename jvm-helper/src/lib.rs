//! The JVMTI agent. It passes class bytes to the loader, resolves methods, and serves the slow path of
//! woven code. It stays loaded for the JVM's life, idle between runs.

mod allocations;
mod callers;
mod calls;
mod classes;
mod constructors;
mod jvmti;
mod landmark;
mod latency;
mod memory;
mod objects;
mod probe;
mod session;
mod threads;
mod unlinked;

use anyhow::Result;
use jni::sys::{JNI_ERR, JNI_OK, JavaVM, jint};
use std::{
    ffi::{CStr, OsString, c_char, c_void},
    os::{fd::FromRawFd, unix::net::UnixStream},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

/// Called for `-agentpath`. The option is the number of an inherited socket. Without one, the helper only
/// announces that classes may be retransformed later, so that the JVM can then keep its compiled code.
///
/// # Safety
/// Only the JVM calls this, with its own `vm` and a C string.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Agent_OnLoad(vm: *mut JavaVM, option: *const c_char, _: *mut c_void) -> jint {
    // SAFETY: as the caller promises.
    unsafe {
        start(vm, option, |option| {
            if option.is_empty() {
                return jvmti::Jvmti::open(true).map(drop);
            }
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
    std::panic::set_hook(Box::new(|_| session::abandon()));
    guarded(|| {
        // SAFETY: the JVM passes itself, and either null or a C string.
        let option = unsafe {
            jni::JavaVM::from_raw(vm);
            option.as_ref().map(|option| CStr::from_ptr(option))
        };
        begin(option.unwrap_or_default().to_str()?)
    })
    .is_some()
}

/// Wraps every entry from the JVM, so that neither an error nor a panic reaches it.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()?.ok()
}

/// Lets a test prove that a panic at `place` does no harm, through the environment of the JVM.
fn panic_if_asked(place: &str) {
    static ASKED: LazyLock<Option<OsString>> = LazyLock::new(|| std::env::var_os("JVMPROBE_PANIC_AT"));
    assert!(ASKED.as_deref() != Some(place.as_ref()));
}

/// Cleaning up must go on after a panic, so poisoning is ignored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
