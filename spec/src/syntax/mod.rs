//! Text as people write it: YAML and JSON as a tree, templates, expressions, units, patterns, and errors that point into it.

pub(crate) mod diagnostic;
pub(crate) mod expr;
pub(crate) mod field;
pub(crate) mod fields;
pub(crate) mod globs;
pub(crate) mod json;
pub(crate) mod node;
pub(crate) mod params;
pub(crate) mod regexes;
pub(crate) mod rows;
pub(crate) mod shapes;
pub(crate) mod template;
pub mod units;
pub(crate) mod yaml;
