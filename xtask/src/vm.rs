//! Runs the live tests on Debian's kernel under QEMU. The guest has no network, and only reads the host's files.

use anyhow::{Context, Result, ensure};
use jvmprobe_tests::{Jdk, Running, setup, target_folder, workspace};
use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};
use tempfile::TempDir;

/// The cloud kernel is smaller, but cannot mount the host's folders.
const KERNEL_PACKAGE: &str = "linux-image-amd64";
/// What mounting the host's folders takes, in the order of loading.
const MODULES: &str = "virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci netfs fscache 9pnet 9pnet_virtio 9p";
const PASSED: &str = "The tests ended with status 0";

pub fn run(filter: Option<String>) -> Result<()> {
    // The packaged binary, which a whole `cargo xtask test` has built already.
    crate::dist::run()?;
    let tests = crate::build_tests(&["--test", "live"])?.pop().context("no live tests")?;
    setup::package("qemu-system-x86", "/usr/bin/qemu-system-x86_64")?;
    setup::package("busybox-static", "/usr/share/doc/busybox-static")?;
    let (kernel, work) = (kernel()?, TempDir::new()?);

    let jdks = Jdk::VERSIONS.into_iter().map(Jdk::find).collect::<Result<Vec<_>>>()?;
    let mut folders =
        BTreeSet::from(["/usr".into(), "/etc".into(), workspace().into(), target_folder(), setup::cache()]);
    folders.extend(jdks.iter().map(|jdk| jdk.home.clone()));
    let is_outermost = |folder: &&PathBuf| !folder.ancestors().skip(1).any(|outer| folders.contains(outer));
    let folders: Vec<_> = folders.iter().filter(is_outermost).collect();

    let mut command = vec!["env".into(), format!("CARGO_TARGET_DIR={}", target_folder().display())];
    command.extend(jdks.iter().map(|jdk| format!("JAVA{}_HOME={}", jdk.version, jdk.home.display())));
    // The views need a browser and packages, and nothing of the kernel.
    command.extend([tests, "--color=never".into(), "--skip=views::".into()].into_iter().chain(filter));
    let archive = initramfs(work.path(), &kernel, &folders, &command)?;
    boot(&kernel, &archive, &folders)
}

fn shell(folder: &Path, script: &str) -> Result<()> {
    setup::run(Command::new("bash").args(["-ec", &format!("set -o pipefail; {script}")]).current_dir(folder))
}

/// A folder with `vmlinuz` and the modules. The package is only unpacked, so the host's kernel stays as it is.
fn kernel() -> Result<PathBuf> {
    let folder = setup::cache().join("kernel");
    if !folder.join("vmlinuz").exists() {
        eprintln!("Unpacking Debian's {KERNEL_PACKAGE} into {}.", folder.display());
        setup::run(setup::as_root("apt-get").args(["-qq", "update"]))?;
        fs::create_dir_all(&folder)?;
        let modules: Vec<_> = MODULES.split(' ').map(|name| format!("'*/{name}.ko'")).collect();
        let script = format!(
            "apt-get -qq download $(apt-cache depends {KERNEL_PACKAGE} | awk '/Depends: linux-image/ {{ print $2 }}')
             dpkg --fsys-tarfile *.deb | tar -x --transform 's,.*/,,' --wildcards '*/vmlinuz-*' {}
             rm *.deb
             mv vmlinuz-* vmlinuz",
            modules.join(" ")
        );
        shell(&folder, &script).context("cannot get the kernel; this needs Debian 12")?;
    }
    Ok(folder)
}

fn initramfs(work: &Path, kernel: &Path, folders: &[&PathBuf], command: &[String]) -> Result<PathBuf> {
    let root = work.join("root");
    for folder in ["busybox", "modules", "proc", "sys", "dev", "tmp", "mnt", "var/tmp"] {
        fs::create_dir_all(root.join(folder))?;
    }
    for folder in ["bin", "sbin", "lib", "lib64"] {
        symlink(format!("usr/{folder}"), root.join(folder))?;
    }
    fs::copy("/bin/busybox", root.join("busybox/busybox"))?;
    for tool in ["sh", "mount", "mkdir", "ip", "insmod", "uname", "poweroff"] {
        symlink("busybox", root.join("busybox").join(tool))?;
    }
    for (order, name) in MODULES.split(' ').enumerate() {
        fs::copy(kernel.join(format!("{name}.ko")), root.join(format!("modules/{order:02}.ko")))?;
    }
    fs::write(root.join("init"), include_str!("vm_init.sh"))?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    fs::write(
        root.join("folders"),
        folders.iter().map(|folder| format!("{}\n", folder.display())).collect::<String>(),
    )?;
    let quoted: Vec<_> = command.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
    fs::write(root.join("command"), quoted.join(" "))?;
    shell(&root, "find . | /bin/busybox cpio -o -H newc -R 0:0 > ../initramfs")?;
    Ok(work.join("initramfs"))
}

fn boot(kernel: &Path, archive: &Path, folders: &[&PathBuf]) -> Result<()> {
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(
        "-accel tcg -cpu max -smp 2 -m 4G -nodefaults -nic none -display none -serial stdio -no-reboot"
            .split(' '),
    )
    .args(["-append", "console=ttyS0 quiet no_timer_check panic=-1 mitigations=off", "-initrd"])
    .arg(archive)
    .arg("-kernel")
    .arg(kernel.join("vmlinuz"));
    for (number, folder) in folders.iter().enumerate() {
        let path = folder.display().to_string().replace(',', ",,");
        qemu.arg("-virtfs").arg(format!(
            "local,path={path},mount_tag=host{number},security_model=none,readonly=on,multidevs=remap"
        ));
    }
    let mut guest = Running::spawn(&mut qemu)?;
    while let Some(line) = guest.next_line()? {
        println!("{}", line.trim_end());
    }
    ensure!(guest.text().contains(PASSED), "the tests failed in the guest");
    ensure!(!guest.text().contains("running 0 tests"), "no test has that in its name");
    Ok(())
}
