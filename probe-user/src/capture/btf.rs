//! Finds fields of the running kernel's `task_struct`, since Rust has no CO-RE relocations.

use anyhow::{Context, Result};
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
    let task = btf.resolve_types_by_name("task_struct")?.into_iter().find_map(|found| match found {
        Type::Struct(task) => Some(task),
        _ => None,
    });
    let offset = |path: &[&str]| {
        task.as_ref().and_then(|task| find(&btf, task, path)).with_context(|| {
            format!("this kernel's task_struct has no {}; jvmprobe needs Linux 5.17 or later", path.join("."))
        })
    };
    Ok(TaskOffsets {
        pid: offset(&["pid"])?,
        tgid: offset(&["tgid"])?,
        state: offset(&["__state"])?,
        runtime: offset(&["se", "sum_exec_runtime"])?,
        tls: offset(&["thread", "fsbase"])?,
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
