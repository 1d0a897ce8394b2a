//! The clients' service. Its parts read the store themselves, and pass every change to the leader's task.

mod attach;
mod backup;
mod cluster;
mod events;
pub(crate) mod health;
mod listing;
mod names;
mod pages;
pub(crate) mod proxy;
mod queries;
mod read_log;
mod removal;
mod reuse;
mod submits;
mod views;
mod watch;

pub(crate) use cluster::ClusterService;
pub(crate) use queries::JobReader;
