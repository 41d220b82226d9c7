//! pprof: <https://github.com/google/pprof/blob/main/proto/profile.proto>.
//!
//! Protocol buffers that follow each other make one message, so the samples are written one by one.

use super::{
    Measure, View, printable,
    stacks::{Labels, Node, Stacks},
    subtitle,
};
use crate::model::Profile;
use flate2::{Compression, write::GzEncoder};
use prost::{
    Message,
    encoding::{encode_varint, message},
};
use rustc_hash::FxHashMap;
use std::io::{self, Write};

const SAMPLE_FIELD: u32 = 2;
const BATCH_BYTES: usize = 1 << 18;

#[derive(Message)]
struct Tables {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(message, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, repeated, tag = "13")]
    comment: Vec<u64>,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Packed varints, innermost first.
    #[prost(bytes, tag = "1")]
    location_id: Vec<u8>,
    #[prost(int64, repeated, tag = "2")]
    value: Vec<i64>,
    /// A label's key and text have the same tags as a type's name and unit.
    #[prost(message, tag = "3")]
    label: Option<ValueType>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "5")]
    filename: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(message, tag = "4")]
    line: Option<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
}

/// It has no system name, or pprof would take `<init>` for a C++ template and cut it off.
#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    filename: u64,
    #[prost(uint64, tag = "5")]
    start_line: u64,
}

#[derive(Default)]
struct Strings(FxHashMap<String, u64>);

impl Strings {
    fn id(&mut self, text: &str) -> u64 {
        let next = self.0.len() as u64 + 1;
        if text.is_empty() { 0 } else { *self.0.entry(printable(text)).or_insert(next) }
    }

    fn pair(&mut self, (name, unit): (&str, &str)) -> ValueType {
        ValueType { name: self.id(name), unit: self.id(unit) }
    }

    fn table(self) -> Vec<String> {
        let mut table = vec![String::new(); self.0.len() + 1];
        self.0.into_iter().for_each(|(text, id)| table[id as usize] = text);
        table
    }
}

/// The names and units of a node's value, and of its count. Where Go has the same measure, they are Go's.
fn types(profile: &Profile, measure: Measure) -> &'static [(&'static str, &'static str)] {
    match measure {
        _ if measure.obstacle(profile).is_some() => &[],
        Measure::Cpu if Measure::Calls.obstacle(profile).is_some() => &[("cpu", "nanoseconds")],
        Measure::Cpu => &[("cpu", "nanoseconds"), ("calls", "count")],
        Measure::Calls => &[],
        Measure::OffCpu => &[("off_cpu", "nanoseconds")],
        Measure::Locks => &[("delay", "nanoseconds"), ("contentions", "count")],
        Measure::Alloc => &[("alloc_space", "bytes"), ("alloc_objects", "count")],
    }
}

/// Calls come with the CPU time. The first measure is the one that a viewer opens with.
pub fn render(
    profile: &Profile,
    view: &View<'_>,
    measures: &[Measure],
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut out = GzEncoder::new(out, Compression::fast());
    let (mut strings, mut labels) = (Strings::default(), Labels::new(profile));
    let all_types = measures.iter().flat_map(|&measure| types(profile, measure));
    let sample_type: Vec<_> = all_types.map(|&pair| strings.pair(pair)).collect();
    let threads: Vec<_> =
        profile.threads.iter().map(|thread| strings.pair(("thread", &thread.name))).collect();

    let (mut first_column, mut is_used) = (0, Vec::new());
    for &measure in measures.iter().filter(|&&measure| !types(profile, measure).is_empty()) {
        let stacks = Stacks::of(profile, measure, &mut labels).focused(profile, view);
        is_used.resize(labels.texts.len(), false);
        stacks.nodes[1..].iter().for_each(|node| is_used[node.label as usize] = true);
        let columns = first_column..first_column + types(profile, measure).len();
        first_column = columns.end;
        write_samples(&stacks, &mut out, |node, sample| {
            sample.value.resize(sample_type.len(), 0);
            for (cell, figure) in sample.value[columns.clone()].iter_mut().zip([node.value, node.count]) {
                *cell = figure.round() as i64;
            }
            sample.label = node.thread.map(|thread| threads[thread as usize]).filter(|label| label.unit != 0);
        })?;
    }

    let used = (1..).zip(&labels.texts).filter(|&(id, _)| is_used.get(id as usize - 1) == Some(&true));
    let function: Vec<_> = used
        .map(|(id, text)| {
            let method = profile.methods.get(id as usize - 1);
            let filename = strings.id(method.and_then(|method| method.source_file.as_deref()).unwrap_or(""));
            let start_line = method.and_then(|method| method.line).unwrap_or(0).into();
            Function { id, name: strings.id(text), filename, start_line }
        })
        .collect();
    let location = |&Function { id, .. }: &Function| Location {
        id,
        mapping_id: 1,
        line: Some(Line { function_id: id }),
    };
    let start_ns = profile.timeline.first().map_or(0, |step| step.start_ns);
    let tables = Tables {
        mapping: vec![Mapping { id: 1, filename: strings.id("java"), has_functions: true }],
        location: function.iter().map(location).collect(),
        time_nanos: profile.run.started_ns.saturating_add(start_ns),
        duration_nanos: profile.duration_ns,
        period_type: sample_type.first().copied(),
        period: 1,
        comment: [&subtitle(profile)]
            .into_iter()
            .chain(&profile.run.notes)
            .map(|text| strings.id(text))
            .collect(),
        default_sample_type: sample_type.first().map_or(0, |first| first.name),
        string_table: strings.table(),
        sample_type,
        function,
    };
    out.write_all(&tables.encode_to_vec())?;
    out.finish().map(drop)
}

/// In the order of a walk, since neighbours then share most of their stack, and compress well.
fn write_samples(stacks: &Stacks, out: &mut dyn Write, fill: impl Fn(&Node, &mut Sample)) -> io::Result<()> {
    let (mut sample, mut batch) = (Sample::default(), Vec::new());
    // Each id is spelt backwards, so that the whole stack can be turned round at once.
    let spell = |label: u32, stack: &mut Vec<u8>| {
        let start = stack.len();
        encode_varint(u64::from(label) + 1, stack);
        stack[start..].reverse();
    };
    stacks.walk(spell, |node, stack| {
        fill(node, &mut sample);
        if sample.value.iter().any(|&value| value != 0) {
            sample.location_id.clear();
            sample.location_id.extend(stack.iter().rev());
            message::encode(SAMPLE_FIELD, &sample, &mut batch);
        }
        if batch.len() >= BATCH_BYTES {
            out.write_all(&batch)?;
            batch.clear();
        }
        Ok(())
    })?;
    out.write_all(&batch)
}
