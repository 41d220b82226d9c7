//! Lists and describes classes, passes their bytes to the loader, and brings the originals back.

use crate::{
    constructors,
    jvmti::{self, jvmti},
    lock, panic_if_asked, session, unlinked,
};
use anyhow::Result;
use jni::{
    Env, JValue, jni_sig, jni_str,
    objects::{JClass, JObject},
};
use probe_common::protocol::{BOOT_LOADER, Class, ClassId, Event, Loader, Method, Woven};
use std::{
    collections::BTreeSet,
    sync::{
        Mutex,
        atomic::{AtomicI64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

/// Time for a class that was woven just before the end to finish loading.
const LOADING_TIME: Duration = Duration::from_millis(100);

struct Interception {
    /// With slashes, like the names that the JVM passes.
    prefixes: Vec<String>,
    woven: BTreeSet<String>,
    /// The probe class, and the labels of the loaders that are known to find it.
    probe: String,
    seeing: BTreeSet<String>,
}

static INTERCEPTION: Mutex<Option<Interception>> = Mutex::new(None);
static CLASSES_PER_PAUSE: AtomicUsize = AtomicUsize::new(usize::MAX);
static LOADERS: AtomicI64 = AtomicI64::new(0);

pub fn intercept(probe: String, prefixes: Vec<String>, classes_per_pause: usize) -> Result<()> {
    CLASSES_PER_PAUSE.store(classes_per_pause.max(1), SeqCst);
    let prefixes = prefixes.iter().map(|prefix| prefix.replace('.', "/")).collect();
    *lock(&INTERCEPTION) =
        Some(Interception { prefixes, woven: BTreeSet::new(), probe, seeing: BTreeSet::new() });
    jvmti()?.notify(jvmti::Event::ClassBytes, true)
}

/// New bytes for a class that is being loaded or retransformed. Its name is not always known yet.
pub fn loading(
    env: &mut Env<'_>,
    loader: &JObject<'_>,
    name: Option<&[u8]>,
    bytes: &[u8],
) -> Result<Option<Vec<u8>>> {
    let is_wanted = lock(&INTERCEPTION).as_ref().is_some_and(|interception| {
        name.is_none_or(|name| interception.prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes())))
    });
    if !is_wanted {
        return Ok(None);
    }
    panic_if_asked("class");
    let label = loader_label(env, loader)?;
    let sees_probe = loader.is_null() || sees_probe(env, loader, &label);
    let event = Event::Class { loader: Loader { label, sees_probe }, bytes: bytes.to_vec() };
    let Some(woven) = session::ask::<Option<Woven>>(&event)? else { return Ok(None) };
    // If the run has ended meanwhile, nothing would restore this class.
    Ok(lock(&INTERCEPTION).as_mut().map(|interception| {
        interception.woven.insert(woven.name);
        constructors::remember(woven.constructors);
        woven.bytes
    }))
}

/// Asks the loader what the JVM would ask it at the first woven call, when a refusal would be too late.
fn sees_probe(env: &mut Env<'_>, loader: &JObject<'_>, label: &str) -> bool {
    let probe = match lock(&INTERCEPTION).as_ref() {
        Some(interception) if interception.seeing.contains(label) => return true,
        Some(interception) => interception.probe.clone(),
        None => return false,
    };
    let found = env.with_local_frame(2, |env| {
        let (name, signature) = (env.new_string(probe)?, jni_sig!("(Ljava/lang/String;)Ljava/lang/Class;"));
        let class = env.call_method(loader, jni_str!("loadClass"), signature, &[JValue::Object(&name)])?;
        anyhow::Ok(!class.l()?.is_null())
    });
    env.exception_clear();
    let is_found = found.unwrap_or(false);
    if let Some(interception) = lock(&INTERCEPTION).as_mut().filter(|_| is_found) {
        interception.seeing.insert(label.into());
    }
    is_found
}

/// The loader's class and a serial number. Calls no Java code.
fn loader_label(env: &mut Env<'_>, loader: &JObject<'_>) -> Result<String> {
    static TAGGING: Mutex<()> = Mutex::new(());
    if loader.is_null() {
        return Ok(BOOT_LOADER.into());
    }
    let class = env.with_local_frame(1, |env| jvmti()?.class_name(&env.get_object_class(loader)?))?;
    let _one_tag_each = lock(&TAGGING);
    Ok(format!("{class}#{}", jvmti()?.tag(loader, || Ok(LOADERS.fetch_add(1, SeqCst) + 1))?))
}

fn identify(env: &mut Env<'_>, class: &JClass<'_>) -> Result<ClassId> {
    let loader = env.with_local_frame(1, |env| {
        let loader = jvmti()?.class_loader(env, class)?;
        loader_label(env, &loader)
    })?;
    Ok(ClassId { name: jvmti()?.class_name(class)?, loader })
}

fn named<'a>(env: &Env<'a>, names: &BTreeSet<String>) -> Result<Vec<JClass<'a>>> {
    let jvmti = jvmti()?;
    let mut classes = jvmti.classes(env)?;
    classes.retain(|class| jvmti.class_name(class).is_ok_and(|name| names.contains(&name)));
    Ok(classes)
}

pub fn list(env: &mut Env<'_>) -> Result<Vec<ClassId>> {
    Ok(jvmti()?.classes(env)?.iter().filter_map(|class| identify(env, class).ok()).collect())
}

pub fn describe(env: &mut Env<'_>, names: Vec<String>) -> Result<Vec<Class>> {
    let jvmti = jvmti()?;
    let method = |id| {
        let (name, descriptor) = jvmti.method_name(id).ok()?;
        Some(Method { name, descriptor, line: jvmti.first_line(id), jmethod_id: id.address() })
    };
    named(env, &names.into_iter().collect())?
        .iter()
        .map(|class| {
            let methods: Option<Vec<_>> =
                jvmti.methods(class).map(|ids| ids.into_iter().filter_map(method).collect());
            let method_names = match &methods {
                Some(methods) => Some(methods.iter().map(|method| method.name.clone()).collect()),
                None => unlinked::method_names(env, class),
            };
            Ok(Class {
                id: identify(env, class)?,
                source_file: jvmti.source_file(class),
                methods,
                method_names,
            })
        })
        .collect()
}

/// Returns the classes that the JVM refused, with its reasons.
pub fn retransform(env: &mut Env<'_>, names: &BTreeSet<String>) -> Result<Vec<(ClassId, String)>> {
    let refused = retransform_all(env, names)?;
    refused.into_iter().map(|(class, error)| Ok((identify(env, &class)?, error.to_string()))).collect()
}

fn retransform_all<'a>(env: &Env<'a>, names: &BTreeSet<String>) -> Result<Vec<(JClass<'a>, anyhow::Error)>> {
    let jvmti = jvmti()?;
    // One bad class fails its whole batch, which is then halved. Those that cannot be linked are the usual
    // cause, so unlinked ones go apart.
    let (linked, unlinked) = named(env, names)?.into_iter().partition(|class| jvmti.is_linked(class));
    let (mut batches, mut refused): (Vec<Vec<_>>, _) = (vec![linked, unlinked], Vec::new());
    while let Some(mut batch) = batches.pop() {
        let may_try = (1..=CLASSES_PER_PAUSE.load(SeqCst)).contains(&batch.len());
        match may_try.then(|| jvmti.retransform(&batch)) {
            Some(Err(error)) if batch.len() == 1 => refused.push((batch.remove(0), error)),
            None | Some(Err(_)) if batch.len() > 1 => {
                let half = batch.split_off(batch.len() / 2);
                batches.extend([batch, half]);
            }
            _ => {}
        }
    }
    Ok(refused)
}

/// Returns the number of classes that the JVM refused to restore. One that cannot be linked cannot run.
pub fn restore(env: &mut Env<'_>) -> Result<u32> {
    let Some(Interception { woven, .. }) = lock(&INTERCEPTION).take() else { return Ok(0) };
    let jvmti = jvmti()?;
    constructors::forget();
    jvmti.notify(jvmti::Event::ClassBytes, false)?;
    if named(env, &woven)?.len() < woven.len() {
        std::thread::sleep(LOADING_TIME);
    }
    Ok(retransform_all(env, &woven)?.iter().filter(|(class, _)| jvmti.is_linked(class)).count() as u32)
}
