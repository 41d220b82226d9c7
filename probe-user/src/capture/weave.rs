//! The `weave` source: puts probes into the selected methods, and reads what they counted.

use super::{
    helper::Helper,
    kernel::Kernel,
    weaver::{Weaver, is_off_limits},
};
use crate::{
    hotspot::Jvm,
    model::Run,
    plan::{Pattern, Plan, Selection},
    rewrite::probe_class,
    target::Target,
};
use anyhow::Result;
use probe_common::{
    events::Event,
    protocol::{Class, ClassId, Command, Extras, Layout, Loader, Woven},
    tree::Arena,
};
use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

pub struct Weave {
    pub selection: Selection,
    extras: Extras,
    weaver: Arc<Mutex<Weaver>>,
    /// What to tell the user at once.
    pub warnings: Vec<String>,
}

fn lock(weaver: &Mutex<Weaver>) -> MutexGuard<'_, Weaver> {
    weaver.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Weave {
    pub fn new(selection: Selection, extras: Extras) -> Self {
        let weaver = Arc::new(Mutex::new(Weaver::new(selection.clone(), extras)));
        Self { selection, extras, weaver, warnings: Vec::new() }
    }

    pub fn class_handler(&self) -> impl FnMut(Loader, &[u8]) -> Option<Woven> + Send + 'static {
        let weaver = Arc::clone(&self.weaver);
        move |loader, bytes| lock(&weaver).weave(loader, bytes)
    }

    /// Weaves the classes that are loaded now; later ones come by themselves.
    pub fn start(
        &mut self,
        target: &Target,
        jvm: &Jvm,
        plan: &Plan,
        kernel: &mut Kernel,
        helper: &Helper,
        is_starting: bool,
    ) -> Result<()> {
        let layout: Layout = helper.call_with(
            &Command::Map { capacity: kernel.trees().capacity(), extras: self.extras },
            &kernel.tree_maps(),
        )?;
        kernel.probe_helper(target, Event::OutermostCall, layout.outermost_call)?;
        if plan.request.slow.is_some() {
            kernel.probe_helper(target, Event::Mount, layout.mount)?;
        }
        let probe = probe_class::generate(layout, &jvm.internals())?;
        self.weaver().use_probe_class(&probe.name);
        let prefixes = self.selection.class_prefixes();
        let classes_per_pause = jvm.classes_per_pause();
        helper.call::<()>(&Command::Install {
            name: probe.name,
            class: probe.bytes,
            prefixes,
            classes_per_pause,
        })?;

        let loaded: Vec<ClassId> = helper.call(&Command::ListClasses)?;
        let methods = self.retransform(helper, loaded.iter())?;
        // A class that was being loaded as the hook came on was in neither the hook nor the list.
        let known: rustc_hash::FxHashSet<_> = loaded.iter().collect();
        let now: Vec<ClassId> = helper.call(&Command::ListClasses)?;
        self.retransform(helper, now.iter().filter(|class| !known.contains(class)))?;

        if !is_starting {
            let classes: Vec<_> = now.iter().map(|class| class.name.as_str()).collect();
            let methods: Vec<_> = methods.iter().map(String::as_str).collect();
            self.warnings =
                self.unmatched(&classes, &methods, "so far; tracing goes on, since a class may load later");
        }
        Ok(())
    }

    /// Retransforms those of `classes` that have a selected method. Returns the methods that it looked at.
    fn retransform<'a>(
        &self,
        helper: &Helper,
        classes: impl Iterator<Item = &'a ClassId>,
    ) -> Result<Vec<String>> {
        let is_candidate = |class: &&ClassId| {
            self.selection.may_select_in(&class.name)
                && !is_off_limits(&class.name)
                && !self.weaver().has_seen(class)
        };
        let candidates = classes.filter(is_candidate).map(|class| class.name.clone());
        let (mut chosen, unsure): (BTreeSet<_>, BTreeSet<_>) =
            candidates.partition(|name| self.selection.selects_class(name));
        let mut examined = Vec::new();
        for class in helper.describe(unsure)? {
            let methods: Vec<_> = qualified_methods(&class).collect();
            if class.method_names.is_none() || methods.iter().any(|method| self.selection.selects(method)) {
                chosen.insert(class.id.name);
            }
            examined.extend(methods);
        }
        if !chosen.is_empty() {
            let refused = helper.call(&Command::Retransform { names: chosen.into_iter().collect() })?;
            self.weaver().refused(refused);
        }
        Ok(examined)
    }

    fn unmatched_patterns(&self) -> Vec<&Pattern> {
        let matched: Vec<_> = self.weaver().matched().map(|method| method.qualified_name()).collect();
        self.selection
            .include
            .iter()
            .filter(|pattern| !matched.iter().any(|method| pattern.matches(method)))
            .collect()
    }

    fn unmatched(&self, classes: &[&str], methods: &[&str], when: &str) -> Vec<String> {
        let explain = |pattern: &Pattern| {
            let near = pattern.near(classes, methods);
            let hint = if near.is_empty() {
                String::new()
            } else {
                format!(" Did you mean '{}'?", near.join("' or '"))
            };
            format!("'{pattern}' matched nothing {when}.{hint}")
        };
        self.unmatched_patterns().into_iter().map(explain).collect()
    }

    /// How many methods have probes, and in how many classes; and how many were skipped.
    pub fn counts(&self) -> (usize, usize, usize) {
        let weaver = self.weaver();
        let classes: rustc_hash::FxHashSet<_> =
            weaver.woven().map(|method| (&method.class, &method.loader)).collect();
        let woven = weaver.woven().count();
        (woven, classes.len(), weaver.matched().count() - woven)
    }

    pub fn weaver(&self) -> MutexGuard<'_, Weaver> {
        lock(&self.weaver)
    }

    /// The last look at the JVM: which patterns never matched.
    pub fn conclude(&self, helper: &Helper) -> Vec<String> {
        let notes: Vec<_> = self.weaver().notes().collect();
        if self.unmatched_patterns().is_empty() {
            return notes;
        }
        let loaded: Vec<ClassId> = helper.call(&Command::ListClasses).unwrap_or_default();
        let classes: Vec<_> = loaded.iter().map(|class| class.name.as_str()).collect();
        let owners =
            classes.iter().filter(|class| self.selection.may_select_in(class)).map(|class| class.to_string());
        let described = helper.describe(owners).unwrap_or_default();
        let methods: Vec<_> = described.iter().flat_map(qualified_methods).collect();
        let methods: Vec<_> = methods.iter().map(String::as_str).collect();
        [self.unmatched(&classes, &methods, "in the whole run"), notes].concat()
    }

    /// Brings the lists of methods up to date.
    pub fn describe(&self, run: &mut Run) {
        let mut weaver = self.weaver();
        if std::mem::take(&mut weaver.has_changed) || run.woven.is_none() {
            (run.woven, run.skipped, run.dropped) =
                (Some(weaver.woven().count() as u32), weaver.skipped(), weaver.dropped());
        }
    }
}

fn qualified_methods(class: &Class) -> impl Iterator<Item = String> {
    class.method_names.iter().flatten().map(|name| format!("{}.{name}", class.id.name))
}
