//! What can be wrong with a question about the results.

use berth_spec::{Diagnostic, Sources};

pub type Result<T> = std::result::Result<T, BadQuery>;

#[derive(Debug, thiserror::Error)]
pub enum BadQuery {
    #[error("error: {0}")]
    Flag(String),
    /// It is worded in full, with the place in the expression.
    #[error("{0}")]
    Expression(String),
}

impl BadQuery {
    pub(crate) fn in_expression(sources: &Sources, diagnostic: &Diagnostic) -> BadQuery {
        BadQuery::Expression(sources.error(diagnostic))
    }
}
