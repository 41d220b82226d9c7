//! Names the frames of a walked stack, and expands the methods that are inlined in them.

use super::native::Natives;
use crate::{
    hotspot::{Jvm, Lines, MethodName, Scope},
    model::{Kind, Method},
    target::Target,
};
use probe_common::walk::{CONST_METHOD_BYTES, Frame, Layout, kind};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;

/// When a cache has this many entries, it starts again.
const MAX_CACHED: usize = 100_000;
/// Bounds our memory against a JVM that makes up names without end.
const MAX_NAME_BYTES: usize = 64 << 20;
const MAX_COMPILATIONS: usize = 1000;
const RECORD_BYTES: usize = 400;

/// An index into the methods that have been seen in stacks.
pub type Seen = u32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Named {
    pub method: Seen,
    pub line: Option<u32>,
}

struct JavaMethod {
    method: Seen,
    lines: Lines,
}

pub struct Frames {
    methods: Vec<Method>,
    /// By the method and, for Java, its class loader.
    ids: FxHashMap<(Method, u64), Seen>,
    loaders: FxHashMap<MethodName, Vec<Seen>>,
    name_bytes: usize,
    /// A frame holds a check of its code's identity, so what it once meant it always means.
    frames: FxHashMap<Frame, Rc<[Named]>>,
    /// By a `Method*` and its check.
    java: FxHashMap<(u64, u32), Rc<JavaMethod>>,
    /// By a `Method*` and the compile id of code that keeps it alive.
    inlined: FxHashMap<(u64, u32), Rc<JavaMethod>>,
    natives: Natives,
    /// The first that were seen, by address and compile id.
    compilations: FxHashSet<(u64, u32)>,
    /// Stands for code that was freed before it could be named.
    pub gone: Seen,
}

fn remember<K: std::hash::Hash + Eq, V: Clone>(cache: &mut FxHashMap<K, V>, key: K, value: V) -> V {
    if cache.len() == MAX_CACHED {
        cache.clear();
    }
    cache.entry(key).or_insert(value).clone()
}

impl Default for Frames {
    fn default() -> Self {
        let (methods, ids, loaders, frames, java, inlined) = Default::default();
        let mut this = Self {
            methods,
            ids,
            loaders,
            frames,
            java,
            inlined,
            name_bytes: 0,
            natives: Natives::new(),
            compilations: FxHashSet::default(),
            gone: 0,
        };
        this.gone = this.marker("[code that was freed before it could be named]");
        this
    }
}

impl Frames {
    pub fn method(&self, seen: Seen) -> &Method {
        &self.methods[seen as usize]
    }

    pub fn get(&self, seen: Seen) -> Option<&Method> {
        self.methods.get(seen as usize)
    }

    pub fn marker(&mut self, name: &str) -> Seen {
        self.intern(Method { kind: Kind::Marker, name: name.into(), ..Method::default() }, 0)
    }

    /// Outermost first. `frames` are innermost first.
    pub fn name(&mut self, target: &Target, jvm: &Jvm, layout: &Layout, frames: &[Frame]) -> Vec<Named> {
        let mut stack = Vec::with_capacity(frames.len() * 2);
        for frame in frames.iter().rev() {
            let named = self.frames.get(frame).cloned().or_else(|| {
                let named = self.expand(target, jvm, layout, *frame)?;
                Some(remember(&mut self.frames, *frame, named.into()))
            });
            match named {
                Some(named) => stack.extend(&*named),
                None if frame.kind() == kind::NATIVE => {}
                None => stack.push(Named { method: self.gone, line: None }),
            }
        }
        stack
    }

    fn expand(&mut self, target: &Target, jvm: &Jvm, layout: &Layout, frame: Frame) -> Option<Vec<Named>> {
        let other = match frame.kind() {
            kind::INTERPRETED => {
                let java = self.java_method(jvm, layout, frame.address, frame.check)?;
                return Some(vec![Named { method: java.method, line: java.lines.at(frame.offset()) }]);
            }
            kind::COMPILED => {
                if self.compilations.len() < MAX_COMPILATIONS {
                    self.compilations.insert((frame.address, frame.check));
                }
                return self.compiled(jvm, layout, frame, jvm.scopes_at(frame.address, frame.offset())?);
            }
            kind::KERNEL => self.natives.in_kernel(frame.address),
            kind::NATIVE => self.natives.in_library(target, frame.address)?,
            _ if jvm.is_return_barrier(frame.address.wrapping_add(frame.offset().into())) => Method {
                kind: Kind::Marker,
                name: "[frames of a virtual thread that are still on the heap]".into(),
                ..Method::default()
            },
            _ => Method {
                kind: Kind::Stub,
                class: "stub".into(),
                name: jvm.stub_name(frame.address, frame.check)?,
                ..Method::default()
            },
        };
        Some(vec![Named { method: self.intern(other, 0), line: None }])
    }

    /// A compiled frame that is letting go of a monitor.
    pub fn unlocking(&mut self, jvm: &Jvm, layout: &Layout, frame: Frame) -> Vec<Named> {
        let named = jvm
            .scopes_at_unlock(frame.address, frame.offset())
            .and_then(|scopes| self.compiled(jvm, layout, frame, scopes));
        named.unwrap_or(vec![Named { method: self.gone, line: None }])
    }

    /// The methods that are inlined anywhere in the compiled code that was seen.
    pub fn inlined_methods(&self, jvm: &Jvm) -> FxHashSet<MethodName> {
        let live = self.compilations.iter().filter(|&&(nmethod, id)| jvm.holds(nmethod, id));
        let chains = live.flat_map(|&(nmethod, _)| jvm.all_scopes(nmethod));
        let methods: FxHashSet<_> =
            chains.flat_map(|chain| chain.into_iter().skip(1)).map(|scope| scope.method).collect();
        methods.into_iter().filter_map(|method| Some(jvm.method_at(method)?.name)).collect()
    }

    fn compiled(
        &mut self,
        jvm: &Jvm,
        layout: &Layout,
        frame: Frame,
        scopes: Vec<Scope>,
    ) -> Option<Vec<Named>> {
        let (mut named, mut found) = (Vec::new(), Vec::new());
        for scope in scopes {
            let key = (scope.method, frame.check);
            let java = self.inlined.get(&key).cloned().or_else(|| {
                let check = layout.identify(&jvm.memory, scope.method, &mut [0; CONST_METHOD_BYTES])?.check;
                self.java_method(jvm, layout, scope.method, check)
                    .inspect(|java| found.push((key, Rc::clone(java))))
            })?;
            named.push(Named { method: java.method, line: java.lines.at(scope.bytecode_index.unwrap_or(0)) });
        }
        if !jvm.holds(frame.address, frame.check) {
            return None;
        }
        for (key, java) in found {
            remember(&mut self.inlined, key, java);
        }
        Some(named)
    }

    fn java_method(
        &mut self,
        jvm: &Jvm,
        layout: &Layout,
        address: u64,
        check: u32,
    ) -> Option<Rc<JavaMethod>> {
        if let Some(known) = self.java.get(&(address, check)) {
            return Some(Rc::clone(known));
        }
        let found = jvm.method_at(address)?;
        if layout.identify(&jvm.memory.uncached(), address, &mut [0; CONST_METHOD_BYTES])?.check != check {
            return None;
        }
        let MethodName { class, name, descriptor } = found.name.clone();
        let loader = (found.loader == 0).then(|| probe_common::protocol::BOOT_LOADER.into());
        let method = Method {
            class,
            name,
            descriptor,
            loader,
            source_file: found.source_file,
            line: found.lines.first(),
            ..Method::default()
        };
        let count = self.methods.len();
        let method = self.intern(method, found.loader);
        if self.methods.len() > count {
            self.number_loaders(found.name, method);
        }
        Some(remember(&mut self.java, (address, check), Rc::new(JavaMethod { method, lines: found.lines })))
    }

    /// A loader's name is on the heap. A number is enough to tell its classes from their namesakes.
    fn number_loaders(&mut self, name: MethodName, method: Seen) {
        let namesakes = self.loaders.entry(name).or_default();
        namesakes.push(method);
        if let [first, .., last] = namesakes[..] {
            for (method, number) in [(first, 1), (last, namesakes.len())] {
                self.methods[method as usize].loader.get_or_insert(format!("loader#{number}"));
            }
        }
    }

    fn intern(&mut self, method: Method, loader: u64) -> Seen {
        let key = (method, loader);
        if let Some(&seen) = self.ids.get(&key) {
            return seen;
        }
        let Method { class, name, descriptor, source_file, .. } = &key.0;
        self.name_bytes += RECORD_BYTES
            + class.len()
            + name.len()
            + descriptor.len()
            + source_file.as_ref().map_or(0, String::len);
        if self.name_bytes > MAX_NAME_BYTES {
            return self.gone;
        }
        self.methods.push(key.0.clone());
        *self.ids.entry(key).or_insert(self.methods.len() as Seen - 1)
    }
}
