//! Reads a report as a user's script would. Methods are named `Class.method`, or with their descriptor.

use crate::Running;
use anyhow::Result;
use serde_json::Value;
use std::{collections::BTreeMap, fs};

pub struct Report {
    pub json: Value,
    pub text: String,
    /// All that jvmprobe, and a JVM that it started, printed.
    pub output: String,
    pub facts: BTreeMap<String, String>,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Report {
    pub fn read(tracer: &Running) -> Result<Self> {
        let read = |name| fs::read_to_string(tracer.folder.path().join(name));
        let json = serde_json::from_str(&read("report.json")?)?;
        Ok(Self { json, text: read("report.txt")?, output: tracer.text(), facts: tracer.facts() })
    }

    pub fn list(&self, key: &str) -> &[Value] {
        self.json[key].as_array().map_or(&[], Vec::as_slice)
    }

    pub fn methods(&self, name: &str) -> Vec<&Value> {
        let is_named = |method: &&Value| {
            let plain = format!("{}.{}", text(&method["class"]), text(&method["name"]));
            name.strip_prefix(&plain)
                .is_some_and(|rest| rest.is_empty() || rest == text(&method["descriptor"]))
        };
        self.list("methods").iter().filter(is_named).collect()
    }

    /// Panics unless just one method has the name.
    pub fn method(&self, name: &str) -> &Value {
        match self.methods(name)[..] {
            [method] => method,
            ref found => panic!("{} methods are called {name} in\n{}", found.len(), self.text),
        }
    }

    pub fn number(&self, method: &str, field: &str) -> u64 {
        self.method(method)[field].as_u64().unwrap_or_else(|| panic!("{method} has no {field}"))
    }

    /// The methods whose calls were counted.
    pub fn traced(&self) -> impl Iterator<Item = &Value> {
        self.list("methods").iter().filter(|method| !method["calls"].is_null())
    }

    /// "" for a null id.
    pub fn name(&self, id: &Value) -> String {
        let method = id.as_u64().map(|id| &self.json["methods"][id as usize]);
        method
            .map(|method| format!("{}.{}", text(&method["class"]), text(&method["name"])))
            .unwrap_or_default()
    }

    pub fn edges_to(&self, callee: &str) -> impl Iterator<Item = &Value> {
        let id = &self.method(callee)["id"];
        self.list("edges").iter().filter(move |edge| edge["callee"] == *id)
    }

    /// The share of Java samples that were walked to the start of their thread.
    pub fn whole_share(&self) -> f64 {
        let [whole, all] = ["whole_java_samples", "java_samples"]
            .map(|key| self.json["sampling"][key].as_f64().unwrap_or(0.0));
        whole / all
    }

    /// The calls from each caller; "" stands for none.
    pub fn callers(&self, callee: &str) -> BTreeMap<String, u64> {
        let mut callers = BTreeMap::new();
        for edge in self.edges_to(callee) {
            *callers.entry(self.name(&edge["caller"])).or_default() += edge["calls"].as_u64().unwrap_or(0);
        }
        callers
    }

    pub fn thread(&self, name: &str) -> &Value {
        let found = self.list("threads").iter().find(|thread| thread["name"] == name);
        found.unwrap_or_else(|| panic!("no thread is called {name:?} in {}", self.json["threads"]))
    }

    pub fn lost(&self, reason: &str) -> u64 {
        self.json["lost"][reason].as_u64().unwrap_or(0)
    }
}
