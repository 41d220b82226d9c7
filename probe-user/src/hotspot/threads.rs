//! Java threads and their names, read from the heap with nothing loaded into the JVM.

use super::Jvm;
use probe_common::{
    heap::{Heap, Span, class_form},
    walk::Memory,
};
use rustc_hash::FxHashMap;
use std::iter::successors;

const MAX_THREADS: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct ThreadDescription {
    pub name: String,
    pub group: Option<String>,
    pub daemon: bool,
    /// ZGC mends references to an object that it has moved only later, and meanwhile reuses the old place.
    pub may_be_stale: bool,
}

impl Jvm {
    /// The addresses of all `JavaThread`s.
    pub fn java_threads(&self) -> impl Iterator<Item = u64> {
        let listed = self.static_pointer("ThreadsSMRSupport::_java_thread_list").and_then(|list| {
            let count: u32 = self.field(list, &["ThreadsList::_length"])?;
            Some(self.memory.pointers(self.pointer(list, &["ThreadsList::_threads"])?, count.into()))
        });
        let first = self.static_pointer("Threads::_thread_list").filter(|_| listed.is_none());
        let linked = successors(first, |&thread| self.pointer(thread, &["JavaThread::_next"]));
        listed.into_iter().flatten().chain(linked).take(MAX_THREADS as usize)
    }

    pub(super) fn os_thread(&self, java_thread: u64) -> Option<u64> {
        self.pointer(java_thread, &["JavaThread::_osthread", "Thread::_osthread"])
    }

    /// As the JVM's pid namespace numbers it.
    pub fn tid_of(&self, java_thread: u64) -> Option<u32> {
        self.field(self.os_thread(java_thread)?, &["OSThread::_thread_id"])
    }

    /// `None` until the JVM has loaded its first classes.
    pub fn heap(&self) -> Option<Heap> {
        let fields = |class: &str| {
            self.fields_of(
                self.memory.pointer(self.structs.address_containing(&format!("::{class}_klass_knum"))?)?,
            )
        };
        let (thread, string, holder) = (fields("Thread")?, fields("String")?, fields("Thread_FieldHolder"));
        let offset = |names: &[&str]| self.structs.offset(names).map(|offset| offset as u32);
        let of = |class: &FxHashMap<String, u64>, name: &str| class.get(name).map(|&offset| offset as u32);
        let of_thread = |field: &str| offset(&[&format!("JavaThread::{field}"), &format!("Thread::{field}")]);
        let compression = |class: &str, old: &str| {
            let owners = [format!("{class}::"), format!("{class}::{old}."), format!("Universe::{old}.")];
            let address =
                |field| owners.iter().find_map(|owner| self.structs.address(&format!("{owner}{field}")));
            Some((self.memory.read(address("_base")?)?, self.memory.read(address("_shift")?)?))
        };
        let (reference_base, reference_shift) = compression("CompressedOops", "_narrow_oop")?;
        let (class_base, class_shift) = compression("CompressedKlassPointers", "_narrow_klass")?;
        let (class_form, array_length) = match self.flag("UseCompressedClassPointers") {
            _ if self.is_on("UseCompactObjectHeaders") => (class_form::COMPACT, 8),
            Some(flag) if !flag.is_on => (class_form::WIDE, 16),
            _ => (class_form::NARROW, 12),
        };
        let pending_monitor = of_thread("_current_pending_monitor")?;
        let tlab = ["_start", "_top"].map(|field| offset(&[&format!("ThreadLocalAllocBuffer::{field}")]));
        if of_thread("_current_waiting_monitor")? != pending_monitor + 16 || tlab != [0, 8].map(Some) {
            return None;
        }
        Some(Heap {
            reference_base,
            class_base,
            reference_shift,
            class_shift,
            has_narrow_references: self.is_on("UseCompressedOops").into(),
            class_form,
            has_handles: (self.structs.type_of("JavaThread::_threadObj") == Some("OopHandle")).into(),
            object_alignment: self.memory.read(self.flag("ObjectAlignmentInBytes")?.address)?,
            array_length,
            thread_object: offset(&["JavaThread::_threadObj"])?,
            pending_monitor,
            allocated_bytes: of_thread("_allocated_bytes")?,
            tlab: of_thread("_tlab")?,
            monitor_object: offset(&["ObjectMonitor::_object"])?,
            class_name: offset(&["Klass::_name"])?,
            primary_supers: offset(&["Klass::_primary_supers[0]"])?,
            layout_helper: offset(&["Klass::_layout_helper"])?,
            symbol_length: offset(&["Symbol::_length"])?,
            symbol_body: offset(&["Symbol::_body"])?,
            name: of(&thread, "name")?,
            native_thread: of(&thread, "eetop")?,
            park_blocker: of(&thread, "parkBlocker")?,
            holder: of(&thread, "holder").unwrap_or(0),
            daemon: of(holder.as_ref().unwrap_or(&thread), "daemon")?,
            group: of(holder.as_ref().unwrap_or(&thread), "group")?,
            group_name: of(&fields("ThreadGroup")?, "name")?,
            characters: of(&string, "value")?,
            coder: of(&string, "coder").unwrap_or(0),
        })
    }

    /// `None` if it is no Java thread, has ended, or is being moved by the collector.
    pub fn describe_thread(&self, heap: &Heap, java_thread: u64) -> Option<ThreadDescription> {
        let memory = &self.memory;
        let string = |object, field| {
            let (span, is_wide) = heap.string(memory, object, field)?;
            Some(decode_string(&self.bytes(span)?, is_wide))
        };
        let thread = heap.thread_object(memory, java_thread)?;
        let settings = heap.settings(memory, thread)?;
        Some(ThreadDescription {
            name: string(thread, heap.name)?,
            group: heap
                .reference(memory, settings, heap.group)
                .and_then(|group| string(group, heap.group_name)),
            daemon: memory.field::<u8>(settings, heap.daemon)? != 0,
            may_be_stale: self.moves_objects_lazily(),
        })
    }

    pub fn moves_objects_lazily(&self) -> bool {
        *self.is_zgc.get_or_init(|| self.is_on("UseZGC"))
    }

    pub fn bytes(&self, span: Span) -> Option<Vec<u8>> {
        self.memory.bytes(span.address(), span.length().into())
    }
}

/// The content of a `String`: UTF-16 or Latin-1.
pub fn decode_string(bytes: &[u8], is_wide: bool) -> String {
    if !is_wide {
        return bytes.iter().copied().map(char::from).collect();
    }
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect::<Vec<_>>())
}
