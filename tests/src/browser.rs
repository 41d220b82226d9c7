//! Headless Chromium, driven through a pipe with the DevTools protocol.

use crate::setup::is_root;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, ChildStdout, Command, Stdio},
};
use tempfile::TempDir;

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Option<Value>,
    /// Errors in scripts, dialogs, and requests for anything but the page itself.
    pub incidents: Vec<Value>,
    _folder: TempDir,
}

impl Browser {
    pub fn start() -> Result<Self> {
        let folder = TempDir::new()?;
        // Chromium reads from descriptor 3 and writes to 4. The time limit turns a hang into a failure.
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"exec timeout 240 chromium-headless-shell "$@" 3<&0 4>&1 >/dev/null"#, "sh"])
            .args([
                "--remote-debugging-pipe",
                "--disable-gpu",
                "--disable-background-networking",
                "--disable-quic",
            ])
            .args([
                "--disable-component-update",
                "--no-first-run",
                "--hide-scrollbars",
                "--window-size=1440,1100",
            ])
            .arg(format!("--user-data-dir={}", folder.path().display()))
            .args(is_root().then_some("--no-sandbox"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        let mut browser = Self { child, answers, session: None, incidents: Vec::new(), _folder: folder };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}))?;
        let attached =
            browser.call("Target.attachToTarget", json!({"targetId": tab["targetId"], "flatten": true}))?;
        browser.session = Some(attached["sessionId"].clone());
        for domain in ["Page.enable", "Runtime.enable", "Network.enable", "Log.enable"] {
            browser.call(domain, json!({}))?;
        }
        Ok(browser)
    }

    fn receive(&mut self) -> Result<Value> {
        let mut bytes = Vec::new();
        self.answers.read_until(0, &mut bytes)?;
        ensure!(bytes.pop() == Some(0), "Chromium has ended, after {:?}", self.incidents);
        let message: Value = serde_json::from_slice(&bytes)?;
        let is_incident = match message["method"].as_str() {
            Some("Runtime.exceptionThrown" | "Page.javascriptDialogOpening" | "Log.entryAdded") => true,
            Some("Network.requestWillBeSent") => message["params"]["type"] != "Document",
            _ => false,
        };
        self.incidents.extend(is_incident.then(|| message.clone()));
        Ok(message)
    }

    fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        let mut request = json!({"id": 1, "method": method, "params": params});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.child.stdin.as_mut().context("no pipe")?.write_all(format!("{request}\0").as_bytes())?;
        loop {
            let mut message = self.receive()?;
            if message["id"] == 1 {
                ensure!(message["error"].is_null(), "{method}: {}", message["error"]);
                return Ok(message["result"].take());
            }
        }
    }

    /// Returns once the page has been painted.
    pub fn open(&mut self, file: &Path) -> Result<()> {
        let url = format!("file://{}", file.display());
        let outcome = self.call("Page.navigate", json!({"url": url}))?;
        ensure!(outcome["errorText"].is_null(), "{url}: {}", outcome["errorText"]);
        while self.receive()?["method"] != "Page.loadEventFired" {}
        self.settle()
    }

    fn settle(&mut self) -> Result<()> {
        self.value("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))").map(drop)
    }

    pub fn value(&mut self, script: &str) -> Result<Value> {
        let mut outcome = self.call(
            "Runtime.evaluate",
            json!({"expression": script, "returnByValue": true, "awaitPromise": true}),
        )?;
        ensure!(
            outcome["exceptionDetails"].is_null(),
            "{}",
            outcome["exceptionDetails"]["exception"]["description"]
        );
        Ok(outcome["result"]["value"].take())
    }

    /// What each visible element that matches says, with single spaces between its words.
    pub fn texts(&mut self, selector: &str) -> Result<Vec<String>> {
        let visible =
            format!("[...document.querySelectorAll({selector:?})].filter(one => one.checkVisibility())");
        let texts =
            format!(r"{visible}.map(one => (one.innerText ?? one.textContent).trim().replace(/\s+/g, ' '))");
        Ok(serde_json::from_value(self.value(&texts)?)?)
    }

    /// Moves the mouse to a point in an element, given as shares of its width and height. Returns the point.
    pub fn point(&mut self, selector: &str, [across, down]: [f64; 2]) -> Result<Value> {
        let point = self.value(&format!(
            "{{ const one = document.querySelector({selector:?}); one.scrollIntoView({{block: 'center'}});
                const box = one.getBoundingClientRect();
                ({{x: box.left + box.width * {across}, y: box.top + box.height * {down}}}) }}"
        ))?;
        self.mouse("mouseMoved", &point)?;
        Ok(point)
    }

    pub fn mouse(&mut self, action: &str, point: &Value) -> Result<()> {
        let event =
            json!({"type": action, "x": point["x"], "y": point["y"], "button": "left", "clickCount": 1});
        self.call("Input.dispatchMouseEvent", event)?;
        self.settle()
    }

    pub fn click_at(&mut self, selector: &str, place: [f64; 2]) -> Result<()> {
        let point = self.point(selector, place)?;
        ["mousePressed", "mouseReleased"].into_iter().try_for_each(|action| self.mouse(action, &point))
    }

    pub fn click(&mut self, selector: &str) -> Result<()> {
        self.click_at(selector, [0.5, 0.5])
    }

    /// Replaces the text of a field.
    pub fn fill(&mut self, selector: &str, text: &str) -> Result<()> {
        self.click(selector)?;
        self.value("document.activeElement.select()")?;
        self.call("Input.insertText", json!({"text": text})).map(drop)
    }
}

impl Drop for Browser {
    /// Chromium exits when its pipe closes.
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let _ = std::io::copy(&mut self.answers, &mut std::io::sink());
        let _ = self.child.wait();
    }
}
