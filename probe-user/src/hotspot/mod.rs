//! What a HotSpot JVM says about itself. Every difference between JDK versions lives here.

mod code;
mod flags;
pub mod intrinsics;
mod layout;
mod library;
mod locks;
mod metadata;
mod probes;
mod retransformation;
mod stream;
mod structs;
mod threads;
mod usdt;
#[cfg(test)]
mod walk_tests;

pub use code::Scope;
pub use flags::Flag;
pub use library::Site;
pub use metadata::{Lines, MethodName, class_label, decode};
pub use probes::{ARGUMENTS, Safepoints};
pub use threads::{ThreadDescription, decode_string};
pub use usdt::operands;

use crate::target::{Memory, Target};
use anyhow::{Context, Result, bail};
use library::Library;
use std::{cell::OnceCell, time::Duration};
use structs::Structs;

/// A process younger than this may simply not have become a JVM yet.
const START_UP: Duration = Duration::from_secs(5);

pub struct Jvm {
    pub library: Library,
    pub memory: Memory,
    structs: Structs,
    is_zgc: OnceCell<bool>,
}

impl Jvm {
    pub fn inspect(target: &Target) -> Result<Self> {
        let mappings = target.mappings()?;
        let is_libjvm = |path: &str| path.ends_with("/libjvm.so");
        let Some(mapping) =
            mappings.iter().find(|mapping| is_libjvm(&mapping.path) && mapping.file_offset == 0)
        else {
            let name = target.status()?.name;
            bail!("process {} ({name:?}) is not a HotSpot JVM; `jvmprobe list` shows the JVMs", target.pid);
        };
        let library = Library::new(target.open_mapped(mapping)?, mapping.addresses.start);
        let memory = target.memory()?;
        let structs = Structs::read(&library, &memory)
            .with_context(|| format!("process {} is not a HotSpot JVM that jvmprobe can read", target.pid))?;
        Ok(Self { library, memory, structs, is_zgc: OnceCell::new() })
    }

    /// Like [`Self::inspect`], but gives a JVM that has only just been started the time to come up.
    pub fn inspect_running(target: &Target) -> Result<Self> {
        loop {
            let jvm = Self::inspect(target);
            let may_become_one = target.status()?.name == "java" || jvm.is_ok();
            let is_ready = jvm.as_ref().is_ok_and(Self::is_started);
            if is_ready || !may_become_one || target.age()? > START_UP {
                return jvm;
            }
            if target.exits_within(Duration::from_millis(10)) {
                bail!("process {} has exited", target.pid);
            }
        }
    }

    /// The main thread is followed by the reference handler, the finalizer and the signal dispatcher.
    fn is_started(&self) -> bool {
        self.thread_count().is_none_or(|threads| threads > 4)
    }

    /// Without those of the collector.
    pub fn thread_count(&self) -> Option<u32> {
        self.memory.read(self.structs.address("Threads::_number_of_threads")?)
    }

    pub fn version(&self) -> Option<String> {
        // "OpenJDK 64-Bit Server VM (17.0.2+8) for linux-amd64 JRE (17.0.2+8), built on ..."
        let about = self
            .memory
            .string_at(self.structs.address("Abstract_VM_Version::_s_internal_vm_info_string")?)?;
        // Zulu puts its own version before the JDK's.
        Some(about.split_once("), built")?.0.rsplit_once('(')?.1.to_owned())
    }

    /// Why an agent cannot be loaded now, if the JVM's options say so.
    pub fn agent_obstacle(&self) -> Option<&'static str> {
        if self.is_on("DisableAttachMechanism") {
            Some("it was started with -XX:+DisableAttachMechanism")
        } else if self.flag("EnableDynamicAgentLoading").is_some_and(|flag| !flag.is_on) {
            Some("it was started with -XX:-EnableDynamicAgentLoading")
        } else {
            None
        }
    }

    /// JDK-8225690 added this to 14, and to updates of 8 and 11. For a stripped JVM, modules stand in.
    pub fn reopens_attach_socket(&self) -> bool {
        self.library.defines("_ZN14AttachListener17check_socket_fileEv").unwrap_or_else(|| self.has_modules())
    }

    fn has_modules(&self) -> bool {
        self.exports("JVM_DefineModule")
    }

    fn exports(&self, function: &str) -> bool {
        self.library.exports(function).is_ok_and(|found| !found.is_empty())
    }

    /// JDK 11 brought the sampler of JVMTI, and 8 is the only older one that is supported.
    pub fn has_allocation_sampler(&self) -> bool {
        self.has_modules()
    }

    pub fn has_method_probes_on(&self) -> bool {
        self.is_on("DTraceMethodProbes") || self.is_on("ExtendedDTraceProbes")
    }

    fn static_pointer(&self, name: &str) -> Option<u64> {
        self.memory.pointer(self.structs.address(name)?)
    }

    /// A field of the structure at `base`, under whichever of its names this JVM uses.
    fn field<T: zerocopy::FromBytes + zerocopy::IntoBytes>(&self, base: u64, names: &[&str]) -> Option<T> {
        self.memory.read(base.wrapping_add(self.structs.offset(names)?))
    }

    fn pointer(&self, base: u64, names: &[&str]) -> Option<u64> {
        self.field(base, names).filter(|&pointer| pointer != 0)
    }

    /// An integer field whose width varies between versions.
    fn integer(&self, base: u64, name: &str) -> Option<i64> {
        match self.structs.width(name)? {
            1 => self.field::<u8>(base, &[name]).map(i64::from),
            2 => self.field::<u16>(base, &[name]).map(i64::from),
            4 => self.field::<i32>(base, &[name]).map(i64::from),
            _ => self.field(base, &[name]),
        }
    }
}

/// The names of JDK internals that the generated probe class uses.
pub struct Internals {
    pub unsafe_class: &'static str,
    pub force_inline: &'static str,
    pub dont_inline: &'static str,
    /// Keeps a method out of stack traces. The JVM ignores the name that it does not know.
    pub hidden: [&'static str; 2],
}

impl Jvm {
    pub fn internals(&self) -> Internals {
        let hidden = ["Ljdk/internal/vm/annotation/Hidden;", "Ljava/lang/invoke/LambdaForm$Hidden;"];
        if self.has_modules() {
            Internals {
                unsafe_class: "jdk/internal/misc/Unsafe",
                force_inline: "Ljdk/internal/vm/annotation/ForceInline;",
                dont_inline: "Ljdk/internal/vm/annotation/DontInline;",
                hidden,
            }
        } else {
            Internals {
                unsafe_class: "sun/misc/Unsafe",
                force_inline: "Ljava/lang/invoke/ForceInline;",
                dont_inline: "Ljava/lang/invoke/DontInline;",
                hidden,
            }
        }
    }
}
