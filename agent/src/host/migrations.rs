//! Brings a data directory of format 1 to the present one. No other code knows that format.
//!
//! Each file is replaced in one step and can be converted twice, and the format is raised last. So an agent that is
//! killed here only starts the work again.

use super::directory::replace;
use berth_model::Explanation;
use berth_proto::v1;
use prost::Message;
use serde_json::{Map, Value, json};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

/// These two fields of a report were plain text. The others are as they were.
#[derive(Message)]
struct OldText {
    #[prost(string, optional, tag = 4)]
    reason: Option<String>,
    #[prost(string, repeated, tag = 8)]
    warnings: Vec<String>,
}

fn entries(directory: PathBuf) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
}

pub(super) fn from_format_1(root: &Path) -> io::Result<()> {
    for report in entries(root.join("reports"))? {
        convert_report(&report)?;
    }
    for file in entries(root.join("allocations"))?.iter().filter(|file| file.extension() == Some("json".as_ref())) {
        add_field(file, "cgroups", json!([]))?;
        add_field(file, "is_filtered", json!(false))?;
    }
    for task in entries(root.join("tasks"))? {
        convert_report(&task.join("report.pb"))?;
        add_field(&task.join("task.json"), "has_container", json!(false))?;
        add_field(&task.join("exit.json"), "ran_out_of_memory", json!(false))?;
    }
    Ok(())
}

/// A file that is missing, or that a power cut has emptied, is left as it is. Its readers expect both.
fn add_field(file: &Path, name: &str, value: Value) -> io::Result<()> {
    match super::directory::read_json::<Map<String, Value>>(file) {
        Some(mut fields) if !fields.contains_key(name) => {
            fields.insert(name.to_owned(), value);
            super::directory::write_json_durably(file, &fields)
        }
        _ => Ok(()),
    }
}

fn convert_report(file: &Path) -> io::Result<()> {
    let Ok(bytes) = fs::read(file) else { return Ok(()) };
    let (Ok(old), Ok(mut report)) = (OldText::decode(&*bytes), v1::AttemptEnded::decode(&*bytes)) else {
        return Ok(());
    };
    if let Some(text) = old.reason {
        let reason = match text.split_once("; ") {
            Some((summary, detail)) => Explanation::new(summary).with_detail(detail),
            None => Explanation::new(text),
        };
        report.reason =
            Some(Explanation { is_out_of_memory: reason.summary.contains("out of memory"), ..reason }.into());
    }
    for text in old.warnings {
        let metric = text.strip_prefix("metric `").and_then(|rest| Some(rest.split_once('`')?.0.to_owned()));
        report.warnings.push(v1::Warning { text, metric });
    }
    if let Some(telemetry) = &mut report.telemetry {
        telemetry.simulated = telemetry.driver == "simulated";
    }
    replace(file, &report.encode_to_vec())
}

#[test]
fn a_report_keeps_its_reason_and_its_warnings_however_often_it_is_converted() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("7.pb");
    let old = OldText { reason: Some("out of memory; killed".into()), warnings: vec!["metric `m`: no line".into()] };
    let rest = v1::AttemptEnded { attempt: 7, exit_code: Some(137), ..Default::default() };
    fs::write(&file, [old.encode_to_vec(), rest.encode_to_vec()].concat()).unwrap();
    let reason =
        v1::Explanation { summary: "out of memory".into(), detail: Some("killed".into()), is_out_of_memory: true };
    let warnings = vec![berth_model::Warning::of_metric("m", "no line").into()];
    let expected = v1::AttemptEnded { reason: Some(reason), warnings, ..rest };
    for _ in 0..2 {
        convert_report(&file).unwrap();
        assert_eq!(v1::AttemptEnded::decode(&*fs::read(&file).unwrap()).unwrap(), expected);
    }
}
