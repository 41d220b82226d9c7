//! Feeds bytes to the parsers that read what a JVM controls. `cargo xtask fuzz` links this with libFuzzer.

// jvmprobe is a binary, so its modules are compiled here once more, and most of them go unused.
#![allow(dead_code, unused_imports, clippy::duplicate_mod)]

#[path = "../probe-user/src/hotspot/mod.rs"]
mod hotspot;
#[path = "../probe-user/src/rewrite/mod.rs"]
mod rewrite;
#[path = "../probe-user/src/target/mod.rs"]
mod target;
#[path = "../probe-user/src/hotspot/usdt.rs"]
mod usdt;

use probe_common::protocol::{
    Channel, Class, ClassId, Command, Event, Extras, JavaThread, ObjectCalls, Reply, Woven,
};
use serde::de::DeserializeOwned;
use std::{io::Write, os::unix::net::UnixStream, sync::LazyLock};

static PARSER: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("JVMPROBE_FUZZ").as_deref() {
    Ok("classes") => class,
    Ok("notes") => notes,
    Ok("messages") => message,
    other => panic!("JVMPROBE_FUZZ is {other:?}"),
});

/// # Safety
/// `data` points to `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, length: usize) -> i32 {
    // SAFETY: as the caller promises.
    PARSER(unsafe { std::slice::from_raw_parts(data, length) });
    0
}

/// What was woven once must be read again, as it is when two agents share a JVM.
fn class(bytes: &[u8]) {
    let extras = Extras { latency: bytes.len() & 1 != 0, objects: bytes.len() & 2 != 0 };
    let weave = |bytes: &[u8]| {
        rewrite::rewrite(bytes, rewrite::Probe { class: "Probe", extras }, |_| Some((70_000, true)))
    };
    let Some((methods, woven)) = weave(bytes).ok().and_then(|first| Some((first.methods, first.woven?)))
    else {
        return;
    };
    let second = match weave(&woven.bytes) {
        Err(rewrite::Skip::ClassTooLarge) => return,
        second => second.expect("the woven class cannot be read"),
    };
    assert_eq!(second.methods.len(), methods.len());
}

fn notes(bytes: &[u8]) {
    let notes = usdt::notes(bytes).unwrap_or_default();
    for arguments in notes.iter().map(|note| note.arguments).chain(str::from_utf8(bytes)) {
        for operand in
            usdt::operands(arguments, |name| name.starts_with('t').then_some(u64::MAX)).into_iter().flatten()
        {
            assert!(operand.base < 16 && operand.index < 16);
            operand.evaluate(&[u64::MAX; 16], |address, _| Some(address));
        }
    }
}

fn message(bytes: &[u8]) {
    let Some((kind, bytes)) = bytes.split_first() else { return };
    let readers = [
        receive::<Event>,
        receive::<Command>,
        receive::<Option<Woven>>,
        receive::<Reply<Vec<Class>>>,
        receive::<Reply<Vec<(ClassId, String)>>>,
        receive::<Reply<Vec<JavaThread>>>,
        receive::<Reply<ObjectCalls>>,
    ];
    readers[usize::from(*kind) % readers.len()](bytes);
}

fn receive<T: DeserializeOwned>(bytes: &[u8]) {
    let (mut sender, receiver) = UnixStream::pair().expect("a socket pair");
    // The input goes as the body of a message, and then as a stream of its own.
    let stream = [&(bytes.len() as u32).to_le_bytes(), bytes, bytes].concat();
    sender.write_all(&stream).expect("room in the socket");
    drop(sender);
    let channel = Channel(receiver);
    for _ in 0..2 {
        let _ = channel.receive::<T>();
    }
}
