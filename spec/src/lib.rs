//! Job files: parsing, validation, sweeps and expressions. No I/O.
//!
//! A job file becomes a [`Draft`] on the submitter's machine, where flags, files and variables are folded in. The
//! result travels and is stored as JSON, from which the controller builds the same [`Plan`].

mod bind;
mod check;
pub mod claim;
mod command;
mod diagnostic;
mod draft;
mod expr;
mod field;
mod globs;
mod json;
mod measure;
mod metric;
mod metric_regex;
mod node;
mod number;
mod params;
mod plan;
mod point;
mod range;
mod regexes;
mod rows;
mod scan;
mod schema;
mod series;
mod server;
mod server_scripts;
mod shared_path;
mod slurm;
mod spec;
mod spreadsheet;
mod sweep;
mod template;
pub mod units;
mod usage;
mod variables;
mod vocabulary;
mod warmup;
mod writing;
mod yaml;

pub use check::size::MAX_JOB_BYTES;
pub use command::Command;
pub use diagnostic::{Diagnostic, Sources, Span, suggest};
pub use draft::{Draft, Submission, Submitter};
pub use expr::{Expr, Value};
pub use globs::{Glob, MAX_PATH_BYTES, Step};
pub use measure::{MarkScanner, Marks, Measure};
pub use metric::{BUILT_IN_METRICS, MAX_METRICS, MAX_NAME_BYTES, MEASURED_S, Metric, MetricSource, Metrics, Verdict};
pub use metric_regex::MetricRegex;
pub use number::{NotANumber, Quantity, check_unit, parse_quantity};
pub use params::Params;
pub use plan::{Lane, MAX_POINTS, Plan, WARMUP_POINT};
pub use point::{Limits, Mount, Point, Request};
pub use scan::{MetricScanner, plain_text};
pub use schema::json_schema;
pub use server::{Ready, Server};
pub use slurm::{ARRAY_TASK, Slurm};
pub use spec::{OnFailure, Spec};
pub use template::{MAX_POINT_BYTES, Template};
pub use variables::is_set_by_berth;
pub use writing::{job_file, starter_file};
pub use yaml::MAX_FILE_BYTES;
