//! Java threads and their names, read from the heap with nothing loaded into the JVM.

use super::Jvm;
use std::iter::successors;

const MAX_THREADS: u64 = 1 << 20;
const MAX_NAME_LENGTH: u32 = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct ThreadDescription {
    pub name: String,
    pub group: Option<String>,
    pub daemon: bool,
    /// ZGC mends references to an object that it has moved only later, and meanwhile reuses the old place.
    pub may_be_stale: bool,
}

/// How objects are laid out, and where the fields of interest lie.
pub struct Heap {
    /// The base and shift of compressed references.
    compression: Option<(u64, u32)>,
    array_length: u64,
    is_zgc: bool,
    name: u64,
    native_thread: u64,
    /// From JDK 19, the next two are in an object of their own.
    holder: Option<u64>,
    daemon: u64,
    group: u64,
    group_name: u64,
    characters: u64,
    /// From JDK 9.
    coder: Option<u64>,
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
        let narrow = |field: &str| {
            let owners = ["CompressedOops::", "CompressedOops::_narrow_oop.", "Universe::_narrow_oop."];
            owners.iter().find_map(|owner| self.structs.address(&format!("{owner}{field}")))
        };
        let compression = match self.is_on("UseCompressedOops") {
            true => Some((self.memory.read(narrow("_base")?)?, self.memory.read(narrow("_shift")?)?)),
            false => None,
        };
        let has_wide_classes = self.flag("UseCompressedClassPointers").is_some_and(|flag| !flag.is_on);
        Some(Heap {
            compression,
            is_zgc: self.is_on("UseZGC"),
            array_length: if self.is_on("UseCompactObjectHeaders") {
                8
            } else if has_wide_classes {
                16
            } else {
                12
            },
            name: *thread.get("name")?,
            native_thread: *thread.get("eetop")?,
            holder: thread.get("holder").copied(),
            daemon: *holder.as_ref().unwrap_or(&thread).get("daemon")?,
            group: *holder.as_ref().unwrap_or(&thread).get("group")?,
            group_name: *fields("ThreadGroup")?.get("name")?,
            characters: *string.get("value")?,
            coder: string.get("coder").copied(),
        })
    }

    /// `None` if it is no Java thread, has ended, or is being moved by the collector.
    pub fn describe_thread(&self, heap: &Heap, java_thread: u64) -> Option<ThreadDescription> {
        let root = self.pointer(java_thread, &["JavaThread::_threadObj"])?;
        let is_handle = self.structs.type_of("JavaThread::_threadObj") == Some("OopHandle");
        let thread = uncolored(if is_handle { self.memory.pointer(root)? } else { root });
        if self.memory.read(thread.wrapping_add(heap.native_thread)) != Some(java_thread) {
            return None;
        }
        let holder = heap.holder.map_or(Some(thread), |holder| self.reference(heap, thread, holder))?;
        let group = self
            .reference(heap, holder, heap.group)
            .and_then(|group| self.string(heap, group, heap.group_name));
        let daemon = self.memory.read::<u8>(holder.wrapping_add(heap.daemon))? != 0;
        Some(ThreadDescription {
            name: self.string(heap, thread, heap.name)?,
            group,
            daemon,
            may_be_stale: heap.is_zgc,
        })
    }

    fn reference(&self, heap: &Heap, object: u64, field: u64) -> Option<u64> {
        let address = object.wrapping_add(field);
        match heap.compression {
            Some((base, shift)) => {
                let narrow = self.memory.read::<u32>(address).filter(|&narrow| narrow != 0)?;
                Some(base.wrapping_add(u64::from(narrow).wrapping_shl(shift)))
            }
            None => self.memory.pointer(address).map(uncolored),
        }
    }

    fn string(&self, heap: &Heap, object: u64, field: u64) -> Option<String> {
        let string = self.reference(heap, object, field)?;
        let array = self.reference(heap, string, heap.characters)?;
        let length = self
            .memory
            .read::<u32>(array.wrapping_add(heap.array_length))
            .filter(|&length| length <= MAX_NAME_LENGTH)?;
        let mut start = array.wrapping_add(heap.array_length + 4);
        // With wide class pointers, JDKs before 23 align the elements, and leave zeros before them.
        if heap.array_length == 16 && self.memory.read::<u32>(start)? == 0 {
            start = start.wrapping_add(4);
        }
        let (bytes, is_latin1) = match heap.coder {
            Some(coder) => {
                (length, self.memory.read::<u8>(string.wrapping_add(coder)).filter(|&coder| coder < 2)? == 0)
            }
            None => (2 * length, false),
        };
        let bytes = self.memory.bytes(start, bytes as usize)?;
        if is_latin1 {
            return Some(bytes.into_iter().map(char::from).collect());
        }
        Some(String::from_utf16_lossy(
            &bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect::<Vec<_>>(),
        ))
    }
}

/// Generational ZGC keeps an address above 16 bits of color, shifted by as much as one of those bits says.
fn uncolored(reference: u64) -> u64 {
    if reference >> 47 == 0 {
        reference
    } else {
        reference >> (13 + (reference >> 12).trailing_zeros().min(3))
    }
}
