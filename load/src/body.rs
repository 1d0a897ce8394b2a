//! Writes the body of a request. No I/O.

use berth_spec::load::{Api, Settings};
use bytes::Bytes;
use serde_json::{Map, json};

/// Which of the fields beyond OpenAI's oldest a server takes.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// It takes `ignore_eos`, by which a reply has the length that was asked for.
    Extended,
    Standard,
    WithoutUsage,
}

/// What a prompt is, as JSON.
pub enum Content<'a> {
    /// A string, or for completions an array of token ids.
    Prompt(&'a str),
    Messages(&'a str),
}

#[derive(Clone)]
pub struct Template {
    pub api: Api,
    pub dialect: Dialect,
    /// The fields that all requests share, without the closing brace.
    head: String,
}

impl Template {
    pub fn new(settings: &Settings, model: &str, dialect: Dialect) -> Template {
        let mut fields = Map::from_iter([("model".to_owned(), model.into()), ("stream".to_owned(), true.into())]);
        if dialect != Dialect::WithoutUsage {
            fields.insert("stream_options".to_owned(), json!({"include_usage": true}));
        }
        if dialect == Dialect::Extended {
            fields.insert("ignore_eos".to_owned(), true.into());
        }
        fields.extend(settings.body.clone());
        let mut head = json!(fields).to_string();
        head.pop();
        Template { api: settings.api, dialect, head }
    }

    pub fn body(&self, content: Content<'_>, output_tokens: u32) -> Bytes {
        let head = &self.head;
        // Not every server knows chat's newer name for it, and OpenAI's refuses the two together.
        let length = match (self.api, self.dialect) {
            (Api::Chat, Dialect::Extended) => {
                format!(r#""max_tokens":{output_tokens},"max_completion_tokens":{output_tokens}"#)
            }
            (Api::Chat, Dialect::Standard) => format!(r#""max_completion_tokens":{output_tokens}"#),
            _ => format!(r#""max_tokens":{output_tokens}"#),
        };
        let body = match (content, self.api) {
            (Content::Messages(messages), _) => format!(r#"{head},{length},"messages":{messages}}}"#),
            (Content::Prompt(text), Api::Chat) => {
                format!(r#"{head},{length},"messages":[{{"role":"user","content":{text}}}]}}"#)
            }
            (Content::Prompt(prompt), Api::Completions) => format!(r#"{head},{length},"prompt":{prompt}}}"#),
        };
        body.into()
    }
}
