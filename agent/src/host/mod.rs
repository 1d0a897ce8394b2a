//! The machine that the agent runs on: accounts, processes, cgroups, locks, terminals and files.

pub(crate) mod account;
pub(crate) mod archive;
pub(crate) mod console;
pub(crate) mod directory;
pub(crate) mod limits;
pub(crate) mod locks;
pub(crate) mod masking;
pub(crate) mod processes;
pub(crate) mod remove_tree;
pub(crate) mod sys;
pub(crate) mod workdir;
