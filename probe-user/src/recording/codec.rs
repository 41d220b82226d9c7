//! A chunk as bytes: its four long lists as columns of numbers, and the rest as JSON.
//!
//! Columns compress several times better than rows. JSON lets old files stay readable when a field is added.

use crate::model::{Chunk, Counts, Frame, Node, Probe, Spot};
use anyhow::{Context, Result, ensure};
use std::{array::from_fn, mem::take};

type Column = Vec<i64>;
type Payload = (String, [Column; 4], [Column; 3], [Column; 6], [Column; 7]);

/// Which columns of each table hold the difference from the row above.
const NODES: [bool; 4] = [true, true, true, false];
const FRAMES: [bool; 3] = [true, false, false];
const COUNTS: [bool; 6] = [true, false, false, false, false, false];
const SAMPLES: [bool; 7] = [true, true, true, false, false, false, false];

fn cell(id: Option<u32>) -> i64 {
    id.map_or(-1, i64::from)
}

fn id(cell: i64) -> Option<u32> {
    cell.try_into().ok()
}

fn columns<const N: usize>(rows: impl Iterator<Item = [i64; N]>, is_relative: [bool; N]) -> [Column; N] {
    let (mut columns, mut above) = (from_fn(|_| Column::new()), [0; N]);
    for row in rows {
        for (index, column) in columns.iter_mut().enumerate() {
            column.push(row[index].wrapping_sub(if is_relative[index] { above[index] } else { 0 }));
        }
        above = row;
    }
    columns
}

fn rows<const N: usize, T>(
    columns: [Column; N],
    is_relative: [bool; N],
    parse: impl Fn([i64; N]) -> Option<T>,
) -> Result<Vec<T>> {
    ensure!(columns.iter().all(|column| column.len() == columns[0].len()), "its columns differ in length");
    let mut above = [0; N];
    let row = |row: usize| {
        above = from_fn(|index| {
            columns[index][row].wrapping_add(if is_relative[index] { above[index] } else { 0 })
        });
        parse(above)
    };
    (0..columns[0].len()).map(row).collect::<Option<_>>().context("an id is out of range")
}

pub fn encode(chunk: &Chunk) -> Result<Vec<u8>> {
    let mut rest = chunk.clone();
    let nodes =
        take(&mut rest.definitions.nodes).into_iter().map(|Node { tree, parent, method, after_gap }| {
            [tree.into(), cell(parent), method.into(), after_gap.into()]
        });
    let frames = take(&mut rest.definitions.frames)
        .into_iter()
        .map(|Frame { parent, method, line }| [cell(parent), method.into(), cell(line)]);
    let counts = take(&mut rest.figures.counts).into_iter().map(|(node, counts)| {
        let Counts { calls, throws, cpu_ns, off_cpu_ns, repaired } = counts;
        [node.into(), calls as i64, throws, cpu_ns as i64, off_cpu_ns as i64, repaired.into()]
    });
    let samples = take(&mut rest.figures.samples).into_iter().map(|(spot, count)| {
        let Spot { thread, node, stack, probe, entry } = spot;
        let (probe, (callee, caller)) = (probe.map(|probe| probe as u32), entry.unzip());
        [cell(thread), cell(node), cell(stack), cell(probe), cell(callee), cell(caller), count as i64]
    });
    let payload: Payload = (
        serde_json::to_string(&rest)?,
        columns(nodes, NODES),
        columns(frames, FRAMES),
        columns(counts, COUNTS),
        columns(samples, SAMPLES),
    );
    Ok(postcard::to_stdvec(&payload)?)
}

pub fn decode(bytes: &[u8]) -> Result<Chunk> {
    let (rest, nodes, frames, counts, samples): Payload = postcard::from_bytes(bytes)?;
    let mut chunk: Chunk = serde_json::from_str(&rest)?;
    chunk.definitions.nodes = rows(nodes, NODES, |[tree, parent, method, after_gap]| {
        Some(Node { tree: id(tree)?, parent: id(parent), method: id(method)?, after_gap: after_gap != 0 })
    })?;
    chunk.definitions.frames = rows(frames, FRAMES, |[parent, method, line]| {
        Some(Frame { parent: id(parent), method: id(method)?, line: id(line) })
    })?;
    chunk.figures.counts = rows(counts, COUNTS, |[node, calls, throws, cpu_ns, off_cpu_ns, repaired]| {
        let [calls, cpu_ns, off_cpu_ns] = [calls, cpu_ns, off_cpu_ns].map(i64::cast_unsigned);
        Some((id(node)?, Counts { calls, throws, cpu_ns, off_cpu_ns, repaired: repaired != 0 }))
    })?;
    chunk.figures.samples = rows(samples, SAMPLES, |[thread, node, stack, probe, callee, caller, count]| {
        let probe = [Probe::Entry, Probe::Return].into_iter().find(|&known| known as i64 == probe);
        let entry = id(callee).zip(id(caller));
        Some((Spot { thread: id(thread), node: id(node), stack: id(stack), probe, entry }, count as u64))
    })?;
    Ok(chunk)
}
