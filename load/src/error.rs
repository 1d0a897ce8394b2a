//! Why a load couldn't run, and why one request has failed.

use berth_model::text::show_duration;
use http::StatusCode;
use std::time::Duration;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The settings or the data set are wrong.
    #[error("{0}")]
    Input(String),
    #[error("{0}")]
    Server(String),
    #[error("the load generator can't go on: {0}")]
    Io(#[from] std::io::Error),
}

/// Its words complete "the server …". What they quote is the server's own, and may hold the prompt or the key.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("can't be reached: {0}")]
    Unreachable(String),
    #[error("closed the connection without an answer: {0}")]
    Closed(String),
    #[error("answered {0}: {1}")]
    Status(StatusCode, String),
    #[error("doesn't stream, and answered: {0}")]
    NotAStream(String),
    #[error("sent a broken event: {0}")]
    BrokenEvent(String),
    #[error("sent an error: {0}")]
    Reported(String),
    #[error("cut a stream short")]
    Cut,
    #[error("ended a stream that had no output")]
    Empty,
    #[error("hadn't finished a reply after {}", show_duration(*.0))]
    TimedOut(Duration),
}

impl Failure {
    /// Passes what it quotes through `clean`.
    pub fn cleaned(mut self, clean: impl Fn(&str) -> String) -> Failure {
        if let Failure::Status(_, text)
        | Failure::NotAStream(text)
        | Failure::BrokenEvent(text)
        | Failure::Reported(text) = &mut self
        {
            *text = clean(text);
        }
        self
    }
}
