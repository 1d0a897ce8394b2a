//! Reads a data set: ShareGPT's conversations, prompts, or a timed trace. No message quotes any of it.

use crate::error::Error;
use berth_spec::load::{Api, Settings};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::Duration;

/// Of a larger set, a random sample of this size is kept.
const MAX_TEXTS: usize = 20_000;
const MAX_ARRIVALS: usize = 10_000_000;
const MAX_TOKENS: u64 = 10_000_000;
const LONGEST_TRACE: Duration = Duration::from_secs(365 * 86_400);
const FORMS: &str = "each entry needs `prompt`, `messages`, `conversations`, or `timestamp` and `input_length`";

pub enum Text {
    Prompt {
        prompt: String,
        output_tokens: Option<u32>,
    },
    Messages {
        messages: Vec<Value>,
        output_tokens: Option<u32>,
    },
    /// The reply is there for its length.
    Conversation {
        prompt: String,
        reply: String,
    },
}

pub struct Arrival {
    /// In the file's own unit, and then in seconds from the first.
    pub time: f64,
    pub input_tokens: u32,
    pub output_tokens: Option<u32>,
    /// Equal ids stand for equal blocks of the prompt.
    pub blocks: Vec<u64>,
}

#[derive(Default)]
pub struct Dataset {
    /// It has either these, in a random order, or arrivals, in the order of their times.
    pub texts: Vec<Text>,
    pub arrivals: Vec<Arrival>,
}

struct Reader<'a> {
    dataset: Dataset,
    texts_seen: usize,
    api: Api,
    random: &'a mut StdRng,
}

fn length(entry: &Map<String, Value>, names: &[&str]) -> Result<Option<u32>, String> {
    let Some((name, value)) = names.iter().find_map(|name| Some((name, entry.get(*name).filter(|it| !it.is_null())?)))
    else {
        return Ok(None);
    };
    let tokens = value.as_u64().filter(|tokens| (1..=MAX_TOKENS).contains(tokens));
    tokens
        .map(|tokens| Some(tokens as u32))
        .ok_or_else(|| format!("`{name}` must be a whole number from 1 to 10,000,000"))
}

impl Reader<'_> {
    fn add_text(&mut self, text: Text) {
        self.texts_seen += 1;
        let texts = &mut self.dataset.texts;
        if texts.len() < MAX_TEXTS {
            texts.push(text);
        } else if let Some(place) = texts.get_mut(self.random.random_range(0..self.texts_seen)) {
            *place = text;
        }
    }

    fn add(&mut self, mut entry: Map<String, Value>) -> Result<(), String> {
        let output_tokens = length(&entry, &["output_tokens", "output_length", "max_tokens", "max_completion_tokens"])?;
        if let Some(time) = entry.get("timestamp") {
            let blocks = entry.get("hash_ids").map_or(Ok(Vec::new()), Vec::deserialize);
            self.dataset.arrivals.push(Arrival {
                time: time.as_f64().ok_or("`timestamp` must be a number")?,
                input_tokens: length(&entry, &["input_length"])?
                    .ok_or("an entry with `timestamp` needs `input_length`")?,
                output_tokens,
                blocks: blocks.map_err(|_| "`hash_ids` must be a list of whole numbers")?,
            });
        } else if let Some(turns) = entry.get("conversations") {
            let turn =
                |turn: &Value| turn["value"].as_str().map(str::to_owned).ok_or("each turn needs text in `value`");
            let is_no_prompt = |turn: &&Value| matches!(turn["from"].as_str(), Some("system" | "gpt" | "assistant"));
            let mut turns = turns.as_array().ok_or("`conversations` must be a list")?.iter().skip_while(is_no_prompt);
            // ShareGPT has many that end before a reply.
            if let Some((prompt, reply)) = turns.next().zip(turns.next()) {
                self.add_text(Text::Conversation { prompt: turn(prompt)?, reply: turn(reply)? });
            }
        } else if let Some(messages) = entry.remove("messages") {
            match messages {
                _ if self.api != Api::Chat => return Err("`messages` need `api: chat`".to_owned()),
                Value::Array(messages) if !messages.is_empty() => {
                    self.add_text(Text::Messages { messages, output_tokens })
                }
                _ => return Err("`messages` must be a list that isn't empty".to_owned()),
            }
        } else {
            match entry.remove("prompt").or_else(|| entry.remove("text")).ok_or(FORMS)? {
                Value::String(prompt) if !prompt.is_empty() => self.add_text(Text::Prompt { prompt, output_tokens }),
                _ => return Err("`prompt` must be text that isn't empty".to_owned()),
            }
        }
        if !self.dataset.texts.is_empty() && !self.dataset.arrivals.is_empty() {
            return Err("some entries have a `timestamp`, and some have none".to_owned());
        } else if self.dataset.arrivals.len() > MAX_ARRIVALS {
            return Err("the trace has more than the limit of 10,000,000 entries".to_owned());
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Reader<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

/// An array is read an entry at a time, since ShareGPT's has hundreds of megabytes.
impl<'de> Visitor<'de> for &mut Reader<'_> {
    type Value = ();

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, entry: A) -> Result<(), A::Error> {
        self.add(Map::deserialize(de::value::MapAccessDeserializer::new(entry))?).map_err(de::Error::custom)
    }

    fn visit_str<E: de::Error>(self, prompt: &str) -> Result<(), E> {
        self.add(Map::from_iter([("prompt".to_owned(), prompt.into())])).map_err(E::custom)
    }
}

impl Reader<'_> {
    /// The error starts with the number of the line.
    fn read(&mut self, mut text: impl BufRead) -> Result<(), String> {
        let at = |line: usize, error: serde_json::Error| {
            let cause = error.to_string();
            let cause = cause.rsplit_once(" at line ").map_or(cause.as_str(), |(cause, _)| cause);
            let kind = if error.is_data() || error.is_io() { "" } else { "it isn't JSON: " };
            let way_out = if error.is_eof() { "; write each entry on one line, or all in one array" } else { "" };
            format!("line {line}: {kind}{cause}{way_out}")
        };
        if text.fill_buf().is_ok_and(|start| start.trim_ascii_start().starts_with(b"[")) {
            let mut json = serde_json::Deserializer::from_reader(text);
            return self.deserialize(&mut json).and_then(|()| json.end()).map_err(|error| at(error.line(), error));
        }
        for (line, number) in text.lines().zip(1..) {
            let line = line.map_err(|error| at(number, serde_json::Error::io(error)))?;
            if !line.trim().is_empty() {
                let mut json = serde_json::Deserializer::from_str(&line);
                self.deserialize(&mut json).and_then(|()| json.end()).map_err(|error| at(number, error))?;
            }
        }
        Ok(())
    }
}

/// Puts the times in order, and in seconds from the first.
fn settle_times(arrivals: &mut [Arrival], unit: Option<Duration>) -> Result<(), &'static str> {
    if unit.is_none() && arrivals.iter().any(|arrival| arrival.time.fract() != 0.0) {
        return Err("its timestamps have fractions, and may be seconds: set `trace_unit` to `s` or `ms`");
    }
    arrivals.sort_by(|a, b| a.time.total_cmp(&b.time));
    let first = arrivals.first().map_or(0.0, |first| first.time);
    for arrival in arrivals {
        arrival.time = (arrival.time - first) * unit.unwrap_or(Duration::from_millis(1)).as_secs_f64();
        if arrival.time > LONGEST_TRACE.as_secs_f64() {
            return Err("its timestamps span more than a year: check `trace_unit`");
        }
    }
    Ok(())
}

pub fn read(path: &str, settings: &Settings, random: &mut StdRng) -> Result<Dataset, Error> {
    let wrong = |cause: &str| Error::Input(format!("can't use the data set {path}: {cause}"));
    let file = File::open(path).map_err(|error| wrong(&error.to_string()))?;
    let mut reader = Reader { dataset: Dataset::default(), texts_seen: 0, api: settings.api, random };
    let decoded = encoding_rs_io::DecodeReaderBytesBuilder::new().build(file);
    reader.read(BufReader::new(decoded)).map_err(|cause| wrong(&cause))?;
    let Reader { mut dataset, random, .. } = reader;
    if dataset.texts.is_empty() && dataset.arrivals.is_empty() {
        return Err(wrong("it has no prompt"));
    }
    dataset.texts.shuffle(random);
    settle_times(&mut dataset.arrivals, settings.trace_unit).map_err(wrong)?;
    Ok(dataset)
}
