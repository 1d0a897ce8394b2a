//! What a notification says. It quotes no output and no reason, since others read the same channel.

use crate::storage::Storage;
use crate::storage::points::get_point;
use crate::storage::records;
use anyhow::Result;
use berth_model::text::{joined, shortened};
use berth_model::{Action, Event, JobId, JobRecord, News, State};
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

/// Discord takes 2,000 characters.
const TEXT_BYTES: usize = 1800;
const MAX_ANSWERS: usize = 5;

pub struct Message {
    pub kind: &'static str,
    pub time_ms: u64,
    /// It is for people, and can neither mention nor link.
    pub text: String,
    /// It is for programs, and has users' text as it is.
    pub data: Value,
}

/// Keeps only what no chat takes for a mention, a link or a command.
fn harmless(text: &str) -> String {
    let text = shortened(text, 200);
    let followers = text.chars().skip(1).chain([' ']);
    let keep = |(character, next): (char, char)| match character {
        // Chats make links even of bare host names.
        '.' if next.is_alphabetic() => '·',
        _ if character.is_alphanumeric() || " ._-=,+%/…".contains(character) => character,
        _ => '_',
    };
    text.chars().zip(followers).map(keep).collect()
}

/// Gives each point of a search's answer, with its parameters and the metrics that the search is about.
async fn answers(storage: &Storage, job: &JobRecord) -> Result<Vec<(String, Value)>> {
    let Some(answer) = &job.progress.answer else { return Ok(Vec::new()) };
    let plan = storage.plan(&job.definition).await?;
    let named = BTreeSet::from_iter(plan.spec.search.iter().flat_map(|it| it.expressions()).flat_map(|it| it.names()));
    let mut answers = Vec::new();
    for point in answer.points.iter().take(MAX_ANSWERS).map(|number| job.id.point(*number)) {
        let attempt = get_point(&storage.db, point).await?.and_then(|mut record| record.attempts.pop());
        let metrics = attempt.into_iter().flat_map(|it| it.metrics).filter(|it| named.contains(it.name.as_str()));
        let metrics = Vec::from_iter(metrics.filter_map(|metric| Some((metric.name, metric.value?))));
        let params = plan.params(point.point);
        let of_params = params.iter().map(|(name, value)| harmless(&format!("{name}={value}")));
        let of_metrics = metrics.iter().map(|(name, value)| harmless(&format!("{name}={}", *value as f32)));
        let data = json!({
            "id": point.to_string(),
            "params": Map::from_iter(params.iter().map(|(name, value)| (name.to_owned(), shortened(value, 200).into()))),
            "metrics": Map::from_iter(metrics.iter().map(|(name, value)| (name.clone(), (*value).into()))),
        });
        answers.push((format!("Answer ({point}): {}", joined(of_params.chain(of_metrics), " ")), data));
    }
    Ok(answers)
}

fn subject(id: JobId, job: Option<&JobRecord>) -> (String, Value) {
    let whose = job.map(|job| format!(" ({}, of {})", harmless(&job.name), harmless(&job.submitter)));
    let data = json!({"id": id.to_string(), "name": job.map(|it| &it.name), "user": job.map(|it| &it.submitter)});
    (format!("Job {id}{}", whose.unwrap_or_default()), data)
}

async fn job_ended(storage: &Storage, id: JobId, state: State) -> Result<(String, Value)> {
    let job = records::get_job(&storage.db, id).await?;
    let (mut text, mut data) = subject(id, job.as_ref());
    let verb = if matches!(state, State::Cancelled | State::Skipped | State::Lost) { " was " } else { " " };
    text += &format!("{verb}{}", state.word().replace('_', " "));
    data["state"] = state.word().into();
    // It may have been retried or removed since.
    let Some(job) = job.filter(|job| job.final_state == Some(state)) else { return Ok((text + ".", data)) };

    let counts = State::ALL.map(|state| (state.word(), job.progress.counts[state])).into_iter().filter(|it| it.1 > 0);
    data["points"] = Map::from_iter(counts.clone().map(|(word, count)| (word.to_owned(), count.into()))).into();
    if job.is_sweep {
        text += &format!(". Its points: {}", joined(counts.map(|(word, count)| format!("{count} {word}")), ", "));
    } else if let Some(code) = get_point(&storage.db, id.point(1)).await?.and_then(|it| it.attempts.last()?.exit_code) {
        data["exit_code"] = code.into();
        if state == State::Failed {
            text += &format!(", with the exit status {code}");
        }
    }
    text.push('.');
    let (lines, answers): (Vec<_>, Vec<_>) = answers(storage, &job).await?.into_iter().unzip();
    if job.is_search {
        text += &format!("\n{}", if lines.is_empty() { "It has no answer.".to_owned() } else { lines.join("\n") });
        data["answer"] = answers.into();
    }
    Ok((text, data))
}

fn fault(action: &Action) -> Option<(String, Value)> {
    let (place, why) = match action {
        Action::Faulted(place, why) => (place, Some(why)),
        Action::Recovered(place) => (place, None),
        _ => return None,
    };
    let state = why.map_or("has recovered".to_owned(), |why| format!("is {}", harmless(&why.replace(": ", ", "))));
    let data = json!({"node": &*place.node, "gpu": place.gpu, "fault": why});
    Some((format!("{} {state}.", harmless(&place.to_string())), data))
}

/// Gives the messages for that destination. Faults that were noted together, as those of a rack are, share one.
pub async fn compose(storage: &Storage, name: &str, gets_faults: bool, events: &[Event]) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    let mut add = |kind, time_ms, (text, data): (String, Value)| {
        messages.push(Message { kind, time_ms, text: shortened(&text, TEXT_BYTES), data });
    };
    for Event { time_ms, action, .. } in events {
        match action {
            Action::MessageDue { to, news } if **to == *name => match *news {
                News::JobEnded(id, state) => add("job.ended", *time_ms, job_ended(storage, id, state).await?),
                News::JobIdles(id) => {
                    let (subject, data) = subject(id, records::get_job(&storage.db, id).await?.as_ref());
                    let rest = "has left its GPUs idle for half of the idle timeout, and is cancelled at its end";
                    add("job.idle", *time_ms, (format!("{subject} {rest}."), data));
                }
                News::Test => add("test", *time_ms, ("This is a test of Berth's notifications.".to_owned(), json!({}))),
            },
            _ => {}
        }
    }
    let (lines, faults): (Vec<_>, Vec<_>) = events.iter().filter_map(|event| fault(&event.action)).unzip();
    if gets_faults && !faults.is_empty() {
        add("faults.changed", events[0].time_ms, (lines.join("\n"), json!({"faults": faults})));
    }
    Ok(messages)
}

#[test]
fn users_text_can_neither_mention_nor_link() {
    for (text, expected) in [
        ("llama-3.1 tp=2", "llama-3.1 tp=2"),
        ("@everyone <!channel> <@U1> #general", "_everyone __channel_ __U1_ _general"),
        ("[x](https://evil.com) www.evil.org", "_x__https_//evil·com_ www·evil·org"),
        ("a\nb\u{202e}", "a_b_"),
    ] {
        assert_eq!(harmless(text), expected);
    }
}
