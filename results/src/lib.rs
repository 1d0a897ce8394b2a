//! Results as rows: their columns, selection, order and statistics. No I/O.

mod best;
mod compare;
mod error;
mod fact;
mod json;
mod numbers;
mod plot;
mod recompute;
mod select;
mod statistics;
mod summary;
mod table;

pub use compare::{Comparison, Observation, Pair, Side};
pub use error::BadQuery;
pub use fact::Fact;
pub use json::json_members;
pub use numbers::json_number;
pub use plot::{Figure, Format as PlotFormat, PlotRequest};
pub use statistics::Change;
pub use table::{Cell, Column, Results, Row};
