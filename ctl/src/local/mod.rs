//! This machine's own cluster: a controller and an agent in one background process, for its owner alone.

mod home;
mod logind;

pub use home::{Home, Running, Setup};

pub const SERVE_COMMAND: &str = "__cluster";
