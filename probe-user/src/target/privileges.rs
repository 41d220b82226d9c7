//! The capabilities that stand in for root.

use anyhow::{Result, bail};
use rustix::thread::{CapabilitySet, capabilities};

/// For the kernel programs, and to open the files that a JVM has mapped. `SYS_ADMIN` includes them all.
const TO_TRACE: CapabilitySet =
    CapabilitySet::BPF.union(CapabilitySet::PERFMON).union(CapabilitySet::CHECKPOINT_RESTORE);
pub(super) const TO_READ_OTHERS: CapabilitySet =
    CapabilitySet::SYS_PTRACE.union(CapabilitySet::DAC_READ_SEARCH);
pub(super) const TO_ACT_AS_OTHERS: CapabilitySet = CapabilitySet::SETUID.union(CapabilitySet::SETGID);

pub fn require_privileges() -> Result<()> {
    require(CapabilitySet::SYS_ADMIN, "").or_else(|_| require(TO_TRACE, "loading eBPF programs"))
}

pub(super) fn require(needed: CapabilitySet, purpose: &str) -> Result<()> {
    let missing = needed - capabilities(None)?.effective;
    if !missing.is_empty() {
        let names: Vec<_> = missing.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
        bail!("{purpose} needs root; run the same command with sudo, or add {}", names.join(", "));
    }
    Ok(())
}
