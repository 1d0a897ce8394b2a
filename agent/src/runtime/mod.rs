//! Where a task runs: as a process, in a Docker container, or in a Pod.

pub(crate) mod docker;
pub(crate) mod pod;
