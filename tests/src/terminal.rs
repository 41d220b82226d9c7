//! A real terminal: a shell in a tmux server of its own.

use crate::{eventually, jvmprobe, output_of};
use anyhow::{Context, Result, ensure};
use std::{fs, process::Command};
use tempfile::TempDir;

pub struct Terminal {
    pub folder: TempDir,
}

impl Terminal {
    pub fn open() -> Result<Self> {
        let terminal = Self { folder: TempDir::new()? };
        terminal.tmux(&["new-session", "-d", "-x", "120", "-y", "40", "exec sh"])?;
        Ok(terminal)
    }

    pub fn tmux(&self, arguments: &[&str]) -> Result<String> {
        let mut tmux = Command::new("tmux");
        tmux.current_dir(&self.folder).env("JVMPROBE", jvmprobe()).env_remove("TMUX");
        output_of(
            tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(self.folder.path().join("socket")).args(arguments),
        )
    }

    /// Each is the name of a key, or text.
    pub fn press(&self, keys: &[&str]) -> Result<()> {
        self.tmux(&[&["send-keys"], keys].concat()).map(drop)
    }

    /// Starts jvmprobe. At its end the shell prints `status=N`, and `modes=kept` if the terminal's are as before.
    pub fn run(&self, arguments: &str) -> Result<()> {
        let script = format!(
            r#"clear; modes=$(stty -g); sh -c 'echo $$ > pid; exec "$JVMPROBE" "$@"' sh {arguments}
               echo status=$?; [ "$modes" = "$(stty -g)" ] && echo modes=kept"#
        );
        fs::write(self.folder.path().join("script"), script)?;
        self.tmux(&["send-keys", "-R"])?;
        self.press(&[". ./script", "Enter"])
    }

    /// That of the jvmprobe that was started last.
    pub fn pid(&self) -> Result<u32> {
        fs::read_to_string(self.folder.path().join("pid"))?.trim().parse().context("no pid")
    }

    /// Waits until all of `parts` are on the screen. Gives its lines, with single spaces between their words.
    pub fn sees(&self, parts: &[&str]) -> Result<String> {
        eventually(|| {
            let screen = self.tmux(&["capture-pane", "-p", "-J"])?;
            let lines: Vec<_> =
                screen.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
            let text = lines.join("\n");
            ensure!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} are in:\n{screen}");
            Ok(text)
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.tmux(&["kill-server"]);
    }
}
