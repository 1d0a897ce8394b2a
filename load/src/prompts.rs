//! The prompts of a load, one after another: made up, from a data set, or after a trace.

use crate::body::{Content, Dialect, Template};
use crate::dataset::{Arrival, Dataset, Text};
use crate::error::Error;
use crate::probe::{Server, Tokenizer, Vocabulary, words};
use berth_spec::load::{Lengths, Settings};
use bytes::Bytes;
use rand::rngs::{SmallRng, StdRng};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

/// vLLM keeps the conversations whose lengths are within these bounds.
const CONVERSATION_PROMPT: std::ops::RangeInclusive<u32> = 4..=1024;
const CONVERSATION_TOTAL: u32 = 2048;
/// A load of unknown length measures this many conversations, and then goes round.
const CONVERSATIONS: usize = 2000;
const BYTES_PER_TOKEN: usize = 4;
/// Each pass over a data set starts its prompts with this many words of its own, so that no cache has them.
const MARK_WORDS: usize = 4;

#[derive(Default)]
pub struct Prompt {
    pub body: Bytes,
    /// It is there if the prompt was made to a length.
    pub input_tokens: Option<u32>,
    pub output_tokens: u32,
    /// It is there if no more than this much of the prompt should be in a cache.
    pub shared_tokens: Option<u32>,
}

enum Source {
    MadeUp { input: Lengths, prefix: Lengths },
    Texts { texts: Vec<Text>, mark: String },
    Trace { arrivals: Vec<Arrival>, block_tokens: u32 },
}

pub struct Prompts {
    template: Template,
    vocabulary: Vocabulary,
    source: Source,
    output: Option<Lengths>,
    random: StdRng,
    /// The parts that prompts share are drawn from this seed, again for each.
    shared_seed: u64,
    made: usize,
}

async fn count_tokens(text: &str, tokenizer: Option<&Tokenizer>) -> u32 {
    let counted = if let Some(tokenizer) = tokenizer { tokenizer.tokens(text).await } else { None };
    counted.map_or(text.len().div_ceil(BYTES_PER_TOKEN), |tokens| tokens.len()) as u32
}

/// Turns conversations into prompts with the lengths of their replies, as many as are wanted.
async fn measure(texts: Vec<Text>, wanted: usize, tokenizer: Option<&Tokenizer>) -> Vec<Text> {
    let mut kept = Vec::new();
    for text in texts {
        let Text::Conversation { prompt, reply } = text else {
            kept.push(text);
            continue;
        };
        if kept.len() < wanted {
            let (input, output) = (count_tokens(&prompt, tokenizer).await, count_tokens(&reply, tokenizer).await);
            if CONVERSATION_PROMPT.contains(&input)
                && output >= *CONVERSATION_PROMPT.start()
                && input + output <= CONVERSATION_TOTAL
            {
                kept.push(Text::Prompt { prompt, output_tokens: Some(output) });
            }
        }
    }
    kept
}

/// A trace doesn't say how long its blocks are. That is the least power of two with which its ids cover every prompt.
fn block_tokens(arrivals: &[Arrival]) -> u32 {
    let with_blocks = arrivals.iter().filter(|arrival| !arrival.blocks.is_empty());
    with_blocks.map(|it| it.input_tokens.div_ceil(it.blocks.len() as u32).next_power_of_two()).max().unwrap_or(1)
}

fn draws(seed: u64, below: usize) -> impl Iterator<Item = usize> {
    let mut random = SmallRng::seed_from_u64(seed);
    std::iter::repeat_with(move || random.random_range(0..below))
}

fn with_mark(messages: &[Value], mark: &str) -> Value {
    let mut messages = messages.to_vec();
    match messages[0].get_mut("content") {
        Some(Value::String(text)) => text.insert_str(0, mark),
        Some(Value::Array(parts)) => parts.insert(0, json!({"type": "text", "text": mark})),
        _ => {}
    }
    messages.into()
}

impl Prompts {
    pub async fn new(
        server: Server,
        settings: &Settings,
        dataset: Option<Dataset>,
        requests: Option<u32>,
        mut random: StdRng,
    ) -> Result<Prompts, Error> {
        let source = match dataset {
            None => Source::MadeUp {
                input: settings.input_tokens.unwrap_or(Settings::DEFAULT_INPUT),
                prefix: settings.prefix_tokens.unwrap_or(Lengths { from: 0, to: 0 }),
            },
            Some(Dataset { arrivals, .. }) if !arrivals.is_empty() => {
                Source::Trace { block_tokens: block_tokens(&arrivals), arrivals }
            }
            Some(Dataset { texts, .. }) => {
                let wanted = requests.map_or(CONVERSATIONS, |requests| requests as usize);
                let texts = measure(texts, wanted, server.tokenizer.as_ref()).await;
                if texts.is_empty() {
                    let bounds = "a prompt of 4 to 1,024 tokens, a reply of 4 or more, and at most 2,048 in all";
                    return Err(Error::Input(format!("no conversation of the data set has {bounds}")));
                }
                Source::Texts { texts, mark: String::new() }
            }
        };
        let Server { template, vocabulary, .. } = server;
        Ok(Prompts {
            template,
            vocabulary,
            source,
            output: settings.output_tokens,
            shared_seed: random.random(),
            random,
            made: 0,
        })
    }

    /// Whether a reply can end before the length that is asked of it.
    pub fn may_end_early(&self) -> bool {
        self.template.dialect != Dialect::Extended
    }

    /// Gives a prompt of `tokens` in all. Each part is a seed and a number of tokens, and fresh pieces follow the last.
    fn make_up(
        vocabulary: &Vocabulary,
        tokens: u32,
        parts: impl Iterator<Item = (u64, u32)>,
        fresh_seed: u64,
    ) -> String {
        let pieces = |tokens: f64| (tokens / vocabulary.tokens_per_piece).round() as usize;
        let choices = vocabulary.pieces.len();
        let shared = parts.flat_map(|(seed, tokens)| draws(seed, choices).take(pieces(tokens.into())));
        vocabulary
            .join(shared.chain(draws(fresh_seed, choices)).take(pieces(f64::from(tokens) - vocabulary.overhead).max(1)))
    }

    pub fn next(&mut self) -> Prompt {
        let Prompts { template, vocabulary, random, shared_seed, .. } = self;
        let number = self.made;
        self.made += 1;
        let fresh_seed = random.random();
        let mut draw = |lengths: Lengths| random.random_range(lengths.from..=lengths.to);
        let asked = self.output.map(&mut draw);
        let build = |content: Content<'_>, own_output: Option<u32>| {
            let output_tokens = asked.or(own_output).unwrap_or(Settings::DEFAULT_OUTPUT.from);
            Prompt { body: template.body(content, output_tokens), output_tokens, ..Prompt::default() }
        };
        let known = |tokens: u32| vocabulary.is_calibrated.then_some(tokens);
        match &mut self.source {
            Source::MadeUp { input, prefix } => {
                let (tokens, shared) = (draw(*input), draw(*prefix));
                let prompt = Prompts::make_up(vocabulary, tokens, [(*shared_seed, shared)].into_iter(), fresh_seed);
                let shared_tokens = Some(shared + vocabulary.overhead as u32);
                Prompt { input_tokens: known(tokens), shared_tokens, ..build(Content::Prompt(&prompt), None) }
            }
            Source::Trace { arrivals, block_tokens } => {
                let arrival = &arrivals[number % arrivals.len()];
                let blocks = arrival.blocks.iter().map(|id| (shared_seed.wrapping_add(*id), *block_tokens));
                let prompt = Prompts::make_up(vocabulary, arrival.input_tokens, blocks, fresh_seed);
                Prompt {
                    input_tokens: known(arrival.input_tokens),
                    ..build(Content::Prompt(&prompt), arrival.output_tokens)
                }
            }
            Source::Texts { texts, mark } => {
                if number.is_multiple_of(texts.len()) {
                    let chosen: String = words().sample(random, MARK_WORDS).map(String::as_str).collect();
                    *mark = format!("{}\n", chosen.trim_start());
                }
                let marked = |prompt: &str| Value::from(format!("{mark}{prompt}")).to_string();
                match &texts[number % texts.len()] {
                    Text::Prompt { prompt, output_tokens } => build(Content::Prompt(&marked(prompt)), *output_tokens),
                    Text::Conversation { prompt, .. } => build(Content::Prompt(&marked(prompt)), None),
                    Text::Messages { messages, output_tokens } => {
                        build(Content::Messages(&with_mark(messages, mark).to_string()), *output_tokens)
                    }
                }
            }
        }
    }
}
