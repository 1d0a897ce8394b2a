//! What a job keeps of its Slurm script.

use crate::job::spec::constant;
use crate::syntax::diagnostic::{Diagnostic, Result};
use crate::syntax::fields::{SLURM, names};
use crate::syntax::node::YamlNode;
use crate::syntax::units;

/// The parameter of an array, which is thereby its variable too.
pub const ARRAY_TASK: &str = "SLURM_ARRAY_TASK_ID";
/// The hidden command by which a script of several nodes runs its steps on the others, and what that prints once it listens.
pub const STEPS_COMMAND: &str = "__steps";
pub const READY_FOR_STEPS: &str = "ready for steps";
/// These hold the key that the steps are sent under, and each node's `host:port` for them.
pub const STEPS_KEY: &str = "BERTH_STEPS_KEY";
pub const STEPS_ADDRESSES: &str = "BERTH_STEPS_ADDRS";
/// The script reaches its node as one argument, of which the kernel takes 128 KiB.
const MAX_SCRIPT_BYTES: usize = 100 << 10;

#[derive(Debug)]
pub struct Slurm {
    /// `None` if `run` is itself the script.
    pub script: Option<String>,
    pub output: Option<String>,
    pub error: Option<String>,
    pub append: bool,
}

impl Slurm {
    pub(crate) fn parse(node: &YamlNode) -> Result<Slurm> {
        node.only_keys("`slurm`", &names(&[SLURM]))?;
        let text = |key: &str| node.get(key).map(|value| Ok(value.text(&format!("`{key}`"))?.to_owned())).transpose();
        let script = text("script")?;
        if script.as_ref().is_some_and(|script| script.len() > MAX_SCRIPT_BYTES) {
            return Err(Diagnostic::new(node.span, "the Slurm script is larger than the limit of 100 KiB")
                .hint("move the bulk of it to a file that it runs"));
        }
        let append = constant(node, "append", units::boolean)?.unwrap_or(false);
        Ok(Slurm { script, output: text("output")?, error: text("error")?, append })
    }
}
