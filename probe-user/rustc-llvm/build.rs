use std::{env, error::Error, fs, os::unix::fs::symlink, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=build.rs");
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    let libraries = PathBuf::from(String::from_utf8(sysroot)?.trim()).join("lib");
    let llvm = fs::read_dir(&libraries)?
        .flatten()
        .find(|entry| entry.file_name().to_string_lossy().starts_with("libLLVM.so."))
        .ok_or_else(|| {
            format!("{} holds no libLLVM.so.*; build with a toolchain from rustup", libraries.display())
        })?;

    // Cargo gives build scripts a library path only to folders inside target/, so link from there.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for name in [llvm.file_name(), "libLLVM.so".into()] {
        let link = out.join(name);
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        symlink(llvm.path(), link)?;
    }
    println!("cargo:rustc-link-search=native={}", out.display());
    println!("cargo:rustc-link-lib=dylib=LLVM");
    Ok(())
}
