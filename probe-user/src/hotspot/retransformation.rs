//! What retransformation does to compiled code, and how long it stops the JVM.
//!
//! The JIT notes which methods it has inlined only once an agent may retransform. Until all code has such
//! notes, `VM_RedefineClasses::flush_dependent_code` must discard all of it.

use super::Jvm;

const ALL_NOTED: &str = "_ZN11JvmtiExport30_all_dependencies_are_recordedE";

impl Jvm {
    /// How many classes to change at one safepoint. Before JDK 13 (JDK-8078725, JDK-8139551), HotSpot goes through
    /// all classes and all compiled code once for each of them. Records came soon after, and show in a stripped JVM.
    pub fn classes_per_pause(&self) -> usize {
        if self.exports("JVM_IsRecord") { usize::MAX } else { 4 }
    }

    /// Whether the next retransformation discards all compiled code. `None` if a stripped JVM does not tell.
    pub fn will_discard_code(&self) -> Option<bool> {
        if self.is_on("AlwaysRecordEvolDependencies") {
            return Some(false);
        }
        let (_, address) = self.library.symbols(|name| name.starts_with(ALL_NOTED.as_bytes()))?.pop()?;
        Some(self.memory.read::<u8>(address)? == 0)
    }

    pub fn discard_warning(&self) -> Option<String> {
        let verb = match self.will_discard_code() {
            Some(false) => return None,
            Some(true) => "will",
            None => "may",
        };
        Some(format!(
            "once a class matches, this JVM {verb} discard all its compiled code, and run slowly until it has compiled \
             it again. That happens once. A JVM avoids it if started with -agentpath:FILE, after `jvmprobe agent FILE`."
        ))
    }
}
