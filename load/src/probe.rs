//! Finds out, with a few short requests before the clock starts, what a server takes and how it counts tokens.

use crate::body::{Content, Dialect, Template};
use crate::endpoint::Endpoint;
use crate::error::{Error, Failure};
use crate::events::Reply;
use crate::exchange::Client;
use berth_spec::load::{Api, KEY_VARIABLE, Settings};
use http::StatusCode;
use rand::seq::SliceRandom;
use serde_json::{Value, json};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// In the usual vocabularies, each of these is one token.
const WORDS: &str = include_str!("words.txt");
/// These ids are ordinary tokens in the usual vocabularies, whose special ones come before or after them.
const USUAL_IDS: Range<u32> = 1000..2000;
const FEWEST_WORDS: usize = 16;
const SHORT_PROMPT: usize = 8;
/// It fits in any context.
const LONG_PROMPT: usize = 64;
const QUICK: Duration = Duration::from_secs(30);
/// A server may compile its kernels for its first request.
const SLOW: Duration = Duration::from_secs(600);
const TRIES: usize = 3;

pub fn words() -> Vec<String> {
    WORDS.split_whitespace().map(|word| format!(" {word}")).collect()
}

/// What prompts are made up from.
pub struct Vocabulary {
    /// Each is a word after a space, or an id before a comma.
    pub pieces: Vec<String>,
    pub are_ids: bool,
    pub tokens_per_piece: f64,
    /// The server adds this many to each prompt, such as those of a chat template.
    pub overhead: f64,
    /// Whether the server has shown how long these prompts are.
    pub is_calibrated: bool,
}

impl Vocabulary {
    fn of(pieces: Vec<String>, are_ids: bool) -> Vocabulary {
        Vocabulary { pieces, are_ids, tokens_per_piece: 1.0, overhead: 0.0, is_calibrated: are_ids }
    }

    /// Gives the pieces at those positions as JSON.
    pub fn join(&self, positions: impl Iterator<Item = usize>) -> String {
        let mut json = String::from(if self.are_ids { '[' } else { '"' });
        json.extend(positions.map(|position| self.pieces[position].as_str()));
        if self.are_ids {
            json.pop();
        }
        json.push(if self.are_ids { ']' } else { '"' });
        json
    }
}

pub struct Server {
    pub template: Template,
    pub vocabulary: Vocabulary,
    /// It is there if the server can tokenize.
    pub tokenizer: Option<Tokenizer>,
}

pub struct Tokenizer {
    client: Client,
    model: String,
}

impl Tokenizer {
    /// vLLM and SGLang read `prompt`, and llama.cpp reads `content`.
    pub async fn tokens(&self, text: &str) -> Option<Vec<u32>> {
        let body = json!({"model": self.model, "prompt": text, "content": text, "add_special_tokens": false});
        let answer = self.client.fetch("/tokenize", body.to_string().into(), QUICK).await.ok()?;
        serde_json::from_value(serde_json::from_slice::<Value>(&answer).ok()?.get_mut("tokens")?.take()).ok()
    }

    /// Gives the words that are one token each, with their ids.
    async fn single_tokens(&self) -> Option<Vec<(String, u32)>> {
        // Some tokenizers treat the start of a text apart, so each list follows a word.
        let start = self.tokens("the").await?.len();
        let mut singles = Vec::new();
        let mut lists = vec![words()];
        while let Some(mut list) = lists.pop() {
            let tokens = self.tokens(&format!("the{}", list.concat())).await?;
            if tokens.len() == start + list.len() {
                singles.extend(list.into_iter().zip(tokens.into_iter().skip(start)));
            } else if list.len() > 1 && tokens.len() < start + 2 * list.len() {
                lists.extend([list.split_off(list.len() / 2), list]);
            }
        }
        Some(singles)
    }
}

fn explain(endpoint: &Endpoint, failure: &Failure) -> Error {
    let way_out = match failure {
        Failure::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) if endpoint.key.is_some() => {
            format!("; check the key in {KEY_VARIABLE}")
        }
        Failure::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => {
            format!("; put its key in {KEY_VARIABLE}")
        }
        Failure::Status(StatusCode::NOT_FOUND, _) => "; check `url`, `model` and `api`".to_owned(),
        _ => String::new(),
    };
    Error::Server(format!("the server at {} {failure}{way_out}", endpoint.url))
}

async fn first_model(client: &Client, endpoint: &Endpoint, limit: Duration) -> Result<String, Error> {
    let listed = client.fetch("/v1/models", Default::default(), limit).await.map_err(|it| explain(endpoint, &it))?;
    let listed: Value = serde_json::from_slice(&listed).unwrap_or_default();
    let unnamed = || Error::Server(format!("the server at {} lists no model: name one in `model`", endpoint.url));
    listed["data"][0]["id"].as_str().map(str::to_owned).ok_or_else(unnamed)
}

/// Whether another form of the request might be taken. Some servers answer token ids with a crash of their handler.
fn may_be_the_form(failure: &Failure, has_ids: bool) -> bool {
    match failure {
        Failure::Status(status, _) => matches!(status.as_u16(), 400 | 422) || (has_ids && status.is_server_error()),
        Failure::Reported(_) | Failure::Closed(_) | Failure::Empty => has_ids,
        _ => false,
    }
}

struct Prober {
    client: Client,
    limit: Duration,
}

impl Prober {
    /// A server that fails now and then still gets its load, which then counts those failures.
    async fn ask(&self, template: &Template, vocabulary: &Vocabulary, length: usize) -> Result<Reply, Failure> {
        let mut positions = Vec::from_iter(0..vocabulary.pieces.len());
        let mut tries = 1;
        loop {
            positions.shuffle(&mut rand::rng());
            let prompt = vocabulary.join(positions.iter().copied().cycle().take(length));
            match self.client.stream(template.api, template.body(Content::Prompt(&prompt), 2), self.limit).await {
                Err(Failure::Status(status, _))
                    if tries < TRIES && (status.is_server_error() || status.as_u16() == 429) => {}
                Err(Failure::Cut | Failure::Reported(_) | Failure::Closed(_)) if tries < TRIES => {}
                result => return result,
            }
            tries += 1;
        }
    }

    /// Fits a line through the server's counts for a short and a long prompt. Says whether ids are taken as such.
    async fn calibrate(&self, template: &Template, vocabulary: &mut Vocabulary) -> Result<bool, Failure> {
        let Some(short) = self.ask(template, vocabulary, SHORT_PROMPT).await?.usage.prompt_tokens else {
            return Ok(true);
        };
        let long = self.ask(template, vocabulary, LONG_PROMPT).await?.usage.prompt_tokens.unwrap_or(0);
        let slope = (f64::from(long) - f64::from(short)) / (LONG_PROMPT - SHORT_PROMPT) as f64;
        if slope > 0.0 {
            vocabulary.tokens_per_piece = slope;
            vocabulary.overhead = f64::from(short) - slope * SHORT_PROMPT as f64;
            vocabulary.is_calibrated = true;
        }
        Ok(!vocabulary.are_ids || slope == 1.0)
    }
}

impl Server {
    /// Prompts that are texts already can't be sent as ids.
    pub async fn find(endpoint: &Arc<Endpoint>, settings: &Settings, has_texts: bool) -> Result<Server, Error> {
        let quick = QUICK.min(settings.request_timeout);
        let reached = tokio::time::timeout(quick, endpoint.connect()).await;
        reached.unwrap_or(Err(Failure::Unreachable("no answer".to_owned()))).map_err(|it| explain(endpoint, &it))?;
        let prober = Prober { client: Client::new(endpoint.clone()), limit: SLOW.min(settings.request_timeout) };
        let model = match &settings.model {
            Some(model) => model.clone(),
            None => first_model(&prober.client, endpoint, quick).await?,
        };
        let tokenizer = Tokenizer { client: Client::new(endpoint.clone()), model: model.clone() };
        let singles = tokenizer.single_tokens().await;
        let tokenizer = singles.is_some().then_some(tokenizer);
        let (mut text, mut ids): (Vec<String>, Vec<u32>) = singles.into_iter().flatten().unzip();
        let are_words_tokens = text.len() >= FEWEST_WORDS;
        if !are_words_tokens {
            (text, ids) = (words(), USUAL_IDS.collect());
        }
        let as_text = || Vocabulary { is_calibrated: are_words_tokens, ..Vocabulary::of(text.clone(), false) };
        let mut forms = Vec::new();
        if settings.api == Api::Completions && !has_texts {
            forms.push((Dialect::Extended, Vocabulary::of(ids.iter().map(|id| format!("{id},")).collect(), true)));
        }
        forms.extend([Dialect::Extended, Dialect::Standard, Dialect::WithoutUsage].map(|dialect| (dialect, as_text())));
        let mut refusal = Failure::Empty;
        for (dialect, mut vocabulary) in forms {
            let template = Template::new(settings, &model, dialect);
            match prober.calibrate(&template, &mut vocabulary).await {
                Ok(true) => return Ok(Server { template, vocabulary, tokenizer }),
                Ok(false) => {}
                Err(failure) if may_be_the_form(&failure, vocabulary.are_ids) => refusal = failure,
                Err(failure) => return Err(explain(endpoint, &failure)),
            }
        }
        Err(explain(endpoint, &refusal))
    }
}
