//! Results as rows: their columns, selection, order and statistics. No I/O.

mod error;
mod fact;
mod json;
mod numbers;
mod recompute;
mod select;
mod summary;
mod table;

pub use error::BadQuery;
pub use fact::Fact;
pub use numbers::json_number;
pub use table::{Cell, Column, Results, Row};
