//! `ctl nodes`.

use crate::client::Client;
use crate::output::{self, joined, json_number, json_text, note, readable, stdout};
use anyhow::Result;
use berth_proto::v1;
use serde_json::{Value, json};

fn state(node: &v1::Node) -> &'static str {
    if node.reachable { "ready" } else { "unreachable" }
}

fn gpu_state(gpu: &v1::node::Gpu) -> String {
    gpu.state().as_str_name().trim_start_matches("STATE_").to_lowercase()
}

fn to_json(node: &v1::Node) -> Value {
    let inventory = node.inventory.clone().unwrap_or_default();
    let gpu = |(info, gpu): (&v1::GpuInfo, &v1::node::Gpu)| {
        let reading = gpu.reading.unwrap_or_default();
        json!({
            "index": info.index,
            "uuid": json_text(&info.uuid),
            "model": info.model,
            "state": gpu_state(gpu),
            "reason": json_text(&gpu.reason),
            "memory_used_mib": reading.memory_used_mib,
            "memory_total_mib": info.memory_total_mib,
            "utilization_pct": reading.utilization_pct,
            "power_w": json_number(reading.power_w),
            "power_limit_w": json_number(reading.power_limit_w),
            "temperature_c": reading.temperature_c,
        })
    };
    json!({
        "name": node.name,
        "state": state(node),
        "reason": json_text(&inventory.problem),
        "labels": inventory.labels,
        "cpus": inventory.millicpus / 1000,
        "memory_mib": inventory.memory_mib,
        "driver": json_text(&inventory.driver),
        "simulated": inventory.simulated,
        "gpus": inventory.gpus.iter().zip(&node.gpus).map(gpu).collect::<Value>(),
    })
}

fn rows(node: &v1::Node) -> Vec<Vec<String>> {
    let inventory = node.inventory.clone().unwrap_or_default();
    let labels = joined(inventory.labels.iter().map(|(key, value)| format!("{key}={value}")), ",");
    let name = if labels.is_empty() { node.name.clone() } else { format!("{} ({labels})", node.name) };
    if node.gpus.is_empty() {
        let why = if inventory.problem.is_empty() { "no GPUs" } else { &inventory.problem };
        return vec![[&name, "-", "-", state(node), "-", "-", "-", why].map(str::to_owned).to_vec()];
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
            if node.reachable { gpu_state(gpu) } else { state(node).to_owned() },
            format!("{used}/{total}"),
            whole(reading.utilization_pct.map(f64::from)),
            format!("{}/{}", whole(reading.power_w), whole(reading.power_limit_w)),
            gpu.reason.clone(),
        ]
    };
    inventory.gpus.iter().zip(&node.gpus).map(row).collect()
}

pub async fn list(as_json: bool) -> Result<()> {
    let nodes = Client::connect()
        .await?
        .call(async |mut api| Ok(api.list_nodes(v1::ListNodesRequest {}).await?.into_inner().nodes))
        .await?;
    if as_json {
        output::json_array(&mut stdout(), nodes.iter().map(to_json))?;
    } else if nodes.is_empty() {
        note("no node has joined yet: start `ctl agent` on one");
    } else {
        let header = ["node", "gpu", "model", "state", "memory MiB", "use %", "power W", "reason"];
        output::table(&mut stdout(), &header, nodes.iter().flat_map(rows))?;
    }
    Ok(())
}
