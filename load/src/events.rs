//! Reads a stream of server-sent events as one reply. No I/O.

use crate::error::Failure;
use crate::redaction::own_words;
use berth_spec::load::Api;
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::time::Instant;

const MAX_EVENT_BYTES: usize = 64 << 20;
/// So that a server which never stops can't fill the memory.
const MAX_CHUNKS: usize = 20_000_000;

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
    object: Option<Object>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Object {
    Error,
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Delta>,
    finish_reason: Option<String>,
}

#[derive(Deserialize)]
struct Delta {
    role: Option<IgnoredAny>,
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Usage {
    pub prompt_tokens: Option<u32>,
    pub completion_tokens: Option<u32>,
    pub prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct PromptDetails {
    pub cached_tokens: Option<u32>,
}

impl Delta {
    /// Empty content with no role is a special token.
    fn is_output(&self) -> bool {
        let texts = [&self.content, &self.reasoning, &self.reasoning_content];
        texts.into_iter().flatten().any(|text| !text.is_empty())
            || self.tool_calls.as_ref().is_some_and(|calls| !calls.is_empty())
            || (self.content.is_some() && self.role.is_none())
    }
}

#[derive(Debug, Default)]
pub struct Reply {
    /// When each chunk with output arrived. There is at least one.
    pub chunks: Vec<Instant>,
    pub usage: Usage,
    pub finish_reason: Option<String>,
}

pub struct EventReader {
    api: Api,
    reply: Reply,
    /// The start of a line whose end hasn't come.
    unfinished: Vec<u8>,
    /// The data of an event whose end hasn't come.
    data: Vec<u8>,
    is_an_error: bool,
    has_had_an_event: bool,
    is_done: bool,
}

impl EventReader {
    pub fn new(api: Api) -> EventReader {
        let (reply, unfinished, data) = Default::default();
        EventReader { api, reply, unfinished, data, is_an_error: false, has_had_an_event: false, is_done: false }
    }

    /// Whether `[DONE]` has come.
    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn feed(&mut self, mut bytes: &[u8], at: Instant) -> Result<(), Failure> {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            if self.unfinished.is_empty() {
                self.take_line(&bytes[..end], at)?;
            } else {
                let mut line = std::mem::take(&mut self.unfinished);
                line.extend_from_slice(&bytes[..end]);
                self.take_line(&line, at)?;
            }
            bytes = &bytes[end + 1..];
        }
        self.unfinished.extend_from_slice(bytes);
        if self.unfinished.len() + self.data.len() > MAX_EVENT_BYTES || self.reply.chunks.len() > MAX_CHUNKS {
            return Err(Failure::BrokenEvent("it has no end".to_owned()));
        }
        Ok(())
    }

    fn take_line(&mut self, line: &[u8], at: Instant) -> Result<(), Failure> {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let (field, value) = line.split_at(memchr::memchr(b':', line).unwrap_or(line.len()));
        let value = value.get(1..).unwrap_or_default().trim_ascii();
        match field {
            _ if self.is_done => {}
            b"" if line.is_empty() => return self.end_event(at),
            b"data" => self.data.extend_from_slice(value),
            b"event" => self.is_an_error = value == b"error",
            b"" | b"id" | b"retry" => {}
            b"error" => return Err(Failure::Reported(own_words(value))),
            _ if self.has_had_an_event => return Err(Failure::BrokenEvent(own_words(line))),
            _ => return Err(Failure::NotAStream(own_words(line))),
        }
        Ok(())
    }

    fn end_event(&mut self, at: Instant) -> Result<(), Failure> {
        if self.is_an_error {
            return Err(Failure::Reported(own_words(&self.data)));
        } else if self.data.is_empty() {
            return Ok(());
        }
        self.has_had_an_event = true;
        self.is_done = self.data == b"[DONE]";
        if !self.is_done {
            let chunk: Chunk =
                serde_json::from_slice(&self.data).map_err(|_| Failure::BrokenEvent(own_words(&self.data)))?;
            if chunk.error.is_some() || chunk.object == Some(Object::Error) {
                return Err(Failure::Reported(own_words(&self.data)));
            }
            self.take_chunk(chunk, at);
        }
        self.data.clear();
        Ok(())
    }

    fn take_chunk(&mut self, chunk: Chunk, at: Instant) {
        if let Some(choice) = chunk.choices.into_iter().flatten().next() {
            if self.api == Api::Completions || choice.delta.is_some_and(|delta| delta.is_output()) {
                self.reply.chunks.push(at);
            }
            if let Some(reason) = choice.finish_reason.filter(|reason| !reason.is_empty()) {
                self.reply.finish_reason = Some(reason);
            }
        }
        if let Some(usage) = chunk.usage {
            self.reply.usage = usage;
        }
    }

    /// A server that sends no `[DONE]` must have given a reason for finishing, and have ended between two events.
    pub fn finish(self) -> Result<Reply, Failure> {
        let rest = if self.data.is_empty() {
            self.unfinished.strip_prefix(b"data:").unwrap_or(&self.unfinished)
        } else {
            &self.data
        };
        let is_done = self.is_done || rest.trim_ascii() == b"[DONE]";
        match self.reply.finish_reason.as_deref() {
            _ if !self.has_had_an_event && self.unfinished.starts_with(b"{") => {
                Err(Failure::NotAStream(own_words(rest)))
            }
            Some(reason @ ("abort" | "error")) => Err(Failure::Reported(format!("its `finish_reason` is `{reason}`"))),
            reason if !is_done && (reason.is_none() || !rest.is_empty()) => Err(Failure::Cut),
            _ if self.reply.chunks.is_empty() => Err(Failure::Empty),
            _ => Ok(self.reply),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = "data: {\"choices\": [{\"text\": \"é\", \"delta\": {\"content\": \"é\"}}]}\n\n";
    const DONE: &str = "data: [DONE]\n\n";

    /// Gives the number of chunks, which must be the same wherever the reads end.
    fn read(api: Api, stream: &str) -> Result<usize, String> {
        let in_pieces_of = |size: usize| {
            let mut reader = EventReader::new(api);
            stream.as_bytes().chunks(size).try_for_each(|piece| reader.feed(piece, Instant::now()))?;
            reader.finish().map(|reply| reply.chunks.len())
        };
        let mut results = (1..=stream.len()).map(|size| in_pieces_of(size).map_err(|failure| failure.to_string()));
        let first = results.next().unwrap();
        assert!(results.all(|other| other == first));
        first
    }

    #[test]
    fn only_chunks_with_output_count() {
        let delta = |delta: &str| format!("data:{{\"choices\": [{{\"delta\": {delta}}}]}}\r\n\r\n");
        let silent =
            [r#"{"role": "assistant", "content": ""}"#, "{}", r#"{"content": null, "tool_calls": []}"#].map(delta);
        let output = [r#"{"content": ""}"#, r#"{"reasoning": "a"}"#, r#"{"tool_calls": [{}]}"#].map(delta);
        let usage = ": ping\n\ndata: {\"choices\": [], \"usage\": {\"completion_tokens\": 4}}\n\n";
        let stream = [&silent.concat(), &output.concat(), TOKEN, usage, DONE].concat();
        assert_eq!((read(Api::Chat, &stream), read(Api::Completions, &stream)), (Ok(4), Ok(7)));
    }

    #[test]
    fn a_stream_that_is_cut_or_carries_an_error_has_failed() {
        let finish = |reason: &str| format!("data: {{\"choices\": [{{\"finish_reason\": \"{reason}\"}}]}}\n\n");
        let after_a_token =
            |rest: &str| read(Api::Chat, &format!("{TOKEN}{rest}")).map_or_else(|words| words, |n| n.to_string());
        assert_eq!(after_a_token(""), "cut a stream short");
        assert_eq!(after_a_token(&format!("{}data: {{\"us", finish("length"))), "cut a stream short");
        assert_eq!([after_a_token(&finish("length")), after_a_token("data: [DONE]")], ["1", "1"]);
        assert_eq!(after_a_token(&(finish("abort") + DONE)), "sent an error: its `finish_reason` is `abort`");
        for error in
            ["data: {\"error\": {\"message\": \"no\"}}", "event: error\ndata: no", "error: {\"message\": \"no\"}"]
        {
            assert_eq!(after_a_token(&format!("{error}\n\n{DONE}")), "sent an error: no");
        }
        assert_eq!(after_a_token("data: {oops\n\n"), "sent a broken event: {oops");
        assert_eq!(read(Api::Chat, DONE).unwrap_err(), "ended a stream that had no output");
        assert_eq!(read(Api::Chat, "{\"id\": 1}").unwrap_err(), "doesn't stream, and answered: {\"id\": 1}");
    }
}
