//! What each command does. `cli` lists them.

pub(crate) mod answer;
pub(crate) mod attach;
pub(crate) mod backup;
pub(crate) mod cli;
pub(crate) mod compare;
pub(crate) mod control;
pub(crate) mod doctor;
pub(crate) mod hooks;
pub(crate) mod jobs;
pub(crate) mod load;
pub(crate) mod local;
pub(crate) mod login;
pub(crate) mod logs;
pub(crate) mod manual;
pub(crate) mod metrics;
pub(crate) mod nodes;
pub(crate) mod plot;
pub(crate) mod pull;
pub(crate) mod report;
pub(crate) mod results;
pub(crate) mod steps;
pub(crate) mod submit;
pub(crate) mod top;
pub(crate) mod users;
pub(crate) mod wait;
