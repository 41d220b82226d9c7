//! `serve`, scraped by Prometheus and by `go tool pprof`.

use super::{AWKWARD_CLASS, COUNTS, pprof, rows};
use crate::{assert_contains, cases};
use anyhow::{Context, Result, ensure};
use jvmprobe_tests::{Jdk, Jvm, Running, eventually, jvmprobe, output_of, setup, synthetic::AWKWARD_SHOWN};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::{fs, net::TcpListener, process::Command};
use tempfile::TempDir;

cases! {
    prometheus_finds_known_counts_of_several_jvms on ONE,
    profiles_are_scraped_and_all_else_is_refused on ONE,
}

/// Also gives the address that it listens on.
fn serve(jvms: &[&Jvm], options: &[&str]) -> Result<(Running, String)> {
    let mut command = Command::new(jvmprobe());
    command
        .args(["serve", "--listen", "0"])
        .args(options)
        .arg("--pid")
        .args(jvms.iter().map(|jvm| jvm.0.pid().to_string()));
    let mut server = Running::spawn(&mut command)?;
    let line = server.wait_for("Serving http://127.0.0.1:")?;
    Ok((server, line.split('/').nth(2).context("no address")?.into()))
}

fn curl(arguments: &[&str]) -> Result<String> {
    output_of(Command::new("curl").args(["--silent", "--noproxy", "*", "--max-time", "120"]).args(arguments))
}

struct Prometheus {
    address: String,
    _running: Running,
    _folder: TempDir,
}

impl Prometheus {
    fn scraping(target: &str) -> Result<Self> {
        let (folder, address) =
            (TempDir::new()?, TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string());
        let job = json!({"job_name": "jvmprobe", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]});
        let settings = folder.path().join("prometheus.yml");
        fs::write(&settings, json!({"scrape_configs": [job]}).to_string())?;
        let mut command = Command::new(setup::prometheus());
        command.arg("--config.file").arg(settings).arg("--storage.tsdb.path").arg(folder.path().join("data"));
        let running = Running::spawn(command.args(["--web.listen-address", &address]))?;
        Ok(Self { address, _running: running, _folder: folder })
    }

    fn expect(&self, query: &str, value: &str) -> Result<()> {
        eventually(|| {
            let url = format!("http://{}/api/v1/query", self.address);
            let answer: Value =
                serde_json::from_str(&curl(&["--data-urlencode", &format!("query={query}"), &url])?)?;
            let values: Vec<_> = rows(&answer["data"]["result"]).map(|series| &series["value"][1]).collect();
            ensure!(values == [value], "{query} is not {value}: {answer}");
            Ok(())
        })
    }
}

fn prometheus_finds_known_counts_of_several_jvms(jdk: &Jdk) -> Result<()> {
    let [mut first, mut second] =
        [Jvm::start(jdk.java().args(COUNTS))?, Jvm::start(jdk.java().args(COUNTS))?];
    let awkward = Jvm::start(jdk.java().arg("Awkward"))?;
    let (mut server, address) =
        serve(&[&first, &second, &awkward], &["--trace", "Counts,*=.run", "--budget", "off"])?;
    let prometheus = Prometheus::scraping(&address)?;
    let [one, two] = [&first, &second].map(|jvm| format!("pid='{}'", jvm.0.pid()));
    let calls = |pid: &str| format!("jvmprobe_method_calls_total{{{pid},method='Counts.fibonacci'}}");

    first.play()?;
    second.play()?;
    prometheus.expect(&calls(&one), "1973")?;
    first.play()?;
    first.finish()?;
    prometheus.expect(&format!("jvmprobe_up{{{one}}}"), "0")?;
    prometheus.expect(&calls(&one), "3946")?;
    prometheus.expect(&calls(&two), "1973")?;
    prometheus.expect(&format!("jvmprobe_method_throws_total{{{two},method='Counts.divide'}}"), "4000")?;
    prometheus.expect(&format!("count(jvmprobe_method_calls_total{{method=`{AWKWARD_CLASS}.run`}})"), "1")?;
    let thread = AWKWARD_SHOWN.replace(['1', '2', '7'], "N").replace("{Nb}", "{1b}");
    prometheus
        .expect(&format!("count(jvmprobe_thread_seconds_total{{state='cpu',thread=`{thread}`}})"), "1")?;

    second.finish().and(awkward.finish())?;
    prometheus.expect("sum(jvmprobe_up)", "0")?;
    server.signal(Signal::TERM)?;
    ensure!(server.finish()?.success(), "{}", server.text());
    Ok(())
}

fn profiles_are_scraped_and_all_else_is_refused(jdk: &Jdk) -> Result<()> {
    let jvm = Jvm::start(jdk.java().arg("Awkward"))?;
    let (mut server, address) = serve(&[&jvm], &["--rate", "1000"])?;
    let profile = pprof(&["-top"], format!("http://{address}/debug/pprof/profile?seconds=2"))?;
    assert_contains(&profile, "Type: cpu");
    assert_contains(&profile, &format!("{AWKWARD_CLASS}.run"));

    let status = |path: &str, options: &[&str]| {
        curl(
            &[
                options,
                &["--output", "/dev/null", "--write-out", "%{http_code}", &format!("http://{address}{path}")],
            ]
            .concat(),
        )
    };
    for (path, options, expected) in [
        ("/", &[][..], "200"),
        ("/debug/pprof/mutex?seconds=1", &[], "200"),
        ("/debug/pprof/allocs?seconds=1", &[], "404"),
        ("/debug/pprof/profile?seconds=301", &[], "400"),
        ("/debug/pprof/profile?pid=1", &[], "400"),
        ("/trace", &[], "404"),
        ("/metrics", &["--request", "POST"], "405"),
        ("/metrics", &["--header", "Host: other.example"], "403"),
    ] {
        assert_eq!(status(path, options)?, expected, "{path} {options:?}");
    }
    let mut rival = Command::new(jvmprobe());
    let taken = rival.args(["serve", "--listen", &address, "--pid", &jvm.0.pid().to_string()]).output()?;
    assert_contains(&String::from_utf8(taken.stderr)?, "choose another address with --listen");

    jvm.finish()?;
    server.wait_for("jvmprobe: JVM")?;
    assert_eq!([status("/debug/pprof/profile", &[])?, status("/metrics", &[])?], ["410", "200"]);
    Ok(())
}
