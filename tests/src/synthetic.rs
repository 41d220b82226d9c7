//! Recordings with known contents. They are written from `docs/recording.md`, with none of jvmprobe's code.

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use std::{fs, io::Write, path::Path};

/// Markup, a terminal's escape, a folded stack's separators, and a line break.
pub const AWKWARD: &str = "</script><img src=x onerror=alert(1)>&amp;\"\\;\u{1b}[2J\n# 7";
/// As a report shows it.
pub const AWKWARD_SHOWN: &str = r#"</script><img src=x onerror=alert(1)>&amp;"\;\u{1b}[2J\n# 7"#;

const MS: i64 = 1_000_000;
const SECOND: i64 = 1000 * MS;
const NONE: i64 = -1;

#[derive(Default)]
struct Chunk {
    definitions: Value,
    figures: Value,
    nodes: Vec<[i64; 4]>,
    frames: Vec<[i64; 3]>,
    counts: Vec<[i64; 6]>,
    samples: Vec<[i64; 7]>,
}

/// The first `relative` columns hold differences.
fn columns<const N: usize>(rows: &[[i64; N]], relative: usize) -> [Vec<i64>; N] {
    std::array::from_fn(|column| {
        let above = |row: usize| if row > 0 && column < relative { rows[row - 1][column] } else { 0 };
        (0..rows.len()).map(|row| rows[row][column] - above(row)).collect()
    })
}

fn write(path: &Path, chunks: impl Iterator<Item = Chunk>) -> Result<()> {
    let mut file = b"JVMPROBE\x01\0\0\0".to_vec();
    let mut frame = |body: &[u8]| {
        let length = body.len() as u32;
        file.extend([&length.to_le_bytes(), &(!length).to_le_bytes(), body].concat());
    };
    for Chunk { definitions, figures, nodes, frames, counts, samples } in chunks {
        let rest = json!({"definitions": definitions, "figures": figures}).to_string();
        let tables = (columns(&nodes, 3), columns(&frames, 1), columns(&counts, 1), columns(&samples, 3));
        let mut packer = GzEncoder::new(Vec::new(), Compression::default());
        packer.write_all(&postcard::to_stdvec(&(rest, tables))?)?;
        frame(&packer.finish()?);
    }
    frame(&[]);
    Ok(fs::write(path, file)?)
}

/// A shop. In each second, with `speed` as 1:
///
/// ```text
/// main     Shop.serve, 10 calls, 100 ms   > Shop.price, 30 calls, 300 ms
///                                         > AWKWARD.<init>, 20 calls, 200 ms
/// AWKWARD  Shop.price, 5 calls, 250 ms
/// ```
///
/// `main` also waits 40 ms in `Shop.price` for a lock that the other holds, and 110 ms asleep, and allocates 3 MB.
/// Second `n`, from 0, has a pause of `n + 1` ms. The fifth has a slow call. `speed` scales the calls and CPU time
/// of `Shop.price` on `main`.
pub fn shop(path: &Path, seconds: i64, speed: i64) -> Result<()> {
    let method = |class, name| json!({"class": class, "name": name, "descriptor": "()V", "traced": true, "source_file": "Shop.java", "line": 7});
    let definitions = json!({
        "run": {
            "source": "Weave", "jvm": {"pid": 77, "version": "17", "command": ["java", "Shop", AWKWARD]}, "woven": 3,
            "has_safepoints": true, "allocations": "Sampled", "notes": [AWKWARD],
            "slow": {"threshold_ns": 50 * MS, "resolution_ns": MS, "kept": 10},
        },
        "methods": [[0, method("acme.Shop", "serve")], [1, method("acme.Shop", "price")], [2, method(AWKWARD, "<init>")]],
        "threads": [[0, {"tid": 78, "name": "main"}], [1, {"tid": 79, "name": AWKWARD, "parent": 0, "start": 0}]],
        "trees": [[0, 0], [1, 1]],
    });
    let first = Chunk {
        definitions,
        figures: json!({}),
        nodes: vec![[0, NONE, 0, 0], [0, 0, 1, 0], [0, 0, 2, 0], [1, NONE, 1, 0]],
        frames: vec![[NONE, 0, 8], [0, 1, 9], [NONE, 1, 9]],
        ..Chunk::default()
    };
    // Thread, calls and milliseconds.
    let nodes = [[0, 10, 100], [0, 30 * speed, 300 * speed], [0, 20, 200], [1, 5, 250]];
    let second = |second: i64| Chunk {
        definitions: json!({}),
        figures: shop_figures(second, speed),
        counts: (0..).zip(nodes).map(|(node, [_, calls, _])| [node, calls, 0, 0, 0, 0]).collect(),
        samples: (0..)
            .zip(nodes)
            .map(|(node, [thread, _, ms])| [thread, node, NONE, NONE, NONE, NONE, ms])
            .collect(),
        ..Chunk::default()
    };
    write(path, [first].into_iter().chain((0..seconds).map(second)))
}

fn shop_figures(second: i64, speed: i64) -> Value {
    let start_ns = second * SECOND;
    let lock = json!({"state": "Monitor", "subject": AWKWARD, "stack": 1, "holder": 1, "holder_stack": 2});
    let slow_call = json!({
        "method": 0, "thread": 0, "start_ns": start_ns, "times": {"cpu_ns": 30 * MS, "lock_ns": 40 * MS}, "stack": 0,
        "is_running": false, "activities": [[{"state": "Running", "stack": 0}, 30 * MS], [lock, 40 * MS]],
    });
    let main = json!({"cpu_ns": (300 + 300 * speed) * MS, "lock_ns": 40 * MS, "other_wait_ns": 110 * MS});
    json!({
        "start_ns": start_ns, "end_ns": start_ns + SECOND,
        "times": [[0, {"times": main, "lock_waits": 2, "lock_wait_ns": 40 * MS}], [1, {"times": {"cpu_ns": 250 * MS}}]],
        "waits": [
            {"thread": 0, "activity": lock, "count": 2, "ns": 40 * MS, "max_ns": 25 * MS},
            {"thread": 0, "activity": {"state": "Other", "subject": "sleep", "stack": 0}, "count": 1, "ns": 110 * MS},
        ],
        "safepoints": [{"operation": "Collect", "start_ns": start_ns + 500 * MS, "total_ns": (second + 1) * MS, "last": {"thread": 1, "was_descheduled": false}}],
        "allocations": [{"thread": 0, "class": "byte[]", "stack": 1, "bytes": 3_000_000, "objects": 1000, "samples": 6}],
        "slow_calls": if second == 4 { json!([slow_call]) } else { json!([]) },
    })
}

/// A random call tree in which every context has CPU time, and has calls too if `is_counted`. Each method calls
/// up to eight others. Returns the mean depth.
pub fn large(path: &Path, methods: i64, contexts: i64, is_counted: bool) -> Result<f64> {
    const CHUNKS: i64 = 20;
    let mut random = fastrand::Rng::with_seed(1);
    // Each context's parent, method, depth and number of children.
    let mut tree: Vec<[i64; 4]> = vec![[NONE, 0, 1, 0]];
    while (tree.len() as i64) < contexts {
        let parent = random.usize(tree.len() * 2 / 5..tree.len());
        let [_, caller, depth, children] = tree[parent];
        if children < 8 {
            tree[parent][3] += 1;
            tree.push([parent as i64, (caller * 7919 + children * 6271 + 1) % methods, depth + 1, 0]);
        }
    }
    let named = (0..methods).map(|id| {
        let class = format!("com.acme.part{}.Service{}", id / 1000, id / 10);
        json!([id, {"class": class, "name": format!("handle{}", id % 10), "descriptor": "(J)V", "traced": is_counted}])
    });
    let mut definitions = Some(json!({
        "run": {"source": if is_counted { "Weave" } else { "Sample" }}, "methods": named.collect::<Value>(),
        "threads": [[0, {"tid": 1, "name": "main"}]], "trees": [[0, 0]],
    }));
    let chunks = (0..CHUNKS).map(|second| {
        let (mut chunk, mut samples) =
            (Chunk { definitions: definitions.take().unwrap_or(json!({})), ..Chunk::default() }, 0);
        for id in contexts * second / CHUNKS..contexts * (second + 1) / CHUNKS {
            let ([parent, method, ..], count) = (tree[id as usize], random.i64(1..10));
            samples += count;
            if is_counted {
                chunk.nodes.push([0, parent, method, 0]);
                chunk.counts.push([id, random.i64(1..10_000), 0, 0, 0, 0]);
                chunk.samples.push([0, id, NONE, NONE, NONE, NONE, count]);
            } else {
                chunk.frames.push([parent, method, method % 300 + 1]);
                chunk.samples.push([0, NONE, id, NONE, NONE, NONE, count]);
            }
        }
        let times = json!([[0, {"times": {"cpu_ns": samples * 10_000}}]]);
        chunk.figures = json!({"start_ns": second * SECOND, "end_ns": (second + 1) * SECOND, "times": times});
        chunk
    });
    write(path, chunks)?;
    Ok(tree.iter().map(|context| context[2] as f64).sum::<f64>() / contexts as f64)
}
