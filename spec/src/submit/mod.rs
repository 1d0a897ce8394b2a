//! The way from a file and flags to a job: binding the submitter's files and variables, and the checks on a new job.

pub(crate) mod bind;
pub(crate) mod check;
pub(crate) mod draft;
pub(crate) mod server_scripts;
pub(crate) mod shared_path;
mod slurm;
pub(crate) mod usage;
pub(crate) mod writing;
