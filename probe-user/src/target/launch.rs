//! Starts a JVM with the helper in it, as the user who called `sudo`.

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    io::{FdFlags, fcntl_setfd},
    process::{Gid, Pid, PidfdFlags, Signal, Uid, pidfd_open, pidfd_send_signal},
    thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid},
};
use std::{
    env,
    ffi::OsString,
    fs::File,
    io::Write,
    os::{
        fd::AsRawFd,
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::Path,
    process::{Child, Command},
};
use uzers::os::unix::UserExt;

const PASSED_ON: [Signal; 6] =
    [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

pub struct Launched(Child);

/// The user and group behind `sudo`, if that is how we were started.
pub fn invoking_user() -> Option<(u32, u32)> {
    let id = |name| env::var(name).ok()?.parse().ok();
    id("SUDO_UID").zip(id("SUDO_GID")).filter(|_| rustix::process::geteuid().is_root())
}

/// Returns the JVM, and the socket on which its helper waits before any Java code runs.
pub fn launch(program: &OsString, arguments: &[OsString], helper: &[u8]) -> Result<(Launched, UnixStream)> {
    ensure!(
        Path::new(program).file_name().is_some_and(|name| name == "java"),
        "{program:?} is not `java`; start it yourself, and trace its JVM with --pid"
    );
    let (ours, theirs) = UnixStream::pair()?;
    fcntl_setfd(&theirs, FdFlags::empty())?;
    let mut library = File::from(memfd_create("jvmprobe-helper", MemfdFlags::empty())?);
    library.write_all(helper)?;

    let mut command = Command::new(program);
    command
        .arg(format!("-agentpath:/proc/self/fd/{}={}", library.as_raw_fd(), theirs.as_raw_fd()))
        .args(arguments);
    if let Some((user, group)) = invoking_user() {
        become_user(&mut command, user, group);
    }
    let child = command.spawn().with_context(|| format!("cannot start {program:?}; give its full path"))?;
    pass_signals_on(&child)?;
    Ok((Launched(child), ours))
}

fn become_user(command: &mut Command, user: u32, group: u32) {
    let mut groups = vec![Gid::from_raw(group)];
    if let Some(account) = uzers::get_user_by_uid(user) {
        command.env("HOME", account.home_dir()).env("USER", account.name()).env("LOGNAME", account.name());
        let member_of = uzers::get_user_groups(account.name(), group).unwrap_or_default();
        groups.extend(
            member_of.iter().map(|other| other.gid()).filter(|&other| other != group).map(Gid::from_raw),
        );
    }
    let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
    // SAFETY: only system calls run between fork and exec, in a child with one thread.
    unsafe {
        command.pre_exec(move || {
            set_thread_groups(&groups)?;
            set_thread_res_gid(group, group, group)?;
            Ok(set_thread_res_uid(user, user, user)?)
        });
    }
}

fn pass_signals_on(child: &Child) -> Result<()> {
    for signal in PASSED_ON {
        let pidfd = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
        // SAFETY: the handler makes one system call.
        unsafe {
            signal_hook_registry::register_sigaction(signal.as_raw(), move |info| {
                // The terminal signals the whole process group, so the JVM has that one already.
                if info.si_code != libc::SI_KERNEL {
                    let _ = pidfd_send_signal(&pidfd, signal);
                }
            })?;
        }
    }
    Ok(())
}

impl Launched {
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// The JVM's exit status, in the shell's form.
    pub fn wait(&mut self) -> Result<u8> {
        let status = self.0.wait()?;
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }

    /// For a JVM that has run none of the user's code.
    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
