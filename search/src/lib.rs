//! Which of a sweep's points to run next, from the results so far. No I/O, and no nodes.
//!
//! A [`Cutoff`] walks up each series until a point ends it. A [`Search`] jumps about in them, and leaves those that can't
//! win. Neither remembers the order of its results, so one that is built anew from the store makes the same choices.

mod choice;
mod curve;
mod cutoff;
mod grid;
mod lessons;
mod probe;
mod search;

pub use cutoff::{Cutoff, Links};
pub use grid::{Budget, Cost, Direction, Finding, Grid, Series, Step};
pub use search::Search;
