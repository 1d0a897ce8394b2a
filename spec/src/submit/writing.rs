//! Job files that Berth writes: one to start from, and a submitted job's own.

use crate::syntax::diagnostic::Span;
use crate::syntax::fields::TOP_LEVEL;
use crate::syntax::json;
use crate::syntax::yaml::{self, MAX_FILE_BYTES};
use serde_json::Value as Json;

const IN_USE: [(&str, &str); 4] = [
    ("gpus", " 1"),
    ("sweep", "\n  batch: [1, 2, 4]"),
    ("run", " |\n  echo \"running on GPU $BERTH_GPU_IDS\"\n  echo \"Throughput: $((batch * 100))\""),
    ("metrics", "\n  throughput: 'Throughput: (\\S+)'"),
];

const ON_OFFER: [(&str, &str); 13] = [
    ("gpu_memory", " 40GiB"),
    ("timeout", " 2h"),
    ("retries", " 1"),
    ("env", " {MODEL: facebook/opt-125m}"),
    ("secrets", " [HF_TOKEN]"),
    ("sync", " true"),
    ("where", " batch < 4"),
    ("repeat", " 3"),
    ("power_limit", " 250W"),
    ("server", "\n  run: vllm serve \"$MODEL\" --port $BERTH_PORT\n  ready: /health\n  per: []"),
    ("measure", " {from: ^running, to: ^Throughput}"),
    ("check", " throughput > 0"),
    ("cutoff", " {axis: batch, when: throughput > 1000}"),
];

/// It runs as it is, and offers more fields as comments.
pub fn starter_file() -> String {
    let section = |(name, value): (&str, &str), prefix: &str| {
        let about = TOP_LEVEL.into_iter().flatten().find(|word| word.name == name).map_or("", |word| word.about);
        let lines: String = format!("{name}:{value}").lines().map(|line| format!("{prefix}{line}\n")).collect();
        format!("## {about}.\n{lines}")
    };
    let sections = IN_USE.map(|field| section(field, "")).into_iter().chain(ON_OFFER.map(|field| section(field, "# ")));
    berth_model::text::joined(sections, "\n")
}

/// YAML that reads back as `job_json`, which is `Submission::json`.
pub fn job_file(job_json: &str) -> serde_json::Result<String> {
    // No job file could hold so much, and a tree of it would take many times its size.
    if job_json.len() > 2 * MAX_FILE_BYTES {
        let job = json::parse(job_json, usize::MAX).map_err(serde::de::Error::custom)?;
        return Ok(serde_json::to_string_pretty(&job)? + "\n");
    }
    let job: Json = serde_json::from_str(job_json)?;
    let reads_back = |text: &String| {
        yaml::parse(text, Span::default()).is_ok_and(|node| serde_json::to_value(node).is_ok_and(|read| read == job))
    };
    // JSON is YAML too, and can spell any text.
    Ok(serde_saphyr::to_string(&unquoted(job.clone())).ok().filter(reads_back).unwrap_or_else(|| format!("{job:#}\n")))
}

/// Numbers and booleans need no quotes, where that keeps their spelling.
fn unquoted(json: Json) -> Json {
    match json {
        Json::String(text) => match text.parse::<Json>() {
            Ok(typed @ (Json::Number(_) | Json::Bool(_))) if format!("{typed}") == text => typed,
            _ => Json::String(text),
        },
        Json::Array(items) => items.into_iter().map(unquoted).collect(),
        Json::Object(entries) => entries.into_iter().map(|(key, value)| (key, unquoted(value))).collect(),
        other => other,
    }
}
