//! `ctl nodes`, `ctl drain` and `ctl undrain`.

use crate::cluster;
use crate::output::{self, joined, json_number, json_text, note, readable, stdout};
use anyhow::Result;
use berth_model::text::plural;
use berth_proto::v1;
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Subcommand)]
pub enum Command {
    /// Forget a node that is gone for good. Berth takes your word that nothing runs there any more
    Remove { node: String },
}

#[derive(Args)]
pub struct Place {
    node: String,
    /// Only this GPU, by its index in `ctl nodes`
    #[arg(long, value_name = "I")]
    gpu: Option<u32>,
}

pub fn reason(node: &v1::Node) -> String {
    match &node.inventory {
        _ if !node.obstacle.is_empty() => format!("the node {}", node.obstacle),
        inventory => inventory.iter().map(|inventory| inventory.problem.clone()).collect(),
    }
}

pub fn to_json(node: &v1::Node) -> Value {
    let inventory = node.inventory.clone().unwrap_or_default();
    let gpu = |(info, gpu): (&v1::GpuInfo, &v1::node::Gpu)| {
        let reading = gpu.reading.unwrap_or_default();
        json!({
            "index": info.index,
            "uuid": json_text(&info.uuid),
            "model": info.model,
            "state": gpu.state().word(),
            "reason": json_text(&gpu.reason),
            "memory_used_mib": reading.memory_used_mib,
            "memory_total_mib": info.memory_total_mib,
            "shareable_mib": info.shareable_mib,
            "shared_mib": gpu.shared_mib,
            "utilization_pct": reading.utilization_pct,
            "power_w": json_number(reading.power_w),
            "power_limit_w": json_number(reading.power_limit_w),
            "temperature_c": reading.temperature_c,
            "holder": gpu.holder.map(|holder| holder.to_string()),
            "holder_name": json_text(&gpu.holder_name),
            "holder_user": json_text(&gpu.holder_user),
            "idle_s": gpu.idle_ms.map(|ms| ms / 1000),
        })
    };
    json!({
        "name": node.name,
        "state": node.state(),
        "reason": json_text(&reason(node)),
        "draining": node.draining,
        "labels": inventory.labels,
        "cpus": inventory.millicpus / 1000,
        "memory_mib": inventory.memory_mib,
        "driver": json_text(&inventory.driver),
        "simulated": inventory.simulated,
        "enforced": inventory.enforced,
        "gpus": inventory.gpus.iter().zip(&node.gpus).map(gpu).collect::<Value>(),
    })
}

fn note_what_is_enforced(nodes: &[v1::Node]) {
    let mut alike = BTreeMap::<_, Vec<&str>>::new();
    for node in nodes {
        let enforced = node.inventory.as_ref().map(|inventory| inventory.enforced.join(", ")).unwrap_or_default();
        alike.entry(enforced).or_default().push(&node.name);
    }
    for (enforced, names) in &alike {
        let place = if alike.len() == 1 { "every node".to_owned() } else { names.join(", ") };
        note(format!("enforced on {place}: {}", if enforced.is_empty() { "nothing" } else { enforced }));
    }
}

fn rows(node: &v1::Node) -> Vec<Vec<String>> {
    let inventory = node.inventory.clone().unwrap_or_default();
    let labels = joined(inventory.labels.iter().map(|(key, value)| format!("{key}={value}")), ",");
    let name = if labels.is_empty() { node.name.clone() } else { format!("{} ({labels})", node.name) };
    if node.gpus.is_empty() {
        let why = Some(reason(node)).filter(|why| !why.is_empty()).unwrap_or("no GPUs".to_owned());
        return vec![[&name, "-", "-", node.state(), "-", "-", "-", &why].map(str::to_owned).to_vec()];
    }
    let whole = |number: Option<f64>| readable(number.map(f64::round));
    let row = |(info, gpu): (&v1::GpuInfo, &v1::node::Gpu)| {
        let reading = gpu.reading.unwrap_or_default();
        let [used, total] =
            [reading.memory_used_mib, info.memory_total_mib].map(|mib| whole(mib.map(|mib| mib as f64)));
        vec![
            name.clone(),
            info.index.to_string(),
            info.model.clone(),
            if node.reachable { gpu.state().word() } else { node.state().to_owned() },
            format!("{used}/{total}"),
            whole(reading.utilization_pct.map(f64::from)),
            format!("{}/{}", whole(reading.power_w), whole(reading.power_limit_w)),
            gpu.reason.clone(),
        ]
    };
    inventory.gpus.iter().zip(&node.gpus).map(row).collect()
}

pub async fn list(as_json: bool) -> Result<()> {
    let list = async |mut api: berth_client::Api| Ok(api.list_nodes(v1::ListNodesRequest {}).await?.into_inner());
    let v1::ListNodesResponse { nodes, warnings } = cluster::connect().await?.call(list).await?;
    for warning in warnings {
        note(format!("warning: {warning}"));
    }
    if as_json {
        output::json_array(&mut stdout(), nodes.iter().map(to_json))?;
    } else if nodes.is_empty() {
        note("no node has joined yet: start `ctl agent` on one");
    } else {
        let header = ["node", "gpu", "model", "state", "memory MiB", "use %", "power W", "reason"];
        output::table(&mut stdout(), &header, nodes.iter().flat_map(rows))?;
        note_what_is_enforced(&nodes);
    }
    Ok(())
}

pub async fn drain(Place { node, gpu }: Place, undo: bool, reason: String) -> Result<()> {
    let request = v1::DrainRequest { node, gpu, undo, reason };
    let node =
        cluster::connect().await?.call(async |mut api| Ok(api.drain(request.clone()).await?.into_inner())).await?;
    let name = &node.name;
    let inventory = node.inventory.clone().unwrap_or_default();
    let having = |state| {
        let chosen =
            inventory.gpus.iter().zip(&node.gpus).filter(|(info, _)| gpu.is_none_or(|index| index == info.index));
        chosen.filter(|(_, gpu)| gpu.state() == state).map(|(info, _)| info.index).collect::<Vec<_>>()
    };
    match (having(v1::node::gpu::State::Allocated).len(), having(v1::node::gpu::State::Drained).first()) {
        (count @ 1.., _) if !undo => {
            note(format!("what runs on {} goes on, and nothing new starts", plural(count, "GPU")))
        }
        _ if undo && node.draining => note(format!("node {name} as a whole is still draining: `ctl undrain {name}`")),
        (_, Some(index)) if undo => note(format!("GPU {index} is still drained: `ctl undrain {name} --gpu {index}`")),
        _ if undo && gpu.is_some() && !node.reachable => {
            note(format!("node {name} is unreachable; to clear the GPU's errors too, run this again once it is back"))
        }
        _ => {}
    }
    Ok(())
}

pub async fn remove(node: String) -> Result<()> {
    let request = v1::RemoveNodeRequest { node, key: berth_host::random_id()? };
    let remove = async |mut api: berth_client::Api| Ok(api.remove_node(request.clone()).await?.into_inner());
    let lost = cluster::connect().await?.call(remove).await?.lost_attempts;
    note(format!("removed node {}, taking your word that nothing runs there any more", request.node));
    if lost > 0 {
        note(format!(
            "it had {}: a sweep's points run again, and a single job does if it has `retries`",
            plural(lost, "attempt")
        ));
    }
    Ok(())
}
