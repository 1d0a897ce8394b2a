//! A job as it is stored: its fields, each of its points, and the verdict on a run.

pub mod claim;
pub(crate) mod command;
pub(crate) mod members;
pub(crate) mod plan;
pub(crate) mod point;
pub(crate) mod schema;
pub(crate) mod search;
pub(crate) mod series;
pub(crate) mod server;
pub(crate) mod slurm;
pub(crate) mod spec;
pub(crate) mod variables;
pub(crate) mod verdict;
pub(crate) mod warmup;
