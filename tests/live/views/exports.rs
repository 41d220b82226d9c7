//! Each export in the hands of its reader.

use super::{COUNTS, Recording, pprof, rows};
use crate::{assert_contains, cases};
use anyhow::{Result, ensure};
use inferno::flamegraph;
use jvmprobe_tests::{Browser, Jdk, Jvm, Tracer, output_of, synthetic::AWKWARD_SHOWN};
use serde_json::json;
use std::{fs, path::Path, process::Command};

cases! {
    go_reads_the_pprof on ONE,
    valgrind_reads_the_callgrind on ONE,
    inferno_reads_the_stacks_and_chromium_the_picture on ONE,
    chromes_viewer_reads_the_trace on ONE,
    real_counts_reach_the_readers on ONE,
}

fn annotate(file: &Path, options: &[&str]) -> Result<String> {
    let output = Command::new("callgrind_annotate")
        .args(["--threshold=100", "--auto=no", "--show-percs=no"])
        .args(options)
        .arg(file)
        .output()?;
    ensure!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

fn go_reads_the_pprof(_: &Jdk) -> Result<()> {
    let shop = Recording::shop()?;
    let file = shop.render("out.pb.gz", &[])?;
    let cpu = pprof(&["-top", "-unit=ms"], &file)?;
    assert_contains(&cpu, "Type: cpu");
    assert_contains(&cpu, "Duration: 10s, Total samples = 8500ms");
    assert_contains(&cpu, "1000ms 11.76% 100% 6000ms 70.59% acme.Shop.serve");
    assert_contains(&cpu, &format!("2000ms 23.53% {AWKWARD_SHOWN}.<init>"));
    for (options, line) in [
        (&["-sample_index=calls"][..], "350 53.85% acme.Shop.price"),
        (&["-sample_index=off_cpu", "-unit=ms"], "1100ms 73.33% [blocked: sleep]"),
        (&["-sample_index=delay", "-unit=ms"], "400ms 100% acme.Shop.price"),
        (&["-sample_index=contentions"], "20 100% acme.Shop.price"),
        (&["-sample_index=alloc_space", "-unit=B"], "30000000B 100% [new byte[]]"),
        (&["-sample_index=alloc_objects"], "10000 100% acme.Shop.serve"),
        (&["-tagfocus=thread=main", "-unit=ms"], "3000ms 35.29% acme.Shop.price"),
    ] {
        assert_contains(&pprof(&[&["-top"], options].concat(), &file)?, line);
    }
    assert_contains(&pprof(&["-tags"], &file)?, AWKWARD_SHOWN);
    Ok(())
}

fn valgrind_reads_the_callgrind(_: &Jdk) -> Result<()> {
    let shop = Recording::shop()?;
    let file = shop.render("out.callgrind", &[])?;
    let callers = annotate(&file, &["--tree=caller"])?;
    for line in [
        "8,500,000,000 PROGRAM TOTALS",
        "3,000,000,000 < acme/Shop.java:acme.Shop.serve (300x)",
        "2,500,000,000 < ???:[no known caller] (50x)",
        "5,500,000,000 * acme/Shop.java:acme.Shop.price",
        &format!("2,000,000,000 * Shop.java:{AWKWARD_SHOWN}.<init>"),
    ] {
        assert_contains(&callers, line);
    }
    assert_contains(&annotate(&file, &["--inclusive=yes"])?, "6,000,000,000 acme/Shop.java:acme.Shop.serve");
    Ok(())
}

fn inferno_reads_the_stacks_and_chromium_the_picture(_: &Jdk) -> Result<()> {
    let (shop, mut browser) = (Recording::shop()?, Browser::start()?);
    let awkward = AWKWARD_SHOWN.replace(';', r"\u{3b}");
    for (graph, frames, title) in [
        ("cpu", 5, format!("{awkward}.<init> (2,000,000,000 ns, 23.53%)")),
        ("calls", 5, "acme.Shop.price (300 calls, 46.15%)".into()),
        ("off-cpu", 5, "[blocked: sleep] (1,100,000,000 ns, 73.33%)".into()),
        ("locks", 4, format!("[monitor: {awkward}] (400,000,000 ns, 100.00%)")),
        ("alloc", 4, "[new byte[]] (30,000,000 bytes, 100.00%)".into()),
    ] {
        let mut options = flamegraph::Options::default();
        options.count_name = title.rsplit(' ').nth(1).unwrap().trim_end_matches(',').into();
        let folded = shop.text("out.folded", &["--graph", graph])?;
        flamegraph::from_lines(&mut options, folded.lines(), fs::File::create(shop.path("theirs.svg"))?)?;
        for picture in [shop.path("theirs.svg"), shop.render("ours.svg", &["--graph", graph])?] {
            browser.open(&picture)?;
            let titles = browser
                .value("[...document.querySelectorAll('#frames title')].map(one => one.textContent)")?;
            assert!(
                rows(&titles).count() == frames && rows(&titles).any(|one| *one == title),
                "{graph}: {titles}"
            );
        }
    }
    browser.open(&shop.render("blank.svg", &["--focus", "nothing"])?)?;
    assert_contains(&browser.texts("text")?.concat(), "there are no stacks to show");
    assert!(browser.incidents.is_empty(), "{:?}", browser.incidents);
    Ok(())
}

/// Chrome's trace viewer defines the format. Go's sources hold a copy of it.
fn chromes_viewer_reads_the_trace(_: &Jdk) -> Result<()> {
    let (shop, mut browser) = (Recording::shop()?, Browser::start()?);
    let trace = json!(shop.text("out.trace.json", &[])?);
    let folder = Path::new(output_of(Command::new("go").args(["env", "GOROOT"]))?.trim()).join("src");
    let find = |name| {
        output_of(
            Command::new("find").arg("-L").arg(&folder).args(["-name", name, "-exec", "cat", "{}", "+"]),
        )
    };
    let viewer =
        format!("<script>{}</script>{}", find("webcomponents.min.js")?, find("trace_viewer_full.html")?);
    fs::write(shop.path("viewer.html"), viewer)?;
    browser.open(&shop.path("viewer.html"))?;
    let tracks = browser.value(&format!(
        "{{ const model = new tr.Model(); new tr.importer.Import(model).importTraces([{trace}]);
            const slices = thread => thread.sliceGroup.slices.map(one => [one.title, one.duration, one.parentSlice?.title]);
            const tracks = Object.fromEntries(model.getAllThreads().map(thread => [thread.name.slice(0, 8), slices(thread)]));
            ({{...tracks, warnings: model.importWarnings, cores: model.getAllCounters()[0].series[0].samples[3].value}}) }}"
    ))?;
    assert_eq!((&tracks["warnings"], &tracks["cores"]), (&json!([]), &json!(0.85)));
    assert_eq!(tracks["main"], json!([["acme.Shop.serve", 70, null]]));
    assert_eq!(
        tracks["Safepoin"],
        (1..=10).map(|ms| json!(["Collect", ms, null])).collect::<serde_json::Value>()
    );
    let (serve, awkward) = ("acme.Shop.serve", format!("{AWKWARD_SHOWN}.<init>"));
    let tree = json!([
        [serve, 6000, null],
        ["acme.Shop.price", 3000, serve],
        [awkward, 2000, serve],
        ["acme.Shop.price", 2500, null]
    ]);
    assert_eq!(tracks["CPU time"], tree);
    Ok(())
}

fn real_counts_reach_the_readers(jdk: &Jdk) -> Result<()> {
    let mut jvm = Jvm::start(jdk.java().args(COUNTS))?;
    let options = [
        "-t",
        "Counts",
        "--budget",
        "off",
        "--graph",
        "calls",
        "-o",
        "a.pb.gz",
        "-o",
        "a.callgrind",
        "-o",
        "a.folded",
    ];
    let mut tracer = Tracer::attach(jvm.0.pid(), &options)?.0;
    jvm.play()?;
    tracer.signal(rustix::process::Signal::INT)?;
    ensure!(tracer.finish()?.success(), "{}", tracer.text());
    let file = |name| tracer.folder.path().join(name);

    // `deep` goes below the greatest depth of a stack, and must lose no call there.
    let calls = pprof(&["-top", "-sample_index=calls"], file("a.pb.gz"))?;
    for (method, count) in
        [(" Counts.fibonacci", "1973"), (" Counts.deep", "5001"), (" Counts.leaf(long)", "3000")]
    {
        let line = calls.lines().find(|line| line.ends_with(method));
        assert_eq!(line.and_then(|line| line.split_whitespace().next()), Some(count), "{calls}");
    }
    let callers = annotate(&file("a.callgrind"), &["--tree=caller"])?;
    assert_contains(&callers, "< Counts.java:Counts.pair (2,000x)");
    let stacks = output_of(Command::new("grep").arg("pair").arg(file("a.folded")))?;
    assert_contains(&stacks, "Counts.work;Counts.loop;Counts.pair;Counts.leaf(int) 2000");
    jvm.finish().map(drop)
}
