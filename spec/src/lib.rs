//! Job files: parsing, validation, sweeps and expressions. No I/O.
//!
//! A job file becomes a [`Draft`] on the submitter's machine, where flags, files and variables are folded in. The
//! result travels and is stored as JSON, from which the controller builds the same [`Plan`].

mod job;
pub mod load;
mod metrics;
mod submit;
mod sweep;
mod syntax;

pub use berth_search::Direction;
pub use job::claim;
pub use job::command::Command;
pub use job::members::{MAX_MEMBERS, ServerCopy};
pub use job::plan::{Lane, Plan};
pub use job::point::{Limits, Mount, Point, Request, ServerSettings};
pub use job::schema::json_schema;
pub use job::search::{Goal, Search, WITHIN};
pub use job::server::{Ready, Server};
pub use job::slurm::{ARRAY_TASK, READY_FOR_STEPS, STEPS_ADDRESSES, STEPS_COMMAND, STEPS_KEY, Slurm};
pub use job::spec::{OnFailure, Spec};
pub use job::variables::is_set_by_berth;
pub use job::verdict::Verdict;
pub use metrics::measure::{MarkScanner, Marks, Measure};
pub use metrics::metric::{BUILT_IN_METRICS, MAX_METRICS, MAX_NAME_BYTES, MEASURED_S, Metric, MetricSource, Metrics};
pub use metrics::metric_regex::MetricRegex;
pub use metrics::number::{NotANumber, Quantity, check_unit, parse_quantity};
pub use metrics::scan::{MetricScanner, plain_text};
pub use submit::check::size::MAX_JOB_BYTES;
pub use submit::draft::{Draft, Submission, Submitter};
pub use submit::writing::{job_file, starter_file};
pub use sweep::MAX_POINTS;
pub use syntax::diagnostic::{Diagnostic, Sources, Span, suggest};
pub use syntax::expr::{Expr, Value};
pub use syntax::globs::{Glob, MAX_PATH_BYTES, Step};
pub use syntax::params::Params;
pub use syntax::template::{MAX_POINT_BYTES, Template};
pub use syntax::units;
pub use syntax::yaml::MAX_FILE_BYTES;
