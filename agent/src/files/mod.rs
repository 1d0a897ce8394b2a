//! A job's own files: its metrics, its outputs, its synced directory and its repository.

pub(crate) mod archive;
pub(crate) mod checkpoint;
pub(crate) mod file_op;
pub(crate) mod git;
pub(crate) mod interpreter;
pub(crate) mod metric_files;
pub(crate) mod workdir;
