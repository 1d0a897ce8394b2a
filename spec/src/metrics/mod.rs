//! How metrics are declared, and how numbers are found in a run's output.

pub(crate) mod measure;
pub(crate) mod metric;
pub(crate) mod metric_regex;
pub(crate) mod number;
pub(crate) mod scan;
