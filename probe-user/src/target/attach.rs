//! Loads the helper into a running JVM, by HotSpot's attach protocol.
//!
//! The protocol is defined by `src/hotspot/os/posix/attachListener_posix.cpp` in the JDK. Everything here
//! that touches the JVM's files runs as the JVM's user, inside its root.

use super::{Target, c_library, privileges};
use anyhow::{Context, Result, anyhow, bail, ensure};
use procfs::process::{FDInfo, FDTarget, Status};
use rustix::{
    fs::{self, Access, AtFlags, Mode, OFlags, ResolveFlags, StatVfsMountFlags},
    net::sockopt::socket_peercred,
    process::{Gid, Signal, Uid, getegid, geteuid, pidfd_send_signal},
    thread::{
        CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_groups, set_thread_res_gid,
        set_thread_res_uid,
    },
};
use std::{
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    time::{Duration, Instant},
};

/// Where the helper may be put, best first.
const FOLDERS: [&str; 3] = ["/tmp", "/dev/shm", "/var/tmp"];
const TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(2);
const MAX_REPLY: u64 = 4096;
/// Starts the name of every file of ours.
const PREFIX: &str = ".jvmprobe-";
/// A file of ours that is older than this was left by a run that was killed while it attached.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
const MAX_SWEPT: usize = 10_000;
/// The name of the helper's thread, in every version of jvmprobe.
const HELPER_THREAD: &str = "jvmprobe";
/// Time for a run that has just ended to restore its classes.
const HANDOVER: Duration = Duration::from_secs(2);

/// Fails as [`load_helper`] would, as far as that shows without touching the JVM.
pub fn check(target: &Target, library: &[u8], reopens_socket: impl FnOnce() -> bool) -> Result<()> {
    let attach = Attach::prepare(target, library, reopens_socket)?;
    as_user(&target.status()?, || {
        let tmp = attach.tmp()?;
        if attach.socket(&tmp).is_none() {
            attach.check_signal()?;
        }
        attach.executable_folder().map(drop)
    })
}

/// Returns the socket that the helper has connected. `reopens_socket` is whether this JVM replaces an attach
/// socket that was deleted.
pub fn load_helper(
    target: &Target,
    library: &[u8],
    reopens_socket: impl FnOnce() -> bool,
) -> Result<UnixStream> {
    let attach = Attach::prepare(target, library, reopens_socket)?;
    let mappings = target.mappings()?;
    // The JVM never unloads an agent, and the dynamic linker knows a library by its path. Naming the old
    // path again thus reuses the copy that an earlier run loaded.
    let prefix = format!("{PREFIX}{:016x}-", rustc_hash::FxBuildHasher.hash_one(library));
    let loaded = mappings.iter().find_map(|mapping| {
        FOLDERS
            .iter()
            .find_map(|folder| Some(&mapping.path[mapping.path.rfind(&format!("{folder}/{prefix}"))?..]))
    });

    as_user(&target.status()?, || {
        let unique = format!("{prefix}{:016x}", RandomState::new().hash_one(0));
        let tmp = attach.tmp()?;
        let jvm = attach.connect(&tmp)?;
        FOLDERS.iter().flat_map(|path| attach.folder(path)).for_each(|folder| sweep(&folder));

        let socket = Temporary { folder: &tmp, name: format!("{unique}.socket") };
        let listener =
            UnixListener::bind(socket.our_path()).context("cannot create a socket in the JVM's /tmp")?;
        let option = format!("/tmp/{}", socket.name);
        let reply = match loaded {
            Some(path) => request_load(jvm, path, &option)?,
            None => {
                let (path, folder) = attach.executable_folder()?;
                let file = Temporary { folder: &folder, name: format!("{unique}.so") };
                file.create()?
                    .write_all(library)
                    .with_context(|| format!("cannot write to the JVM's {path}"))?;
                request_load(jvm, &format!("{path}/{}", file.name), &option)?
            }
        };

        // The reply's form and honesty vary with the JDK. A helper that started has connected by now.
        listener.set_nonblocking(true)?;
        let helper = listener.incoming().map_while(Result::ok).find(|peer| attach.is_the_jvm(peer));
        helper.ok_or_else(|| anyhow!("the JVM did not load the helper; it said {reply:?}"))
    })
}

fn sweep(folder: &OwnedFd) {
    let entries = std::fs::read_dir(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    for entry in entries.into_iter().flatten().take(MAX_SWEPT).flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && age() > Some(ABANDONED_AFTER)
        {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// Each version of the helper knows only of its own runs.
fn wait_for_other_run(target: &Target) -> Result<()> {
    let deadline = Instant::now() + HANDOVER;
    while target.tasks().iter().any(|task| task.name == HELPER_THREAD) {
        ensure!(Instant::now() < deadline, "another jvmprobe is tracing this JVM; wait for it to finish");
        std::thread::sleep(HANDOVER / 40);
    }
    Ok(())
}

/// The kernel remembers the name that a socket was bound to, even after the file is gone.
fn lost_socket(target: &Target, root: &OwnedFd, inner_pid: u32) -> bool {
    let path = format!("/tmp/.java_pid{inner_pid}");
    if fs::openat2(root, &path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT).is_ok()
    {
        return false;
    }
    let name = path + ".tmp";
    let sockets = target.process.unix().unwrap_or_default();
    let inodes: Vec<_> = sockets
        .iter()
        .filter(|socket| socket.path == Some(name.clone().into()))
        .map(|socket| socket.inode)
        .collect();
    let is_one = |file: FDInfo| matches!(file.target, FDTarget::Socket(inode) if inodes.contains(&inode));
    !inodes.is_empty() && target.process.fd().into_iter().flatten().flatten().any(is_one)
}

/// JDK 8 refuses root, and root must not follow links that the JVM's user planted.
fn as_user<T: Send>(jvm: &Status, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let (user, group) = (Uid::from_raw(jvm.euid), Gid::from_raw(jvm.egid));
    let work = || {
        if (user, group) != (geteuid(), getegid()) {
            privileges::require(privileges::TO_ACT_AS_OTHERS, "attaching to another user's JVM")?;
            set_thread_groups(&jvm.groups.iter().map(|&other| Gid::from_raw(other)).collect::<Vec<_>>())?;
            set_thread_res_gid(group, group, None)?;
            // The saved id stays ours, so that the user cannot trace this thread.
            set_thread_res_uid(None, user, None)?;
        }
        // The kernel drops them by itself only for root.
        if !user.is_root() {
            set_capabilities(
                None,
                CapabilitySets { effective: CapabilitySet::empty(), ..capabilities(None)? },
            )?;
        }
        work()
    };
    std::thread::scope(|scope| scope.spawn(work).join()).map_err(|_| anyhow!("attaching failed"))?
}

fn request_load(mut jvm: UnixStream, library: &str, option: &str) -> Result<String> {
    jvm.set_read_timeout(Some(TIMEOUT))?;
    jvm.write_all(format!("1\0load\0{library}\0true\0{option}\0").as_bytes())?;
    let mut reply = Vec::new();
    jvm.take(MAX_REPLY).read_to_end(&mut reply).context("the JVM did not answer; is it hung?")?;
    Ok(String::from_utf8_lossy(&reply).split_whitespace().skip(1).collect::<Vec<_>>().join(" "))
}

struct Attach<'a> {
    target: &'a Target,
    root: OwnedFd,
    inner_pid: u32,
    /// False if a signal would only make the JVM print a thread dump.
    can_be_asked: bool,
}

impl<'a> Attach<'a> {
    fn prepare(target: &'a Target, library: &[u8], reopens_socket: impl FnOnce() -> bool) -> Result<Self> {
        let status = target.status()?;
        ensure!(!status.state.starts_with(['T', 't']), "the JVM is stopped; continue it first");
        c_library::check(target, &target.mappings()?, library)?;
        wait_for_other_run(target)?;
        let root = OwnedFd::from(target.process.open_relative("root")?);
        let inner_pid = super::innermost(&status);
        let can_be_asked = !lost_socket(target, &root, inner_pid) || reopens_socket();
        Ok(Self { target, root, inner_pid, can_be_asked })
    }

    fn tmp(&self) -> Result<OwnedFd> {
        let tmp = self.folder("/tmp").ok().filter(is_writable);
        tmp.context("the JVM has no writable /tmp, which attaching needs; mount one")
    }

    fn folder(&self, path: &str) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(fs::openat2(
            &self.root,
            path,
            flags,
            Mode::empty(),
            ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
        )?)
    }

    fn executable_folder(&self) -> Result<(&'static str, OwnedFd)> {
        let is_fit = |folder: &OwnedFd| {
            is_writable(folder)
                && fs::fstatvfs(folder).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
        };
        FOLDERS.iter().find_map(|&path| Some((path, self.folder(path).ok().filter(is_fit)?))).with_context(
            || {
                format!(
                    "the JVM can load a library from none of {}; mount one writable and exec",
                    FOLDERS.join(", ")
                )
            },
        )
    }

    fn is_the_jvm(&self, peer: &UnixStream) -> bool {
        socket_peercred(peer).is_ok_and(|peer| peer.pid.as_raw_pid() as u32 == self.target.pid)
    }

    fn socket(&self, tmp: &OwnedFd) -> Option<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat(tmp, format!(".java_pid{}", self.inner_pid), flags, Mode::empty()).ok()
    }

    fn check_signal(&self) -> Result<()> {
        ensure!(
            self.target.status()?.sigcgt & (1 << (Signal::QUIT.as_raw() - 1)) != 0,
            "the JVM has no attach socket and no SIGQUIT handler (-Xrs?), so asking for one would kill it"
        );
        ensure!(
            self.can_be_asked,
            "the JVM's attach socket was deleted from /tmp, and only a restart brings it back"
        );
        Ok(())
    }

    /// Connects to the JVM's attach listener, which is started first if need be.
    fn connect(&self, tmp: &OwnedFd) -> Result<UnixStream> {
        let try_connect = || {
            let socket = self.socket(tmp)?;
            UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))
                .ok()
                .filter(|jvm| self.is_the_jvm(jvm))
        };
        // Without this file, the signal would make the JVM print a thread dump.
        let trigger = Temporary { folder: tmp, name: format!(".attach_pid{}", self.inner_pid) };
        if let Some(jvm) = try_connect() {
            return Ok(jvm);
        }
        self.check_signal()?;
        let _ = fs::unlinkat(tmp, &trigger.name, AtFlags::empty());
        trigger.create().context("cannot write to the JVM's /tmp, which attaching needs")?;
        pidfd_send_signal(&self.target.pidfd, Signal::QUIT).context("cannot signal the JVM")?;

        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline && !self.target.exits_within(POLL) {
            if let Some(jvm) = try_connect() {
                return Ok(jvm);
            }
        }
        bail!("the JVM did not open its attach socket; is it hung?")
    }
}

fn is_writable(folder: &OwnedFd) -> bool {
    fs::accessat(folder, ".", Access::WRITE_OK, AtFlags::EACCESS).is_ok()
}

/// A name in one of the JVM's folders, removed on drop.
struct Temporary<'a> {
    folder: &'a OwnedFd,
    name: String,
}

impl Temporary<'_> {
    fn create(&self) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(fs::openat(self.folder, &self.name, flags, Mode::RUSR)?.into())
    }

    fn our_path(&self) -> String {
        format!("/proc/self/fd/{}/{}", self.folder.as_raw_fd(), self.name)
    }
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        let _ = fs::unlinkat(self.folder, &self.name, AtFlags::empty());
    }
}
