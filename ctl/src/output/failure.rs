//! How a command ends when it fails: one message, and the exit status.

use crate::output::note;
use berth_client::BadRequest;
use berth_results::BadQuery;
use berth_spec::{Diagnostic, Sources};
use std::fmt;

/// Bad usage or a bad job file, already worded in full.
#[derive(Debug)]
struct Misuse(String);

impl fmt::Display for Misuse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Misuse {}

pub fn misuse(message: impl fmt::Display) -> anyhow::Error {
    Misuse(format!("error: {message}")).into()
}

pub fn mistake(sources: &Sources, diagnostic: &Diagnostic) -> anyhow::Error {
    Misuse(sources.error(diagnostic)).into()
}

/// Prints the error, and gives the exit status.
pub fn report(error: &anyhow::Error) -> u8 {
    // A reader such as `head` has all that it wants.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return 0;
    }
    if let Some(misuse) = error.downcast_ref::<Misuse>() {
        note(misuse);
    } else if let Some(query) = error.downcast_ref::<BadQuery>() {
        note(query);
    } else if let Some(request) = error.downcast_ref::<BadRequest>() {
        note(format!("error: {request}"));
    } else {
        note(format!("error: {error:#}"));
        return 1;
    }
    2
}
