//! The traced process, as the operating system sees it.

pub mod attach;
mod c_library;
pub mod launch;
mod memory;
mod privileges;

pub use memory::Memory;
pub use privileges::require_privileges;

use anyhow::{Context, Result, anyhow, bail, ensure};
use procfs::{
    ProcError,
    process::{MMPermissions, MMapPath, Process, Status},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::OFlags,
    io::Errno,
    process::{Pid, PidfdFlags, pidfd_open},
};
use std::{
    fs::File,
    ops::Range,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    time::Duration,
};

/// The inode of the initial pid namespace, from `include/uapi/linux/nsfs.h`.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Reading a table from a mapped file may take as much memory as the file is long.
const MAX_FILE_BYTES: u64 = 2 << 30;

pub struct Target {
    pub pid: u32,
    /// Signals go through this, so that they cannot reach a process that took over the pid.
    pub pidfd: OwnedFd,
    process: Process,
}

pub struct Mapping {
    pub addresses: Range<u64>,
    pub file_offset: u64,
    pub is_code: bool,
    /// Without the mark that the kernel adds to a deleted file.
    pub path: String,
}

pub struct Namespace {
    pub device: u64,
    pub inode: u64,
    /// The target's pid in its own namespace.
    pub inner_pid: u32,
    /// Whether that is also our namespace.
    pub is_ours: bool,
    /// Whether we number processes as the kernel does.
    pub we_see_all: bool,
}

pub struct Task {
    pub tid: u32,
    pub inner_tid: u32,
    pub name: String,
}

fn innermost(status: &Status) -> u32 {
    status.nspid.as_ref().and_then(|pids| pids.last()).copied().unwrap_or(status.pid) as u32
}

impl Target {
    pub fn open(pid: u32) -> Result<Self> {
        let missing = || anyhow!("there is no process {pid}; `jvmprobe list` shows the JVMs");
        let number = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or_else(missing)?;
        let process = Process::new(number.as_raw_pid()).map_err(|_| missing())?;
        let owner = process.status().map_err(|_| missing())?.tgid;
        if owner != number.as_raw_pid() {
            bail!("{pid} is a thread of process {owner}; use --pid {owner}");
        }
        let pidfd = pidfd_open(number, PidfdFlags::empty()).map_err(|error| match error {
            Errno::SRCH => missing(),
            other => anyhow!("cannot open process {pid} ({other}); jvmprobe needs Linux 5.17 or later"),
        })?;
        let target = Self { pid, pidfd, process };
        if target.exits_within(Duration::ZERO) {
            bail!("process {pid} has exited; `jvmprobe list` shows the JVMs");
        }
        Ok(target)
    }

    /// Every process that can be opened, in order of pid.
    pub fn all() -> Result<impl Iterator<Item = Self>> {
        let processes = procfs::process::all_processes().context("cannot read /proc")?;
        Ok(processes.flatten().flat_map(|process| Self::open(process.pid as u32)))
    }

    pub fn exits_within(&self, time: Duration) -> bool {
        let timeout = Timespec::try_from(time).unwrap_or_default();
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&timeout)))
            == Ok(1)
    }

    pub fn status(&self) -> Result<Status> {
        self.process.status().with_context(|| format!("process {} has exited", self.pid))
    }

    pub fn age(&self) -> Result<Duration> {
        let started = self.process.stat()?.starttime as f64 / procfs::ticks_per_second() as f64;
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        Ok(Duration::try_from(now)?.saturating_sub(Duration::from_secs_f64(started)))
    }

    /// Of all its threads, to the nearest tick.
    pub fn cpu_time(&self) -> Result<Duration> {
        let stat = self.process.stat()?;
        Ok(Duration::from_secs_f64((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64))
    }

    pub fn command_line(&self) -> Vec<String> {
        self.process.cmdline().unwrap_or_default()
    }

    /// The files that are mapped, and the vDSO, in order of address.
    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        let maps = self.process.maps().map_err(|error| self.unreadable("the memory map", error))?;
        let file = |map: procfs::process::MemoryMap| {
            let path = match map.pathname {
                MMapPath::Path(path) => path.to_string_lossy().trim_end_matches(" (deleted)").to_owned(),
                MMapPath::Vdso => "vdso".into(),
                _ => return None,
            };
            let is_code = map.perms.contains(MMPermissions::EXECUTE);
            Some(Mapping { addresses: map.address.0..map.address.1, file_offset: map.offset, is_code, path })
        };
        Ok(maps.into_iter().filter_map(file).collect())
    }

    /// The very file that is mapped, even if it was replaced since, or lies in a container.
    pub fn open_mapped(&self, mapping: &Mapping) -> Result<File> {
        let name = format!("map_files/{:x}-{:x}", mapping.addresses.start, mapping.addresses.end);
        let path = &mapping.path;
        // Merely opening a device can have effects, so the kind of file is looked at first.
        let file = self.process.open_relative_flags(name, OFlags::PATH | OFlags::CLOEXEC);
        let file = file.map_err(|error| self.unreadable(&format!("{path:?}"), error))?;
        let about = file.metadata()?;
        ensure!(
            about.is_file() && about.len() <= MAX_FILE_BYTES,
            "{path:?} is not a plain file of at most 2 GiB"
        );
        File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
            .with_context(|| format!("cannot open {path:?}"))
    }

    pub fn memory(&self) -> Result<Memory> {
        Ok(Memory::new(self.process.mem().map_err(|error| self.unreadable("the memory", error))?))
    }

    fn unreadable(&self, part: &str, error: ProcError) -> anyhow::Error {
        let is_denied = matches!(error, ProcError::PermissionDenied(_));
        let lacking = privileges::require(privileges::TO_READ_OTHERS, "that").err().filter(|_| is_denied);
        lacking.unwrap_or_else(|| error.into()).context(format!("cannot read {part} of process {}", self.pid))
    }

    pub fn namespace(&self) -> Result<Namespace> {
        let theirs = self.process.open_relative("ns/pid")?.metadata()?;
        let ours = std::fs::metadata("/proc/self/ns/pid")?.ino();
        Ok(Namespace {
            device: theirs.dev(),
            inode: theirs.ino(),
            inner_pid: innermost(&self.status()?),
            is_ours: ours == theirs.ino(),
            we_see_all: ours == INITIAL_PID_NAMESPACE,
        })
    }

    /// Whether it has a file system or pids of its own.
    pub fn is_contained(&self) -> Result<bool> {
        let root = self.process.open_relative("root")?.metadata()?;
        let ours = std::fs::metadata("/")?;
        Ok((root.dev(), root.ino()) != (ours.dev(), ours.ino()) || !self.namespace()?.is_ours)
    }

    /// Container runtimes name a cgroup after the container's id.
    pub fn container_id(&self) -> Option<String> {
        self.process.cgroups().ok()?.into_iter().find_map(|group| {
            let mut words = group.pathname.rsplit(|letter: char| !letter.is_ascii_hexdigit());
            words.find(|word| word.len() == 64).map(|id| id[..12].to_owned())
        })
    }

    /// Empty once the process has exited.
    pub fn tasks(&self) -> Vec<Task> {
        let statuses = self.process.tasks().into_iter().flatten().flatten().flat_map(|task| task.status());
        statuses
            .map(|status| Task { tid: status.pid as u32, inner_tid: innermost(&status), name: status.name })
            .collect()
    }
}
