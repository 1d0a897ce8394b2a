//! Job files: parsing, validation, sweeps and expressions. No I/O.
//!
//! A job file becomes a [`Draft`] on the submitter's machine, where flags, files and variables are folded in. The
//! result travels and is stored as JSON, from which the controller builds the same [`Plan`].

mod bind;
mod check;
mod command;
mod diagnostic;
mod draft;
mod expr;
mod field;
mod metric;
mod node;
mod params;
mod plan;
mod point;
mod range;
mod scan;
mod schema;
mod server;
mod spec;
mod spreadsheet;
mod sweep;
mod template;
pub mod units;
mod usage;
mod variables;
mod vocabulary;
mod writing;
mod yaml;

pub use command::Command;
pub use diagnostic::{Diagnostic, Sources, Span, suggest};
pub use draft::{Draft, Submission, Submitter};
pub use expr::{Expr, Value};
pub use metric::{BUILT_IN_METRICS, MAX_METRICS, Metric, MetricSource, Metrics, Verdict, compile_metric_regex};
pub use params::Params;
pub use plan::{Lane, MAX_POINTS, Plan, WARMUP_POINT};
pub use point::{Limits, Mount, Point, Request};
pub use regex::bytes::Regex;
pub use scan::{MetricScanner, parse_number, plain_text};
pub use schema::json_schema;
pub use server::{Ready, Server};
pub use spec::{OnFailure, Spec};
pub use template::Template;
pub use variables::is_set_by_berth;
pub use writing::{job_file, starter_file};
pub use yaml::MAX_FILE_BYTES;
