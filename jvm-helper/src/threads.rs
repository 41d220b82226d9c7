//! Gives each Java thread a slot and a tree, and tells the kernel which one each OS thread is running.

use crate::{
    callers,
    jvmti::{Event, jvmti},
    landmark::landmark,
    lock, memory,
};
use anyhow::{Context, Result};
use jni::{
    Env,
    ids::JFieldID,
    jni_sig, jni_str,
    objects::{Global, JClass, JObject},
    signature::{JavaType, Primitive},
};
use probe_common::{
    mapped::Trees,
    protocol::{JavaThread, OsThread},
    slots::{self, Slot},
    tree::{Arena, NodeId},
};
use rustix::time::{ClockId, clock_gettime};
use std::sync::{Mutex, OnceLock, atomic::Ordering::SeqCst};

/// The loader collects these many times a second.
const MAX_ENDED: usize = 65_536;

static ENDED: Mutex<Vec<JavaThread>> = Mutex::new(Vec::new());
/// The trees of ended platform threads, and of ended virtual threads.
static RETIRED: [Mutex<Vec<NodeId>>; 2] = [const { Mutex::new(Vec::new()) }; 2];
static ID_FIELD: OnceLock<JFieldID> = OnceLock::new();
static VIRTUAL_THREAD: OnceLock<Global<JClass<'static>>> = OnceLock::new();

thread_local! {
    static TID: u32 = rustix::thread::gettid().as_raw_pid() as u32;
}

fn tid() -> u32 {
    TID.with(|tid| *tid)
}

landmark!(pub fn mount(is_leaving: u64));

/// Starts keeping slots up to date.
pub fn follow(env: &mut Env<'_>) -> Result<()> {
    let _ = ID_FIELD.set(env.get_field_id(jni_str!("java/lang/Thread"), jni_str!("tid"), jni_sig!("J"))?);
    RETIRED.iter().for_each(|trees| lock(trees).clear());
    if jvmti()?.notify_virtual_threads(true)? && VIRTUAL_THREAD.get().is_none() {
        // The JVM loads this class at start-up, and `FindClass` would also initialize it.
        for class in jvmti()?.classes(env)? {
            if jvmti()?.class_name(&class)? == "java.lang.VirtualThread" {
                let _ = VIRTUAL_THREAD.set(env.new_global_ref(class)?);
                break;
            }
        }
    }
    Ok(())
}

pub fn forget() -> Result<()> {
    *lock(&ENDED) = Vec::new();
    jvmti()?.notify_virtual_threads(false)?;
    jvmti()?.notify(Event::ThreadEnd, false)
}

fn candidates(trees: &Trees<'static>, owner: i64) -> impl Iterator<Item = (u32, &'static Slot)> {
    let slots = trees.slots;
    slots::choices(owner)
        .filter_map(move |index| Some((index, slots.get(index as usize)?)))
        .filter(move |_| owner != 0)
}

pub fn find(trees: &Trees<'static>, owner: i64) -> Option<(u32, &'static Slot)> {
    candidates(trees, owner).find(|(_, slot)| slot.owner() == owner)
}

fn claim(trees: &Trees<'static>, owner: i64) -> Option<(u32, &'static Slot)> {
    candidates(trees, owner).find(|(_, slot)| slot.owner.compare_exchange(0, owner, SeqCst, SeqCst).is_ok())
}

/// The slot through which the kernel finds what the current OS thread is running.
fn carrier(trees: &Trees<'static>) -> Option<&'static Slot> {
    find(trees, slots::os_thread(tid())).map(|(_, slot)| slot)
}

fn carrier_or_claim(trees: &Trees<'static>) -> Option<&'static Slot> {
    carrier(trees).or_else(|| claim(trees, slots::os_thread(tid())).map(|(_, slot)| slot))
}

/// `id` is 0 while a thread that attaches through JNI is still constructing itself. `None` if there is no room.
pub fn register(
    env: &mut Env<'_>,
    trees: &Trees<'static>,
    thread: &JObject<'_>,
    id: i64,
) -> Result<Option<(u32, &'static Slot)>> {
    let is_virtual = VIRTUAL_THREAD.get().map_or(Ok(false), |class| env.is_instance_of(thread, class))?;
    let Some((index, slot)) = claim(trees, id.max(0)) else { return Ok(None) };

    let mut retired = lock(&RETIRED[usize::from(is_virtual)]);
    let spare = retired.last().copied().unwrap_or(NodeId::NONE);
    let Some(root) = trees.plant(if is_virtual { 0 } else { tid() }, spare) else {
        release(slot);
        return Ok(None);
    };
    retired.pop_if(|&mut spare| spare == root);
    slot.root.set(root);
    slot.current.set(callers::gate(trees, root));

    if let Some(carrier) = carrier_or_claim(trees) {
        carrier.running.set(index + 1);
        if !is_virtual {
            carrier.resting.set(index + 1);
        } else {
            mount(0);
        }
    }
    Ok(Some((index, slot)))
}

fn release(slot: &Slot) {
    slot.current.set(NodeId::NONE);
    slot.running.set(0);
    slot.resting.set(0);
    slot.unmounted_ns.set(0);
    slot.owner.store(0, SeqCst);
}

fn slot_of(
    env: &mut Env<'_>,
    trees: &Trees<'static>,
    thread: &JObject<'_>,
) -> Result<Option<(u32, &'static Slot)>> {
    let field = *ID_FIELD.get().context("not following threads")?;
    // SAFETY: the field is a `long` of `Thread`, and JVMTI passed a thread.
    let id = unsafe { env.get_field_unchecked(thread, field, JavaType::Primitive(Primitive::Long)) }?.j()?;
    Ok(find(trees, id))
}

fn retire(env: &mut Env<'_>, trees: &Trees<'static>, thread: &JObject<'_>, is_virtual: bool) -> Result<()> {
    if let Some((_, slot)) = slot_of(env, trees, thread)? {
        lock(&RETIRED[usize::from(is_virtual)]).push(slot.root.get());
        release(slot);
    }
    Ok(())
}

pub fn ended(env: &mut Env<'_>, thread: &JObject<'_>) -> Result<()> {
    if let Some(trees) = memory::trees() {
        carrier(&trees).map(release);
        retire(env, &trees, thread, false)?;
    }
    let description = describe(thread, OsThread::Tid(tid()))?;
    let mut ended = lock(&ENDED);
    if ended.len() < MAX_ENDED {
        ended.push(description);
    }
    Ok(())
}

pub fn virtual_ended(env: &mut Env<'_>, thread: &JObject<'_>) -> Result<()> {
    let Some(trees) = memory::trees() else { return Ok(()) };
    if let Some(carrier) = carrier(&trees) {
        if carrier.running.get() != carrier.resting.get() {
            mount(1);
        }
        carrier.running.set(carrier.resting.get());
    }
    retire(env, &trees, thread, true)
}

/// The scheduler knows nothing of a virtual thread's waits, so they are timed here.
pub fn mounted(env: &mut Env<'_>, thread: &JObject<'_>) -> Result<()> {
    let Some(trees) = memory::trees() else { return Ok(()) };
    let Some((index, slot)) = slot_of(env, &trees, thread)? else {
        carrier(&trees).inspect(|carrier| carrier.running.set(0));
        return Ok(());
    };
    if let (since @ 1.., Some(detail)) = (slot.unmounted_ns.get(), trees.detail(slot.current.get())) {
        let away_ns = now_ns().saturating_sub(since);
        detail.times.off_cpu_ns.add(away_ns);
        slot.off_cpu_ns.add(away_ns);
    }
    slot.unmounted_ns.set(0);
    carrier_or_claim(&trees).inspect(|carrier| carrier.running.set(index + 1));
    mount(0);
    Ok(())
}

pub fn unmounted() -> Result<()> {
    let Some(trees) = memory::trees() else { return Ok(()) };
    if let Some(carrier) = carrier(&trees).filter(|carrier| carrier.running.get() != carrier.resting.get()) {
        let leaving = trees.slots.get(carrier.running.get().wrapping_sub(1) as usize);
        if leaving.is_some() {
            mount(1);
        }
        carrier.running.set(carrier.resting.get());
        leaving.inspect(|slot| slot.unmounted_ns.set(now_ns()));
    }
    Ok(())
}

fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

fn describe(thread: &JObject<'_>, os_thread: OsThread) -> Result<JavaThread> {
    let info = jvmti()?.thread_info(thread)?;
    Ok(JavaThread { os_thread, name: info.name, group: info.group, daemon: info.daemon })
}

pub fn report(env: &mut Env<'_>, live: bool) -> Result<Vec<JavaThread>> {
    let mut threads = std::mem::take(&mut *lock(&ENDED));
    if live {
        for thread in jvmti()?.threads(env)? {
            let native = env.get_field(&thread, jni_str!("eetop"), jni_sig!("J"))?.j()?;
            threads.extend(describe(&thread, OsThread::Native(native as u64)));
        }
    }
    Ok(threads)
}
