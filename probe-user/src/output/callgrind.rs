//! Callgrind's format, for KCachegrind: <https://valgrind.org/docs/manual/cl-format.html>.

use super::{names::Names, printable, subtitle};
use crate::{
    analysis::Analysis,
    model::{Method, Source},
};
use rustc_hash::FxHashMap;
use std::io::{self, Write};

/// Stands for the caller of calls that have none, so that every call is counted.
const NO_CALLER: &str = "[no known caller]";

/// A name is spelt out once, and known by its number from then on.
#[derive(Default)]
struct Abbreviations<'a>(FxHashMap<&'a str, usize>);

impl<'a> Abbreviations<'a> {
    fn write(&mut self, key: &str, name: &'a str, out: &mut dyn Write) -> io::Result<()> {
        let next = self.0.len() + 1;
        match *self.0.entry(name).or_insert(next) {
            new if new == next => writeln!(out, "{key}=({new}) {name}"),
            known => writeln!(out, "{key}=({known})"),
        }
    }
}

/// Below the folders of its package. Only a plain name is used, since viewers open the file.
fn file(method: &Method) -> String {
    let is_plain =
        |text: &str| text.chars().all(|letter| letter.is_alphanumeric() || "._-$".contains(letter));
    let package = method.class.split('.').rev().skip(1).filter(|part| !part.is_empty() && is_plain(part));
    match method.source_file.as_deref() {
        Some(file) if file.starts_with(char::is_alphanumeric) && is_plain(file) => {
            package.fold(file.into(), |path, folder| format!("{folder}/{path}"))
        }
        _ => "???".into(),
    }
}

pub fn render(analysis: &Analysis<'_>, out: &mut dyn Write) -> io::Result<()> {
    let profile = analysis.profile;
    writeln!(out, "# callgrind format\nversion: 1\ncreator: jvmprobe {}", env!("CARGO_PKG_VERSION"))?;
    writeln!(out, "pid: {}\ncmd: {}", profile.run.jvm.pid, printable(&profile.run.jvm.command.join(" ")))?;
    writeln!(out, "desc: Run: {}", subtitle(profile))?;
    if profile.run.source != Source::Usdt {
        writeln!(out, "desc: Calls: an edge whose calls were not counted shows 1")?;
    }
    let own: Vec<_> = analysis.methods.iter().map(|figures| figures.self_cpu.ns.round() as u64).collect();
    let total = own.iter().copied().fold(0, u64::saturating_add);
    writeln!(
        out,
        "positions: line\nevent: CPU_ns : CPU time in nanoseconds\nevents: CPU_ns\nsummary: {total}"
    )?;

    let names = Names::new(&profile.methods).all();
    let files: Vec<_> = profile.methods.iter().map(file).collect();
    let (mut short_names, mut short_files) = (Abbreviations::default(), Abbreviations::default());
    let line = |id: u32| profile.methods[id as usize].line.unwrap_or(0);
    let mut edges =
        analysis.edges.iter().filter(|edge| edge.caller.is_some() || edge.calls.is_some()).peekable();
    for caller in [None].into_iter().chain((0..names.len() as u32).map(Some)) {
        writeln!(out)?;
        short_files.write("fl", caller.map_or("???", |id| &files[id as usize]), out)?;
        short_names.write("fn", caller.map_or(NO_CALLER, |id| &names[id as usize]), out)?;
        let mut rest = caller.map_or(0, |id| own[id as usize]);
        for (&(_, line), ns) in
            caller.into_iter().flat_map(|id| profile.lines.range((id, 0)..=(id, u32::MAX)))
        {
            let ns = rest.min(ns.round() as u64);
            rest -= ns;
            writeln!(out, "{line} {ns}")?;
        }
        writeln!(out, "{} {rest}", caller.map_or(0, line))?;
        while let Some(edge) = edges.next_if(|edge| edge.caller == caller) {
            short_files.write("cfi", &files[edge.callee as usize], out)?;
            short_names.write("cfn", &names[edge.callee as usize], out)?;
            let site = caller.map_or(0, |id| profile.call_lines(id, edge.callee).next().unwrap_or(line(id)));
            // After `calls=0`, readers take the callee's time for the caller's own.
            let (calls, ns) = (edge.calls.unwrap_or(0).max(1), edge.total.cpu.ns.round() as u64);
            writeln!(out, "calls={calls} {}\n{site} {ns}", line(edge.callee))?;
        }
    }
    Ok(())
}
