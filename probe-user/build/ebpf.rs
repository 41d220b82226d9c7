//! Turns host LLVM IR into an eBPF object, so that the build needs no nightly Rust and no `rust-src`.

use anyhow::{Context, Result, bail, ensure};
use bpf_linker::{Cpu, Linker, LinkerInput, LinkerOptions, OptLevel, OutputType};
use object::{Object, ObjectSymbol};
use rustc_llvm as _;
use std::{fs, path::Path};

/// Optimization is left to the linker, which knows the real target.
pub const RUSTC_FLAGS: &[&str] =
    &["-Cno-vectorize-loops", "-Cno-vectorize-slp", "-Cno-prepopulate-passes", "-Crelocation-model=static"];

const HOST_ATTRIBUTES: [&str; 4] = ["\"target-", "\"probe-stack", "uwtable", "nonlazybind"];

pub fn link(host_ir: &str, object: &Path) -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let ir: String = declare_log_map(host_ir)?.lines().map(|line| retarget(line) + "\n").collect();
    let exports: Vec<_> = ir.lines().filter_map(exported_name).collect();
    let optimized = object.with_extension("ll");
    run_linker(&ir, &exports, OptLevel::Aggressive, OutputType::LlvmAssembly, &optimized)?;
    let defined: String =
        fs::read_to_string(&optimized)?.lines().map(|line| define_values(line) + "\n").collect();
    run_linker(&defined, &exports, OptLevel::No, OutputType::Object, object)?;
    reject_unloadable(&fs::read(object)?)
}

fn run_linker(ir: &str, exports: &[&str], optimize: OptLevel, form: OutputType, output: &Path) -> Result<()> {
    let linker = Linker::new(LinkerOptions {
        target: Some(c"bpfel".into()),
        cpu: Cpu::V3,
        // Otherwise an unaligned field is read a byte at a time, and the bytes fill the 512 bytes of stack.
        cpu_features: c"+allows-misaligned-mem-access".into(),
        optimize,
        unroll_loops: false,
        ignore_inline_never: false,
        llvm_args: vec![],
        disable_expand_memcpy_in_order: false,
        disable_memory_builtins: false,
        btf: true,
        allow_bpf_trap: false,
    });
    linker.link_to_file(
        [LinkerInput::new_from_buffer("probes", ir.as_bytes())],
        output,
        form,
        exports.iter().copied(),
    )?;
    ensure!(!linker.has_errors(), "LLVM could not compile the kernel programs; its log is above");
    Ok(())
}

/// The payload of a `None` is undefined, and LLVM may copy it from a register that the verifier forbids to read.
fn define_values(line: &str) -> String {
    if !line.contains(" = phi ") {
        return line.into();
    }
    line.replace("[ undef,", "[ zeroinitializer,").replace("[ poison,", "[ zeroinitializer,")
}

/// aya-log marks its ring buffer as a map only when it is compiled for the eBPF target.
fn declare_log_map(ir: &str) -> Result<String> {
    let definition = ir
        .lines()
        .find(|line| line.starts_with('@') && line.contains("8AYA_LOGS"))
        .context("aya-log's ring buffer is not in the IR")?;
    let symbol = definition.split(' ').next().unwrap_or_default();
    let as_map = definition.replace(" internal ", " ").replace(", align ", ", section \"maps\", align ");
    Ok(ir.replace(definition, &as_map).replace(symbol, "@AYA_LOGS"))
}

fn retarget(line: &str) -> String {
    if line.starts_with("target triple") {
        r#"target triple = "bpfel""#.into()
    } else if line.starts_with("target datalayout") {
        r#"target datalayout = "e-m:e-p:64:64-i64:64-i128:128-n32:64-S128""#.into()
    } else if line.starts_with("attributes #") {
        let portable = |word: &&str| !HOST_ATTRIBUTES.iter().any(|host| word.starts_with(host));
        line.split(' ').filter(portable).collect::<Vec<_>>().join(" ").replace("{ }", "{ nounwind }")
    } else {
        line.into()
    }
}

/// Programs, maps and globals: what the loader looks up by name.
fn exported_name(line: &str) -> Option<&str> {
    let is_program = line.starts_with("define ") && line.contains(" section \"");
    let is_local = line.contains(" internal ") || line.contains(" private ");
    if is_local || !(is_program || line.starts_with('@')) {
        return None;
    }
    line.split_once('@')?.1.split([' ', '(']).next()
}

fn reject_unloadable(object: &[u8]) -> Result<()> {
    for symbol in object::File::parse(object)?.symbols() {
        match symbol.name()? {
            name if name.contains("panic") || name.contains("rust_begin_unwind") => {
                bail!("a kernel program can panic ({name}); use `get` and wrapping arithmetic")
            }
            name if symbol.is_undefined() && !name.is_empty() => {
                bail!("a kernel program calls {name}, which eBPF does not have")
            }
            _ => {}
        }
    }
    Ok(())
}
