//! The machine that the agent runs on: accounts, processes, cgroups, locks, terminals and files.

pub(crate) mod account;

pub(crate) mod cgroup;
pub(crate) mod console;
mod delegation;
pub(crate) mod directory;
pub(crate) mod limits;
pub(crate) mod locks;
pub(crate) mod masking;
mod migrations;
pub(crate) mod network;
pub(crate) mod processes;
pub(crate) mod remove_tree;
