//! Passes JVMTI's samples of allocations on to the kernel, which walks their stacks.

use crate::{jvmti::jvmti, landmark::landmark, lock};
use anyhow::Result;
use jni::objects::JClass;
use probe_common::heap::Span;
use std::{collections::BTreeSet, sync::Mutex};

/// The mean number of bytes between samples.
const INTERVAL: i32 = 512 << 10;
const MAX_CLASSES: usize = 100_000;

/// The loader reads a name a moment later, and until the run ends. `None` between runs.
static NAMES: Mutex<Option<BTreeSet<String>>> = Mutex::new(None);

landmark!(fn sampled_allocation(class: Span, size: u64, bytes: u64));

/// Returns the address to probe. Fails if another agent has the sampler.
pub fn begin() -> Result<u64> {
    jvmti()?.sample_allocations(Some(INTERVAL))?;
    *lock(&NAMES) = Some(BTreeSet::new());
    Ok(sampled_allocation as *const () as u64)
}

pub fn forget() -> Result<()> {
    let names = lock(&NAMES).take();
    names.map_or(Ok(()), |_| jvmti()?.sample_allocations(None))
}

pub fn sampled(class: &JClass<'_>, size: u64) -> Result<()> {
    let name = jvmti()?.class_signature(class)?;
    let span = lock(&NAMES).as_mut().map(|names| {
        if names.len() < MAX_CLASSES && !names.contains(&name) {
            names.insert(name.clone());
        }
        let kept = names.get(&name).map_or("[further classes]", String::as_str);
        Span::new(kept.as_ptr() as u64, kept.len() as u16)
    });
    // An object is sampled if any of its bytes is.
    let chance = -(-(size as f64) / f64::from(INTERVAL)).exp_m1();
    span.into_iter().for_each(|span| sampled_allocation(span, size, (size as f64 / chance) as u64));
    Ok(())
}
