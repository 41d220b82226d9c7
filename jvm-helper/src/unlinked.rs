//! The methods of a class that is not linked yet, which JVMTI does not give. Without them, such a class would
//! have to be retransformed just to be looked at, and that can cost the JVM all its compiled code.
//!
//! These are the functions that HotSpot exports for its old verifier, in `jvm.h`.

use crate::jvmti::jvmti;
use jni::{
    Env,
    objects::JClass,
    sys::{JNIEnv, jclass, jint},
};
use std::{
    ffi::{CStr, c_char, c_void},
    mem::transmute,
    ptr::null_mut,
    sync::LazyLock,
};

type Count = unsafe extern "system" fn(*mut JNIEnv, jclass) -> jint;
type Name = unsafe extern "system" fn(*mut JNIEnv, jclass, jint) -> *const c_char;

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

static FUNCTIONS: LazyLock<Option<(Count, Name)>> = LazyLock::new(|| {
    // The names stay in the thread's scratch memory until it ends, which a debug build calls a leak.
    if jvmti().ok()?.is_debug_build() {
        return None;
    }
    // SAFETY: a null handle searches the whole process, and these are the functions' types.
    unsafe {
        let find = |name: &CStr| dlsym(null_mut(), name.as_ptr());
        let count = transmute::<*mut c_void, Option<Count>>(find(c"JVM_GetClassMethodsCount"));
        count.zip(transmute::<*mut c_void, Option<Name>>(find(c"JVM_GetMethodIxNameUTF")))
    }
});

pub fn method_names(env: &Env<'_>, class: &JClass<'_>) -> Option<Vec<String>> {
    let ((count, name), env, class) = ((*FUNCTIONS)?, env.get_raw(), class.as_raw());
    // SAFETY: the class is live, each index is in range, and each result is a C string.
    let names = unsafe { (0..count(env, class)).map(|index| CStr::from_ptr(name(env, class, index))) };
    // Modified UTF-8 differs only in rare letters, and then the class's bytes decide.
    names.map(|name| name.to_str().ok().map(String::from)).collect()
}
