//! Loads the helper into a running JVM, by HotSpot's attach protocol.
//!
//! The protocol is defined by `src/hotspot/os/posix/attachListener_posix.cpp` in the JDK. Everything here
//! that touches the JVM's files runs as the JVM's user, inside its root.

use super::Target;
use anyhow::{Context, Result, anyhow, bail, ensure};
use procfs::process::{FDInfo, FDTarget};
use rustix::{
    fs::{self, AtFlags, Mode, OFlags, ResolveFlags, StatVfsMountFlags},
    net::sockopt::socket_peercred,
    process::{Gid, Signal, Uid, pidfd_send_signal},
    thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid},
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

/// Returns the socket that the helper has connected. `reopens_socket` is whether this JVM replaces an attach
/// socket that was deleted.
pub fn load_helper(
    target: &Target,
    library: &[u8],
    reopens_socket: impl FnOnce() -> bool,
) -> Result<UnixStream> {
    let mappings = target.mappings()?;
    ensure!(
        !mappings.iter().any(|mapping| mapping.path.contains("ld-musl")),
        "the JVM uses musl, and the helper needs glibc"
    );
    // The JVM never unloads an agent, and the dynamic linker knows a library by its path. Naming the old
    // path again thus reuses the copy that an earlier run loaded.
    let prefix = format!(".jvmprobe-{:016x}-", rustc_hash::FxBuildHasher.hash_one(library));
    let loaded = mappings.iter().find_map(|mapping| {
        FOLDERS
            .iter()
            .find_map(|folder| Some(&mapping.path[mapping.path.rfind(&format!("{folder}/{prefix}"))?..]))
    });

    let root = OwnedFd::from(target.process.open_relative("root")?);
    let status = target.status()?;
    let inner_pid = super::innermost(&status);
    let can_be_asked = !lost_socket(target, &root, inner_pid) || reopens_socket();
    let attach = Attach { target, root, inner_pid, can_be_asked };
    as_user(Uid::from_raw(status.euid), Gid::from_raw(status.egid), || {
        let unique = format!("{prefix}{:016x}", RandomState::new().hash_one(0));
        let tmp = attach.folder("/tmp").context("the JVM has no /tmp, which attaching needs")?;
        let jvm = attach.connect(&tmp)?;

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
fn as_user<T: Send>(user: Uid, group: Gid, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let work = || {
        set_thread_groups(&[])?;
        set_thread_res_gid(group, group, None)?;
        // The saved id stays root's, so that the user cannot trace this thread.
        set_thread_res_uid(None, user, None)?;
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

impl Attach<'_> {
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
        let unfit = StatVfsMountFlags::NOEXEC | StatVfsMountFlags::RDONLY;
        let is_fit =
            |folder: &OwnedFd| fs::fstatvfs(folder).is_ok_and(|mount| !mount.f_flag.intersects(unfit));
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

    /// Connects to the JVM's attach listener, which is started first if need be.
    fn connect(&self, tmp: &OwnedFd) -> Result<UnixStream> {
        let try_connect = || {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let socket =
                fs::openat(tmp, format!(".java_pid{}", self.inner_pid), flags, Mode::empty()).ok()?;
            UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd()))
                .ok()
                .filter(|jvm| self.is_the_jvm(jvm))
        };
        if let Some(jvm) = try_connect() {
            return Ok(jvm);
        }

        let status = self.target.status()?;
        ensure!(!status.state.starts_with(['T', 't']), "the JVM is stopped; continue it first");
        if status.sigcgt & (1 << (Signal::QUIT.as_raw() - 1)) == 0 {
            bail!(
                "the JVM has no attach socket and no SIGQUIT handler (-Xrs?), so asking for one would kill it"
            );
        }
        ensure!(
            self.can_be_asked,
            "the JVM's attach socket was deleted from /tmp, and only a restart brings it back"
        );
        // Without this file, the signal would make the JVM print a thread dump.
        let trigger = Temporary { folder: tmp, name: format!(".attach_pid{}", self.inner_pid) };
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
