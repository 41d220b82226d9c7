//! What changed between two recordings, for each method and edge, by the second.

mod text;

use crate::{
    analysis::Analysis,
    cli::Diff,
    destination::{self, OutputFile},
    model::{Cpu, Kind, Method, Profile, Source},
    output::{DEFAULT_WIDTH, Format},
    plan::Pattern,
    recording::{self, Filter},
};
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::{collections::BTreeMap, io::Write};

/// A figure for each second of the old run and of the new one. `None` where it was not measured.
#[derive(Clone, Copy, Default, Serialize)]
struct Change {
    old: Option<f64>,
    new: Option<f64>,
    /// Half the 95% interval of the difference; 0 for counts.
    margin: f64,
}

impl Change {
    fn add(&mut self, side: usize, per_second: f64, cpu: Cpu) {
        *[&mut self.old, &mut self.new][side].get_or_insert(0.0) += cpu.ns * per_second;
        // `hypot` would need glibc 2.35.
        self.margin = (self.margin.powi(2) + (cpu.margin_ns() * per_second).powi(2)).sqrt();
    }

    fn difference(self) -> Option<f64> {
        Some(self.new? - self.old?)
    }
}

#[derive(Clone, Copy, Serialize)]
struct Figures {
    calls_per_s: Change,
    /// An edge has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    self_cpu_ns_per_s: Option<Change>,
    total_cpu_ns_per_s: Change,
    /// False if a count covers only part of its run.
    exact: bool,
}

/// What one run says of a method or an edge.
struct Seen {
    calls: Option<u64>,
    is_exact: bool,
    self_cpu: Option<Cpu>,
    total_cpu: Cpu,
}

impl Figures {
    /// What was never seen took no time.
    fn new(is_method: bool) -> Self {
        let none = Change { old: Some(0.0), new: Some(0.0), margin: 0.0 };
        let self_cpu_ns_per_s = is_method.then_some(none);
        Self { calls_per_s: Change::default(), self_cpu_ns_per_s, total_cpu_ns_per_s: none, exact: true }
    }

    fn add(&mut self, side: usize, per_second: f64, seen: Seen) {
        if let Some(calls) = seen.calls {
            self.calls_per_s.add(side, per_second, Cpu { ns: calls as f64, variance: 0.0 });
            self.exact &= seen.is_exact;
        }
        if let (Some(change), Some(cpu)) = (&mut self.self_cpu_ns_per_s, seen.self_cpu) {
            change.add(side, per_second, cpu);
        }
        self.total_cpu_ns_per_s.add(side, per_second, seen.total_cpu);
    }

    /// A run that counted calls, and has none here, made none. That is unknown if it saw the callee uncounted.
    fn fill_calls(&mut self, could_count: [bool; 2]) {
        let Change { old, new, .. } = &mut self.calls_per_s;
        if old.is_some() || new.is_some() {
            (*old, *new) = (old.or(could_count[0].then_some(0.0)), new.or(could_count[1].then_some(0.0)));
        }
    }
}

struct Comparison<'a> {
    profiles: &'a [Profile; 2],
    /// Those of both runs. The maps below use their indices.
    methods: Vec<Method>,
    by_method: BTreeMap<u32, Figures>,
    by_edge: BTreeMap<(Option<u32>, u32), Figures>,
}

/// What stays the same from one JVM to the next. A lambda's class has a number and an address that do not.
fn identity(method: &Method) -> Method {
    let lambda = method.class.find("$$Lambda").map(|start| start + "$$Lambda".len());
    let hidden = ["/0x", ".0x", "+0x"].iter().find_map(|mark| method.class.find(mark));
    let end = lambda.or(hidden).filter(|_| method.kind == Kind::Java).unwrap_or(method.class.len());
    let (class, name, descriptor) =
        (method.class[..end].into(), method.name.clone(), method.descriptor.clone());
    Method { kind: method.kind, class, name, descriptor, ..Method::default() }
}

impl<'a> Comparison<'a> {
    fn of(profiles: &'a [Profile; 2], focus: &[Pattern]) -> Self {
        let mut methods: Vec<_> =
            profiles.iter().flat_map(|profile| &profile.methods).map(identity).collect();
        methods.sort_unstable();
        methods.dedup();
        let ids: FxHashMap<_, _> = methods.iter().zip(0u32..).collect();
        let (mut by_method, mut by_edge) = (BTreeMap::new(), BTreeMap::new());
        let mut could_count =
            vec![profiles.each_ref().map(|profile| profile.run.source != Source::Sample); ids.len()];
        for (side, profile) in profiles.iter().enumerate() {
            let (analysis, per_second) = (Analysis::of(profile), 1e9 / profile.duration_ns as f64);
            let ids: Vec<_> = profile.methods.iter().map(|method| ids[&identity(method)]).collect();
            for ((method, figures), &id) in profile.methods.iter().zip(&analysis.methods).zip(&ids) {
                could_count[id as usize][side] &= method.traced;
                let (calls, is_exact) = (method.traced.then_some(figures.calls), !method.partial);
                let seen =
                    Seen { calls, is_exact, self_cpu: Some(figures.self_cpu), total_cpu: figures.total.cpu };
                by_method.entry(id).or_insert(Figures::new(true)).add(side, per_second, seen);
            }
            for edge in &analysis.edges {
                let key = (edge.caller.map(|caller| ids[caller as usize]), ids[edge.callee as usize]);
                let seen = Seen {
                    calls: edge.calls,
                    is_exact: edge.exact,
                    self_cpu: None,
                    total_cpu: edge.total.cpu,
                };
                by_edge.entry(key).or_insert(Figures::new(false)).add(side, per_second, seen);
            }
        }
        let is_wanted =
            |method: &Method| focus.iter().any(|pattern| pattern.matches(&method.qualified_name()));
        let wanted: Vec<_> = methods.iter().map(|method| focus.is_empty() || is_wanted(method)).collect();
        by_method.retain(|&id, figures| {
            figures.fill_calls(could_count[id as usize]);
            wanted[id as usize]
        });
        by_edge.retain(|&(caller, callee), figures| {
            figures.fill_calls(could_count[callee as usize]);
            caller.into_iter().chain([callee]).any(|id| wanted[id as usize])
        });
        Self { profiles, methods, by_method, by_edge }
    }

    fn json(&self, out: &mut dyn Write) -> std::io::Result<()> {
        #[derive(Serialize)]
        struct Row<'a, Key> {
            #[serde(flatten)]
            key: Key,
            #[serde(flatten)]
            figures: &'a Figures,
        }
        #[derive(Serialize)]
        struct Name<'a> {
            class: &'a str,
            name: &'a str,
            descriptor: &'a str,
        }
        #[derive(Serialize)]
        struct Pair<'a> {
            caller: Option<Name<'a>>,
            callee: Name<'a>,
        }
        #[derive(Serialize)]
        struct Document<'a> {
            schema: u32,
            old: serde_json::Value,
            new: serde_json::Value,
            methods: Vec<Row<'a, Name<'a>>>,
            edges: Vec<Row<'a, Pair<'a>>>,
        }
        let name = |id: u32| {
            let Method { class, name, descriptor, .. } = &self.methods[id as usize];
            Name { class, name, descriptor }
        };
        let [old, new] = self.profiles.each_ref().map(|profile| {
            serde_json::json!({"source": profile.run.source.name(), "duration_ns": profile.duration_ns, "cpu_ns": profile.cpu_ns()})
        });
        let methods = self.by_method.iter().map(|(&id, figures)| Row { key: name(id), figures }).collect();
        let edges = self.by_edge.iter().map(|(&(caller, callee), figures)| Row {
            key: Pair { caller: caller.map(name), callee: name(callee) },
            figures,
        });
        serde_json::to_writer_pretty(
            &mut *out,
            &Document { schema: 1, old, new, methods, edges: edges.collect() },
        )?;
        writeln!(out)
    }
}

pub fn run(options: &Diff) -> Result<()> {
    let mut taken = vec![options.old.as_path(), &options.new];
    let files =
        options.output.iter().map(|(path, format)| Ok((OutputFile::open(path, &mut taken)?, *format)));
    let files = files.collect::<Result<Vec<_>>>()?;
    let load = |path| {
        let profile = recording::load(path, &Filter::default())?;
        ensure!(profile.duration_ns > 0, "{} covers no time, so it has no rates to compare", path.display());
        Ok(profile)
    };
    let profiles = [load(&options.old)?, load(&options.new)?];
    let comparison = Comparison::of(&profiles, &options.focus);
    ensure!(
        options.focus.is_empty() || !comparison.by_method.is_empty(),
        "--focus matches no method in either recording"
    );
    if files.is_empty() {
        destination::print(|width, out| text::render(&comparison, width, out))?;
    }
    files.into_iter().try_for_each(|(mut file, format)| {
        file.fill(|out| match format {
            Format::Json => comparison.json(out),
            _ => text::render(&comparison, DEFAULT_WIDTH, out),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Context;

    /// Each row is a class, its calls if they were counted, and its CPU time. The first calls the others.
    fn profile(seconds: u64, rows: &[(&str, Option<u64>, f64)]) -> Profile {
        let mut profile = Profile { duration_ns: seconds * 1_000_000_000, ..Profile::default() };
        profile.run.source = Source::Weave;
        for (method, &(class, calls, ns)) in (0..).zip(rows) {
            profile.methods.push(Method {
                class: class.into(),
                traced: calls.is_some(),
                ..Method::default()
            });
            let (parent, calls, cpu) =
                ((method > 0).then_some(0), calls.unwrap_or(0), Cpu { ns, variance: ns });
            profile.contexts.push(Context { parent, method, calls, cpu, ..Context::default() });
        }
        profile
    }

    #[test]
    fn rates_are_by_the_second_and_unknown_counts_stay_unknown() {
        let profiles = [
            profile(
                2,
                &[
                    ("A", Some(2), 36.0),
                    ("B", Some(8), 4.0),
                    ("C", Some(6), 2.0),
                    ("D$$Lambda$7/0x01", None, 2.0),
                ],
            ),
            profile(4, &[("A", Some(12), 256.0), ("B", None, 4.0), ("D$$Lambda$9/0x02", None, 4.0)]),
        ];
        let comparison = Comparison::of(&profiles, &[]);
        let pair = |change: Change| (change.old, change.new);
        let calls: Vec<_> = comparison.by_method.values().map(|figures| pair(figures.calls_per_s)).collect();
        assert_eq!(calls, [(Some(1.0), Some(3.0)), (Some(4.0), None), (Some(3.0), Some(0.0)), (None, None)]);
        let own = comparison.by_method[&0].self_cpu_ns_per_s.unwrap();
        assert_eq!(pair(own), (Some(18.0), Some(64.0)));
        assert!((own.margin - 1.96 * 5.0).abs() < 1e-9, "deviations of 6/2 and 16/4 make one of 5");
        assert_eq!(comparison.by_edge[&(Some(0), 3)].total_cpu_ns_per_s.difference(), Some(0.0));
    }
}
