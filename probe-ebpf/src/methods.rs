//! The `usdt` source: HotSpot's probes for methods, threads and class unloading.

use crate::{
    maps::{Run, config, volatile},
    thread::now_ns,
    usdt::{Arguments, read_user},
};
use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_MMAPABLE},
    macros::{map, uprobe},
    maps::{Array, HashMap, Queue},
    programs::ProbeContext,
};
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use probe_common::{
    histogram::{self, Cell},
    kernel::{Loss, Thread, form, tag},
    operand::{RBP, RSP},
    shadow::{Frames, Stack, Symbols},
    tree::{Arena, Key, peek},
};

#[derive(Clone, Copy)]
struct Known {
    key: Key,
    generation: u32,
}

#[map]
static METHODS: HashMap<Symbols, Known> = HashMap::with_max_entries(1, 0);

/// Counts unloadings by a hash of the class name's address, which may then be reused for another name.
#[map]
static GENERATIONS: Array<AtomicU32> = Array::with_max_entries(1 << 16, 0);

#[map]
static HISTOGRAMS: Array<Cell> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// The base frames of ended threads.
#[map]
static RETIRED: Queue<u32> = Queue::with_max_entries(1, 0);

/// Arguments: thread id, then address and length of the class name, method name and descriptor.
#[uprobe]
fn method_entry(context: ProbeContext) -> u32 {
    let Some(run) = Run::current() else { return 0 };
    if enter(&run, &context).is_none() {
        run.lose(Loss::CallsWithoutThread, 1);
    }
    0
}

#[uprobe]
fn method_return(context: ProbeContext) -> u32 {
    Run::current().and_then(|run| leave(&run, &context));
    0
}

#[inline(always)]
fn enter(run: &Run, context: &ProbeContext) -> Option<()> {
    let thread = run.current_thread()?;
    if thread.stack.base == 0 {
        thread.stack = Stack::new(run, thread.inner_tid, RETIRED.pop().ok().flatten().unwrap_or(0))?;
    }
    charge(run, thread, 0);
    let arguments = Arguments::at(config!(only_entry_site), context)?;
    let method = symbols(&arguments)?;
    let key = key_of(run, &method, &arguments).unwrap_or(0);
    let call_site = || read_user(arguments.registers[RBP].wrapping_add(8), 8).unwrap_or(0);
    thread.stack.enter(run, &method, key, arguments.registers[RSP], call_site);
    if config!(latency) != 0
        && thread.stack.unrecorded == 0
        && let Some(frame) = run.frame(thread.stack.top)
    {
        frame.entered.set([thread.probed_ns, volatile(&thread.off_cpu_ns)]);
    }
    Some(())
}

#[inline(always)]
fn leave(run: &Run, context: &ProbeContext) -> Option<()> {
    let thread = run.current_thread()?;
    charge(run, thread, 1);
    let method = symbols(&Arguments::at(config!(only_return_site), context)?)?;
    if config!(latency) != 0 && run.frame(thread.stack.top).is_some_and(|top| top.runs(&method)) {
        time_call(*run, thread);
    }
    thread.stack.leave(run, &method);
    Some(())
}

#[inline(never)]
fn time_call(run: Run, thread: &Thread) -> bool {
    let Some(frame) = run.frame(thread.stack.top).filter(|_| thread.stack.unrecorded == 0) else {
        return false;
    };
    let key = run.node(frame.position().node).map_or(0, |node| node.key.get());
    let [cpu_ns, off_cpu_ns] = frame.entered.get();
    let (cpu_ns, off_cpu_ns) =
        (thread.probed_ns.saturating_sub(cpu_ns), thread.off_cpu_ns.wrapping_sub(off_cpu_ns));
    histogram::record(|index| HISTOGRAMS.get(index), None, key, cpu_ns.wrapping_add(off_cpu_ns), off_cpu_ns);
    true
}

#[inline(always)]
fn symbols(arguments: &Arguments) -> Option<Symbols> {
    Some(Symbols { class: arguments.get(1)?, name: arguments.get(3)?, descriptor: arguments.get(5)? })
}

/// Adds the CPU time since the thread's last probe to the method that was running.
#[inline(always)]
fn charge(run: &Run, thread: &mut Thread, is_return: u32) {
    let mut off_cpu_ns = volatile(&thread.off_cpu_ns);
    let mut now = now_ns();
    // This program can be preempted between the two reads.
    if off_cpu_ns != volatile(&thread.off_cpu_ns) {
        off_cpu_ns = volatile(&thread.off_cpu_ns);
        now = now_ns();
    }
    let clock = now.wrapping_sub(off_cpu_ns);
    if thread.probed_ns != 0
        && let Some(times) = run.times(thread.stack.position(run))
    {
        times.cpu_ns.add(clock.saturating_sub(thread.probed_ns));
    }
    thread.probed_ns = clock;
    thread.after_return = is_return;
}

#[inline(always)]
fn generation(class: u64) -> Option<&'static AtomicU32> {
    GENERATIONS.get((class.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as u32)
}

/// The method's key. Its names go to the loader the first time.
#[inline(always)]
fn key_of(run: &Run, method: &Symbols, arguments: &Arguments) -> Option<Key> {
    let generation = peek(generation(method.class)?);
    // SAFETY: an entry that is replaced stays readable until the program ends.
    if let Some(known) = unsafe { METHODS.get(method) }
        && known.generation == generation
    {
        return Some(known.key);
    }
    let key = Key::try_from(run.0.methods.fetch_add(1, SeqCst).wrapping_add(1)).ok()? as u32;
    METHODS.insert(method, Known { key: key as Key, generation }, BPF_ANY.into()).ok()?;
    let named = run
        .emit_text(tag::CLASS_NAME, key, 0, arguments.span(1)?)
        .and_then(|()| run.emit_text(tag::METHOD_NAME, key, 0, arguments.span(3)?))
        .and_then(|()| run.emit_text(tag::DESCRIPTOR, key, 0, arguments.span(5)?));
    if named.is_none() {
        let _ = METHODS.remove(method);
    }
    named.map(|()| key as Key)
}

/// Arguments: the class name's address, its length, the loader, a flag.
#[uprobe]
fn class_unloaded(context: ProbeContext) -> u32 {
    if let Some(generation) = Arguments::of(&context).and_then(|arguments| generation(arguments.get(0)?)) {
        generation.fetch_add(1, SeqCst);
    }
    0
}

/// For both `thread__start` and `thread__stop`. Arguments: name, its length, Java id, tid, daemon.
#[uprobe]
fn thread_named(context: ProbeContext) -> u32 {
    Run::current().and_then(|run| {
        let tid = run.current_thread()?.inner_tid;
        let arguments = Arguments::of(&context)?;
        let form = if arguments.get(4)? != 0 { form::DAEMON } else { 0 };
        run.emit_text(tag::THREAD_NAME, tid, form, arguments.span(0)?)
    });
    0
}

/// Offers an ended thread's frames to the next new one.
#[inline(always)]
pub fn retire(stack: &Stack) {
    if stack.base != 0 {
        let _ = RETIRED.push(stack.base, 0);
    }
}
