//! A timer on each CPU, whose period keeps changing so that no periodic work can stay in step with it.
//!
//! aya's own attach does not give out the descriptor that a change of period needs.

use anyhow::{Context, Result};
use aya_obj::generated::{PERF_FLAG_FD_CLOEXEC, perf_event_attr, perf_sw_ids, perf_type_id};
use rustix::ioctl::{IntegerSetter, Opcode, Setter, ioctl, opcode};
use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

// From `include/uapi/linux/perf_event.h`.
const SET_PERIOD: Opcode = opcode::write::<u64>(b'$', 4);
const SET_PROGRAM: Opcode = opcode::write::<u32>(b'$', 8);

pub struct Timer {
    events: Vec<OwnedFd>,
    mean_period_ns: u64,
}

impl Timer {
    pub fn start(program: BorrowedFd<'_>, mean_period_ns: u64) -> Result<Self> {
        let mut timer = Self { events: Vec::new(), mean_period_ns };
        for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
            let event = open(cpu, timer.random_period()).context("cannot open a perf event")?;
            // SAFETY: this request takes a descriptor as its value.
            unsafe { ioctl(&event, IntegerSetter::<SET_PROGRAM>::new_usize(program.as_raw_fd() as usize)) }?;
            timer.events.push(event);
        }
        Ok(timer)
    }

    fn random_period(&self) -> u64 {
        fastrand::u64(self.mean_period_ns / 10 * 9..=self.mean_period_ns / 10 * 11)
    }

    /// All CPUs get the same period, so that samples weigh the same wherever a thread runs.
    pub fn vary(&self) {
        let period = self.random_period();
        for event in &self.events {
            // SAFETY: this request takes a pointer to a `u64`.
            let _ = unsafe { ioctl(event, Setter::<SET_PERIOD, u64>::new(period)) };
        }
    }
}

fn open(cpu: u32, period_ns: u64) -> io::Result<OwnedFd> {
    // SAFETY: all zeros is a valid value of this C structure.
    let mut attributes: perf_event_attr = unsafe { std::mem::zeroed() };
    attributes.size = size_of_val(&attributes) as u32;
    attributes.type_ = perf_type_id::PERF_TYPE_SOFTWARE as u32;
    attributes.config = perf_sw_ids::PERF_COUNT_SW_CPU_CLOCK as u64;
    attributes.__bindgen_anon_1.sample_period = period_ns;
    let (any_process, no_group) = (-1, -1);
    // SAFETY: the kernel only reads the attributes, and a result that is not negative is a new descriptor.
    unsafe {
        match libc::syscall(
            libc::SYS_perf_event_open,
            &attributes,
            any_process,
            cpu,
            no_group,
            PERF_FLAG_FD_CLOEXEC,
        ) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}
