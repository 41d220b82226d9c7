//! Recordings that are cut short, corrupt, hostile or old.

use super::{
    Filter, Writer, codec,
    file::{Reader, VERSION},
    load,
};
use crate::{
    ledger::Ledger,
    model::{Chunk, Counts, Frame, Node, Probe, Profile, Spot},
    output::{Findings, Format, Measure, View},
};
use anyhow::Result;
use flate2::read::GzDecoder;
use jvmprobe_tests::{synthetic, workspace};
use proptest::prelude::*;
use serde_json::Value;
use std::{fs, sync::LazyLock};

const EXTREMES: [&str; 9] =
    ["0", "1", "2", "5", "-1", "4294967295", "9223372036854775808", "18446744073709551615", "1e308"];

static SHOP: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let file = tempfile::NamedTempFile::new().unwrap();
    synthetic::shop(file.path(), 5, 1).unwrap();
    fs::read(file).unwrap()
});

fn chunks(bytes: &[u8]) -> Result<Vec<Chunk>> {
    let mut chunks = Vec::new();
    Reader::open(bytes)?.read(None, &mut |chunk| chunks.push(chunk))?;
    Ok(chunks)
}

fn sum(chunks: Vec<Chunk>) -> Profile {
    let mut ledger = Ledger::default();
    chunks.into_iter().for_each(|chunk| ledger.add(chunk));
    ledger.profile()
}

fn render(profile: &Profile, format: Format, measure: Measure) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    format.render(&Findings::of(profile), &View { focus: &[], width: 100, measure }, &mut out)?;
    Ok(out)
}

#[test]
fn a_file_cut_anywhere_opens_up_to_its_last_whole_chunk() {
    let (mut file, mut ends) = (Vec::new(), Vec::new());
    let all = chunks(&SHOP).unwrap();
    for count in 1..=all.len() {
        file.clear();
        let mut writer = Writer::new(&mut file);
        all[..count].iter().for_each(|chunk| writer.append(chunk).unwrap());
        ends.push(file.len());
    }
    for length in 0..=file.len() {
        // The first chunk has only definitions.
        let seconds = ends.iter().filter(|&&end| end <= length).count().checked_sub(1);
        let profile = chunks(&file[..length]).ok().map(sum);
        assert_eq!(
            profile.as_ref().map(|profile| profile.duration_ns as usize / 1_000_000_000),
            seconds,
            "{length}"
        );
        assert!(profile.is_none_or(|profile| profile.run.notes.last().unwrap().contains("cut short")));
    }
    file.extend([0; 4096]);
    assert_eq!(sum(chunks(&file).unwrap()).duration_ns, 5_000_000_000);
}

#[test]
fn a_changed_bit_never_gives_another_figure() {
    let encoded =
        |chunks: Vec<Chunk>| chunks.iter().map(|chunk| codec::encode(chunk).unwrap()).collect::<Vec<_>>();
    let whole = encoded(chunks(&SHOP).unwrap());
    for at in 0..SHOP.len() {
        let mut file = SHOP.clone();
        file[at] ^= 1 << (at % 8);
        // gzip's header has some bytes that mean nothing.
        assert!(chunks(&file).map_or(true, |read| encoded(read) == whole), "byte {at}");
    }
    assert!(chunks(&SHOP.repeat(2)).is_err());
}

fn numbers<'a>(value: &'a mut Value, found: &mut Vec<&'a mut Value>) {
    match value {
        Value::Number(_) => found.push(value),
        Value::Array(items) => items.iter_mut().for_each(|item| numbers(item, found)),
        Value::Object(fields) => fields.values_mut().for_each(|field| numbers(field, found)),
        _ => {}
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn columns_give_back_their_rows(rows in prop::collection::vec(any::<([u32; 3], [Option<u32>; 3], [u64; 3], bool)>(), 0..20)) {
        let mut chunk = Chunk::default();
        for ([tree, method, other], [parent, line, thread], [calls, cpu_ns, off_cpu_ns], flag) in rows {
            chunk.definitions.nodes.push(Node { tree, parent, method, after_gap: flag });
            chunk.definitions.frames.push(Frame { parent, method, line });
            chunk.figures.counts.push((other, Counts { calls, throws: !calls as i64, cpu_ns, off_cpu_ns, repaired: flag }));
            let probe = line.map(|_| if flag { Probe::Entry } else { Probe::Return });
            chunk.figures.samples.push((Spot { thread, node: parent, stack: line, probe, entry: flag.then_some((method, other)) }, calls));
        }
        let read = codec::decode(&codec::encode(&chunk).unwrap()).unwrap();
        prop_assert_eq!(serde_json::to_value(read).unwrap(), serde_json::to_value(chunk).unwrap());
    }

    /// Ids that refer to nothing or to themselves, and figures at their limits.
    #[test]
    fn any_numbers_render_in_every_format(
        changes in prop::collection::vec(
            (any::<prop::sample::Index>(), prop::sample::select(&EXTREMES[..])),
            1..60,
        ),
        by_thread: bool,
        measure in prop::sample::select(&Measure::ALL[..]),
    ) {
        let mut values = serde_json::to_value(chunks(&SHOP).unwrap()).unwrap();
        for (place, number) in changes {
            let (before, mut found) = (values.clone(), Vec::new());
            numbers(&mut values, &mut found);
            **place.get_mut(&mut found) = number.parse().unwrap();
            if serde_json::from_value::<Vec<Chunk>>(values.clone()).is_err() {
                values = before;
            }
        }
        let mut hostile: Vec<Chunk> = serde_json::from_value(values).unwrap();
        let filter = Filter { threads: vec![globset::Glob::new("main").unwrap().compile_matcher()], ..Filter::default() };
        let mut survey = filter.survey();
        hostile.iter().for_each(|chunk| survey.add(chunk.clone()));
        if let Some(sieve) = survey.sieve().ok().filter(|_| by_thread) {
            hostile = hostile.into_iter().map(|chunk| sieve.apply(chunk)).collect();
        }
        let profile = sum(hostile);
        for (extension, format) in Format::EXTENSIONS {
            let out = render(&profile, format, measure).unwrap();
            prop_assert!(extension == ".pb.gz" || !out.contains(&0x1b), "{extension}");
        }
    }
}

/// What a JSON report takes from the recording as it is. Estimates are left out, since analysis may improve.
fn facts(report: &Value) -> Vec<String> {
    let lists = [
        ("methods", &["class", "name", "descriptor", "calls", "throws"][..]),
        ("threads", &["tid", "name", "alive", "parent", "cpu_ns"]),
        ("locks", &["kind", "class", "max_wait_ns"]),
        ("safepoints", &["operation", "start_ns", "total_ns", "sync_ns"]),
        ("allocations", &["class", "thread"]),
        ("object_calls", &["callee_object", "calls"]),
        ("slow_calls", &["thread", "start_ns", "wall_ns", "lock_ns"]),
    ];
    let mut facts = Vec::from(["source", "duration_ns", "jvm"].map(|key| report[key].to_string()));
    for (list, fields) in lists {
        let rows =
            report[list].as_array().filter(|rows| !rows.is_empty()).unwrap_or_else(|| panic!("no {list}"));
        facts.extend(
            rows.iter()
                .map(|row| fields.iter().map(|&field| row[field].clone()).collect::<Value>().to_string()),
        );
    }
    facts.sort_unstable();
    facts
}

/// Beside each recording lies the JSON report that the live run wrote.
#[test]
fn the_fixture_of_every_version_gives_its_live_report() {
    for version in 1..=VERSION {
        let stem = workspace().join(format!("tests/recordings/version-{version}"));
        let profile = load(&stem.with_extension("jvmprobe"), &Filter::default()).unwrap();
        let live: Value =
            serde_json::from_reader(GzDecoder::new(fs::File::open(stem.with_extension("json.gz")).unwrap()))
                .unwrap();
        let report: Value =
            serde_json::from_slice(&render(&profile, Format::Json, Measure::Cpu).unwrap()).unwrap();
        assert_eq!(facts(&report), facts(&live), "version {version}");
    }
}
