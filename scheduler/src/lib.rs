//! The cluster's state and every decision about it, with no I/O, clock, threads or async.
//!
//! The caller feeds [`Input`]s to [`Scheduler::apply`], calls [`Scheduler::decide`] once for the batch, and carries
//! out the [`Effect`]s. It calls `decide` again at [`Scheduler::next_deadline`].

mod cluster;
mod job;
mod policy;
mod queue;
mod scheduler;
mod types;

pub use policy::{Reasons, Refusal};
pub use queue::decayed;
pub use scheduler::Scheduler;
pub use types::*;
