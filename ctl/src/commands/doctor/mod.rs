//! `ctl doctor`: what would keep Berth from working here, and how to put it right.

mod cluster;
mod machine;

use crate::node_flags::NodeFlags;
use crate::output::{self, json_text, stdout};
use anyhow::Result;
use clap::Args;
use serde_json::json;
use std::path::PathBuf;

#[derive(Args)]
pub struct Flags {
    /// A directory whose disk is checked, such as an agent's [default: BERTH_HOME]
    #[arg(long, env = "BERTH_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "To check this machine as an agent with these flags would see it")]
    node: NodeFlags,
}

struct Finding {
    check: &'static str,
    state: &'static str,
    found: String,
    fix: String,
}

const PROBLEM: &str = "problem";

fn ok(check: &'static str, found: impl Into<String>) -> Finding {
    Finding { check, state: "ok", found: found.into(), fix: String::new() }
}

/// Some jobs won't work.
fn warning(check: &'static str, found: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { check, state: "warning", found: found.into(), fix: fix.into() }
}

fn problem(check: &'static str, found: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { state: PROBLEM, ..warning(check, found, fix) }
}

/// It starts no cluster, and changes no GPU.
pub async fn doctor(Flags { data_dir, json: as_json, node }: Flags) -> Result<u8> {
    let (gpus, docker, cluster) =
        tokio::join!(machine::gpus(node.backend()?, node.power_control()), machine::docker(), cluster::check());
    let findings =
        Vec::from_iter(gpus.into_iter().chain([machine::cgroups(), docker, machine::disk(data_dir)]).chain(cluster));
    if as_json {
        let describe = |Finding { check, state, found, fix }: &Finding| json!({"check": check, "state": state, "found": found, "fix": json_text(fix)});
        output::json_array(&mut stdout(), findings.iter().map(describe))?;
    } else {
        let rows = findings.iter().flat_map(|Finding { check, state, found, fix }| {
            let fix = (!fix.is_empty()).then(|| vec![String::new(), String::new(), format!("fix: {fix}")]);
            [[check, state, found.as_str()].map(str::to_owned).to_vec()].into_iter().chain(fix)
        });
        output::table(&mut stdout(), &["check", "state", "found"], rows)?;
    }
    Ok(findings.iter().any(|finding| finding.state == PROBLEM).into())
}
