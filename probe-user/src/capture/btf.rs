//! Finds fields of the running kernel's `task_struct`, since Rust has no CO-RE relocations.

use anyhow::{Context, Result, ensure};
use btf_rs::{Backend, Btf, Struct, Type};
use probe_common::kernel::TaskOffsets;

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";

pub fn task_offsets() -> Result<TaskOffsets> {
    // Mapping is several times faster, but only recent kernels allow it.
    let btf = Btf::from_file_with_backend(KERNEL_TYPES, Backend::Mmap)
        .or_else(|_| Btf::from_file(KERNEL_TYPES))
        .with_context(|| {
            format!("cannot read {KERNEL_TYPES}; jvmprobe needs a kernel with CONFIG_DEBUG_INFO_BTF")
        })?;
    let offset = |owner: &str, path: &[&str]| {
        let found = btf.resolve_types_by_name(owner)?.into_iter().find_map(|found| match found {
            Type::Struct(owner) => find(&btf, &owner, path),
            _ => None,
        });
        found.with_context(|| {
            format!("this kernel's {owner} has no {}; jvmprobe needs Linux 5.17 or later", path.join("."))
        })
    };
    let task = |path: &[&str]| offset("task_struct", path);
    let pid = task(&["pid"])?;
    ensure!(
        task(&["tgid"])? == pid + 4,
        "this kernel's task_struct is in random order, which jvmprobe cannot read"
    );
    Ok(TaskOffsets {
        pid,
        state: task(&["__state"])?,
        runtime: task(&["se", "sum_exec_runtime"])?,
        tls: task(&["thread", "fsbase"])?,
        ids: task(&["thread_pid"])?,
        level: offset("pid", &["level"])?,
        numbers: offset("pid", &["numbers"])?,
        padding: 0,
    })
}

/// Looks inside unnamed members too.
fn find(btf: &Btf, structure: &Struct, path: &[&str]) -> Option<u32> {
    let Some((first, rest)) = path.split_first() else { return Some(0) };
    structure.members.iter().find_map(|member| {
        let below = match btf.resolve_name(member).unwrap_or_default().as_str() {
            "" => path,
            name if name == *first => rest,
            _ => return None,
        };
        let inner = match btf.resolve_chained_type(member).ok()? {
            _ if below.is_empty() => 0,
            Type::Struct(inner) | Type::Union(inner) => find(btf, &inner, below)?,
            _ => return None,
        };
        Some(member.bit_offset() / 8 + inner)
    })
}
