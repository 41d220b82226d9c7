//! A JVM and a jvmprobe, each as a child that is killed when it is dropped.

use crate::{Report, jvmprobe};
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc::{Receiver, RecvTimeoutError, channel},
    time::{Duration, Instant},
};
use tempfile::TempDir;

/// Turns a hang into a failure. No test relies on it.
const PATIENCE: Duration = Duration::from_secs(240);

/// Asks until there is an answer. An error means "not yet", and the last one is given if patience runs out.
pub fn eventually<T>(mut ask: impl FnMut() -> Result<T>) -> Result<T> {
    let started = std::time::Instant::now();
    loop {
        match ask() {
            Err(_) if started.elapsed() < PATIENCE / 4 => std::thread::sleep(Duration::from_millis(100)),
            answer => return answer,
        }
    }
}

/// The standard output of a command that must succeed.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub struct Running {
    child: Child,
    /// Standard output and error together.
    lines: Receiver<String>,
    pub transcript: Vec<String>,
    /// Its working directory, where a crash log would go.
    pub folder: TempDir,
}

impl Running {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let folder = TempDir::new()?;
        let (reader, writer) = std::io::pipe()?;
        command.current_dir(&folder).stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let child = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
        // The command holds the pipe open until it is given something else.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { child, lines: lines_of(reader), transcript: Vec::new(), folder })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// `None` once the output has ended.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        match self.lines.recv_timeout(PATIENCE) {
            Ok(line) => Ok(Some(line).inspect(|line| self.transcript.push(line.clone()))),
            Err(RecvTimeoutError::Disconnected) => Ok(None),
            Err(RecvTimeoutError::Timeout) => bail!("it hangs, after:\n{}", self.text()),
        }
    }

    /// Passes over the lines that have come so far.
    pub fn catch_up(&mut self) {
        self.transcript.extend(self.lines.try_iter());
    }

    pub fn wait_for(&mut self, start: &str) -> Result<String> {
        loop {
            match self.next_line()? {
                Some(line) if line.starts_with(start) => return Ok(line),
                Some(_) => {}
                None => bail!("it ended without saying {start:?}:\n{}", self.text()),
            }
        }
    }

    pub fn send_line(&mut self) -> Result<()> {
        Ok(self.child.stdin.as_mut().context("its input is closed")?.write_all(b"go\n")?)
    }

    /// Closes its input, and waits for it to exit.
    pub fn finish(&mut self) -> Result<ExitStatus> {
        drop(self.child.stdin.take());
        while self.next_line()?.is_some() {}
        Ok(self.child.wait()?)
    }

    pub fn text(&self) -> String {
        self.transcript.join("\n")
    }

    /// The latest value of each `name=value` line.
    pub fn facts(&self) -> BTreeMap<String, String> {
        let facts = self.transcript.iter().filter_map(|line| line.split_once('='));
        facts
            .filter(|(name, _)| !name.contains(' '))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn lines_of(reader: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = channel();
    let lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
    std::thread::spawn(move || {
        lines.map(|line| String::from_utf8_lossy(&line).into_owned()).try_for_each(|line| sender.send(line))
    });
    receiver
}

/// A Java program that uses `Stage`.
pub struct Jvm(pub Running);

impl Jvm {
    pub fn start(java: &mut Command) -> Result<Self> {
        let mut running = Running::spawn(java)?;
        running.wait_for("ready")?;
        Ok(Self(running))
    }

    /// Has the program do its work once.
    pub fn play(&mut self) -> Result<()> {
        self.0.send_line()?;
        self.0.wait_for("done").map(drop)
    }

    /// Whether the helper has a thread in it, as it does until it has undone a run.
    fn is_helped(&self) -> bool {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.0.pid())).into_iter().flatten().flatten();
        tasks
            .flat_map(|task| std::fs::read_to_string(task.path().join("comm")))
            .any(|name| name == "jvmprobe\n")
    }

    pub fn wait_until_restored(&self) -> Result<()> {
        let started = Instant::now();
        while self.is_helped() {
            ensure!(started.elapsed() < PATIENCE, "the helper does not end its run");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// Traces one round of work.
    pub fn trace(&mut self, options: &[&str]) -> Result<Report> {
        let tracer = Tracer::attach(self.0.pid(), options)?;
        self.play()?;
        tracer.stop()
    }

    /// Fails unless the JVM exits cleanly, having printed nothing but its own lines and agent notices.
    pub fn finish(mut self) -> Result<BTreeMap<String, String>> {
        let status = self.0.finish()?;
        ensure!(status.success(), "the JVM ended with {status}:\n{}", self.0.text());
        ensure!(
            std::fs::read_dir(&self.0.folder)?.next().is_none(),
            "the JVM left a file:\n{}",
            self.0.text()
        );
        let is_notice = |line: &str| {
            line.starts_with("WARNING: ") && ["agent", "Agent"].iter().any(|word| line.contains(word))
        };
        let is_own = |line: &str| {
            ["ready", "done"].contains(&line)
                || line.split_once('=').is_some_and(|(name, _)| !name.contains(' '))
        };
        let stray = self.0.transcript.iter().find(|line| !is_notice(line) && !is_own(line));
        ensure!(stray.is_none(), "the JVM printed {stray:?}");
        Ok(self.0.facts())
    }
}

/// A jvmprobe that writes `report.json` and `report.txt`.
pub struct Tracer(pub Running);

impl Tracer {
    pub fn command(options: &[&str]) -> Command {
        let mut command = Command::new(jvmprobe());
        // Started JVMs must be able to read the JDKs and classes, which may be root's.
        command.env_remove("SUDO_UID").args(["-o", "report.json", "-o", "report.txt"]).args(options);
        command
    }

    pub fn start(command: &mut Command) -> Result<Self> {
        let mut running = Running::spawn(command)?;
        running.wait_for("Tracing")?;
        Ok(Self(running))
    }

    pub fn attach(pid: u32, options: &[&str]) -> Result<Self> {
        // Known counts need every probe to stay.
        let unlimited = ["--budget", "off"].into_iter().filter(|_| !options.contains(&"--budget"));
        Self::start(Self::command(options).args(unlimited).args(["--pid", &pid.to_string()]))
    }

    pub fn launch(options: &[&str], java: &Command) -> Result<Self> {
        Self::start(Self::command(options).arg("--").arg(java.get_program()).args(java.get_args()))
    }

    pub fn stop(self) -> Result<Report> {
        self.0.signal(Signal::INT)?;
        self.finish()
    }

    pub fn finish(mut self) -> Result<Report> {
        let status = self.0.finish()?;
        ensure!(status.success(), "jvmprobe ended with {status}:\n{}", self.0.text());
        Report::read(&self.0)
    }
}
