//! `ctl policy`, and the same flags of `ctl users`.

use crate::cluster;
use crate::output::failure::misuse;
use crate::output::{self, joined, stdout};
use anyhow::Result;
use berth_model::text::show_duration;
use berth_proto::v1::{GetPolicyRequest, Policy};
use berth_spec::units;
use clap::Args;
use serde_json::Value;
use std::time::Duration;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    limits: Limits,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

// Each is a duration or `none`. For one user, `default` goes back to the cluster's.
#[derive(Args, Clone, Copy)]
pub struct Limits {
    /// For a user's job without a `timeout`; or `none`
    #[arg(long, value_name = "DURATION", value_parser = setting)]
    default_timeout: Option<Setting>,
    /// The longest `timeout` that a user may ask for; or `none`
    #[arg(long, value_name = "DURATION", value_parser = setting)]
    max_timeout: Option<Setting>,
    /// Cancel a user's run whose GPUs have done nothing for this long; or `none`
    #[arg(long, value_name = "DURATION", value_parser = setting)]
    idle_timeout: Option<Setting>,
}

/// It has milliseconds, 0 for no limit, and nothing for the cluster's.
#[derive(Clone, Copy)]
struct Setting(Option<u64>);

fn setting(text: &str) -> Result<Setting, String> {
    match (text.to_ascii_lowercase().as_str(), units::duration(text)) {
        ("none", _) => Ok(Setting(Some(0))),
        ("default", _) => Ok(Setting(None)),
        (_, Ok(time)) if time >= Duration::from_secs(1) => Ok(Setting(Some(time.as_millis() as u64))),
        _ => Err("use a duration such as `12h`, `none`, or for one user `default`".to_owned()),
    }
}

impl Limits {
    fn given(self) -> impl Iterator<Item = Setting> {
        [self.default_timeout, self.max_timeout, self.idle_timeout].into_iter().flatten()
    }

    pub fn is_empty(self) -> bool {
        self.given().next().is_none()
    }

    pub fn over(self, old: Option<Policy>) -> Policy {
        let old = old.unwrap_or_default();
        Policy {
            default_timeout_ms: self.default_timeout.map_or(old.default_timeout_ms, |new| new.0),
            max_timeout_ms: self.max_timeout.map_or(old.max_timeout_ms, |new| new.0),
            idle_timeout_ms: self.idle_timeout.map_or(old.idle_timeout_ms, |new| new.0),
        }
    }
}

fn by_name(policy: Policy) -> [(&'static str, Option<u64>); 3] {
    [("default", policy.default_timeout_ms), ("max", policy.max_timeout_ms), ("idle", policy.idle_timeout_ms)]
}

fn in_words(ms: u64) -> String {
    if ms == 0 { "none".to_owned() } else { show_duration(Duration::from_millis(ms)) }
}

fn json_entry(name: &str, ms: u64) -> (String, Value) {
    (format!("{name}_timeout_s"), (ms > 0).then_some(ms / 1000).into())
}

/// It has only the limits that differ from the cluster's.
pub fn own_json(policy: Policy) -> Value {
    by_name(policy).into_iter().filter_map(|(name, ms)| Some(json_entry(name, ms?))).collect()
}

pub fn own_words(policy: Policy) -> String {
    joined(by_name(policy).into_iter().filter_map(|(name, ms)| Some(format!("{name} {}", in_words(ms?)))), ", ")
}

pub async fn policy(Flags { limits, json }: Flags) -> Result<()> {
    if limits.given().any(|setting| setting.0.is_none()) {
        return Err(misuse("`default` is for one user's limit: for the cluster's, give a duration or `none`"));
    }
    let client = cluster::connect().await?;
    if !limits.is_empty() {
        client.call(async |mut api| Ok(api.set_policy(limits.over(None)).await?)).await?;
    }
    let found = client.call(async |mut api| Ok(api.get_policy(GetPolicyRequest {}).await?.into_inner())).await?;
    let (of_cluster, own) = (by_name(found.cluster.unwrap_or_default()), found.own.unwrap_or_default());
    if json {
        let mut all: Value = of_cluster.into_iter().map(|(name, ms)| json_entry(name, ms.unwrap_or(0))).collect();
        all["own"] = own_json(own);
        return Ok(output::line(format!("{all:#}"))?);
    }
    let rows = of_cluster.into_iter().zip(by_name(own)).map(|((name, ms), (_, own))| {
        let own = own.map(|ms| format!(", and for you {}", in_words(ms))).unwrap_or_default();
        vec![format!("{name} timeout"), in_words(ms.unwrap_or(0)) + &own]
    });
    Ok(output::table(&mut stdout(), &["limit", "for users' jobs"], rows)?)
}
