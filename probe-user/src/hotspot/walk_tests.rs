//! Runs the kernel's stack walker here, on memory captured from real JVMs, and makes each read fail in turn.

use super::Jvm;
use crate::target::Target;
use jvmprobe_tests::{Jdk, Running, workspace};
use probe_common::walk::{Frame, Layout, MAX_STEPS, Memory, Registers, Walk, kind, outcome};
use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
};
use zerocopy::FromZeros;

const STACKS_PER_JDK: usize = 40;

/// Records what is read while there is a live process, and then serves only that.
#[derive(Default)]
struct Capture<'a> {
    live: Option<&'a Jvm>,
    bytes: RefCell<HashMap<u64, u8>>,
    reads: Cell<usize>,
    failing_read: Option<usize>,
}

impl Memory for Capture<'_> {
    fn fill(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        if Some(self.reads.replace(self.reads.get() + 1)) == self.failing_read {
            return None;
        }
        if let Some(jvm) = self.live {
            self.bytes.borrow_mut().extend((address..).zip(jvm.memory.bytes(address, bytes.len())?));
        }
        let captured = self.bytes.borrow();
        (0..)
            .zip(bytes)
            .try_for_each(|(at, byte)| captured.get(&address.wrapping_add(at)).map(|found| *byte = *found))
    }
}

fn walk(layout: &Layout, memory: &Capture<'_>, registers: &Registers) -> (u32, Vec<Frame>) {
    let mut walk = Walk::new_zeroed();
    memory.reads.set(0);
    walk.start(layout, memory, registers);
    assert!((0..MAX_STEPS).any(|_| !walk.step(layout, memory)), "the walk did not end");
    (walk.record.header.outcome, walk.record.frames[..walk.record.header.frames as usize].to_vec())
}

/// Stops the thread wherever it is, for as long as `look` takes.
fn while_stopped<T>(tid: u32, look: impl FnOnce(Registers) -> T) -> T {
    // SAFETY: the thread is our own child's, and each call is given memory of the size that it fills.
    unsafe {
        let (mut user, mut status) = (std::mem::zeroed::<libc::user_regs_struct>(), 0);
        assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, tid, 0, 0), 0);
        libc::ptrace(libc::PTRACE_INTERRUPT, tid, 0, 0);
        libc::waitpid(tid as i32, &mut status, libc::__WALL);
        assert_eq!(libc::ptrace(libc::PTRACE_GETREGS, tid, 0, &mut user), 0);
        let libc::user_regs_struct { rip, rsp, rbp, rax, rbx, r13, r15, fs_base, .. } = user;
        let seen = look(Registers { pc: rip, sp: rsp, fp: rbp, rax, rbx, r13, r15, tls: fs_base });
        // The JVM handles faults of its own, and must get one that the stop came across.
        let signal = if status >> 16 == 0 { libc::WSTOPSIG(status) } else { 0 };
        libc::ptrace(libc::PTRACE_DETACH, tid, 0, signal as usize);
        seen
    }
}

fn outermost_method(jvm: &Jvm, frame: Frame) -> Option<String> {
    let method = if frame.kind() == kind::COMPILED {
        jvm.scopes_at(frame.address, frame.offset())?[0].method
    } else {
        frame.address
    };
    jvm.method_at(method).map(|method| format!("{}.{}", method.name.class, method.name.name))
}

#[test]
fn captured_stacks_walk_the_same_and_fail_honestly() {
    for version in Jdk::VERSIONS {
        let mut java = Jdk::find(version).unwrap().java();
        let mut running =
            Running::spawn(java.arg("Compile").arg(workspace().join("tests/java/8")).arg("600")).unwrap();
        running.next_line().unwrap();
        let jvm = Jvm::inspect(&Target::open(running.pid()).unwrap()).unwrap();
        let (layout, heap) = (jvm.layout().unwrap(), jvm.heap().unwrap());
        let main = jvm
            .java_threads()
            .find(|&thread| jvm.describe_thread(&heap, thread).is_some_and(|found| found.name == "main"));
        let tid = jvm.tid_of(main.unwrap()).unwrap();

        let mut whole = 0;
        for _ in 0..STACKS_PER_JDK {
            std::thread::sleep(std::time::Duration::from_millis(5));
            let mut memory = Capture { live: Some(&jvm), ..Capture::default() };
            let (registers, (ending, frames)) = while_stopped(tid, |registers| {
                jvm.memory.refresh();
                let (ending, frames) = walk(&layout, &memory, &registers);
                if ending == outcome::WHOLE {
                    assert_eq!(outermost_method(&jvm, *frames.last().unwrap()).unwrap(), "Compile.main");
                }
                (registers, (ending, frames))
            });
            memory.live = None;
            assert_eq!(walk(&layout, &memory, &registers), (ending, frames.clone()));
            if ending != outcome::WHOLE {
                continue;
            }
            whole += 1;

            // Near the top a failed read may cost a frame, as another guess is tried. Below, it must end the walk.
            let java = |frames: &[Frame]| {
                frames.iter().filter(|frame| frame.kind() >= kind::COMPILED).copied().collect::<Vec<_>>()
            };
            let kinds = |frames: &[Frame]| frames.iter().map(|frame| frame.kind()).collect::<Vec<_>>();
            let certain = java(&frames).split_off(4.min(java(&frames).len()));
            for failing in (0..memory.reads.get()).filter(|read| *read < 40 || read % 7 == 0) {
                memory.failing_read = Some(failing);
                let (ending, found) = walk(&layout, &memory, &registers);
                assert!(
                    ending != outcome::WHOLE || java(&found).ends_with(&certain),
                    "JDK {version}, read {failing}: {:?} for {:?}",
                    kinds(&found),
                    kinds(&frames)
                );
            }
        }
        assert!(whole >= STACKS_PER_JDK - 3, "JDK {version}: {whole} whole stacks");
    }
}

#[test]
fn code_that_is_no_longer_the_same_is_noticed() {
    let mut running = Running::spawn(Jdk::find(25).unwrap().java().args(["Calls", "600"])).unwrap();
    running.next_line().unwrap();
    let jvm = Jvm::inspect(&Target::open(running.pid()).unwrap()).unwrap();
    let (layout, tid) = (jvm.layout().unwrap(), jvm.tid_of(jvm.java_threads().next().unwrap()).unwrap());
    let stacks = std::iter::repeat_with(|| {
        while_stopped(tid, |registers| {
            jvm.memory.refresh();
            walk(&layout, &Capture { live: Some(&jvm), ..Capture::default() }, &registers).1
        })
    });
    let frame = stacks.flatten().find(|frame| frame.kind() == kind::COMPILED).unwrap();
    assert!(jvm.holds(frame.address, frame.check));
    assert!(!jvm.holds(frame.address, frame.check + 1));
}
