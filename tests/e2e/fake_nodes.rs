//! Nodes that speak the agent protocol and run nothing, for more GPUs or results than real agents give in a test's time.

use berth_client::Dialer;
use berth_proto::v1::node_status::{Condition, condition::Kind};
use berth_proto::v1::{self, agents_client::AgentsClient, attempt_ended::Outcome, order, report};
use berth_tests::Cluster;
use std::time::Duration;
use tokio::runtime::Runtime;
use tokio_stream::wrappers::UnboundedReceiverStream;

/// The metrics that a point reports, by its number.
type Metrics = fn(u32) -> Vec<(String, f64)>;

/// The nodes last until this is dropped.
pub fn start(cluster: &Cluster, nodes: usize, gpus: u32, metrics: Metrics) -> Runtime {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let token = std::fs::read_to_string(cluster.state("controller/join.token")).unwrap();
    for node in 0..nodes {
        let mut dialer = Dialer::new(&cluster.variables["BERTH_ADDR"], token.trim()).unwrap();
        runtime.spawn(async move {
            loop {
                attend(&mut dialer, &format!("gpu-node-{node:04}"), gpus, metrics).await;
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        });
    }
    runtime
}

fn status(node: &str, gpus: u32) -> v1::NodeStatus {
    let gpu = |index| v1::GpuInfo {
        index,
        uuid: format!("GPU-{node}-{index:022}"),
        model: "NVIDIA H100 80GB HBM3".to_owned(),
        memory_total_mib: Some(80 << 10),
        links: vec![v1::Link::Fast.into(); gpus as usize],
        ..Default::default()
    };
    let reading = |index| v1::GpuReading {
        index,
        memory_used_mib: Some(4),
        utilization_pct: Some(0),
        power_w: Some(60.5),
        power_limit_w: Some(400.0),
        temperature_c: Some(40),
        clock_mhz: Some(1410),
        energy_j: Some(1e6),
    };
    v1::NodeStatus {
        inventory: Some(v1::Inventory { gpus: (0..gpus).map(gpu).collect(), max_jobs: 256, ..Default::default() }),
        conditions: vec![Condition { kind: Kind::Free.into(), ..Default::default() }; gpus as usize],
        readings: (0..gpus).map(reading).collect(),
        ..Default::default()
    }
}

async fn attend(dialer: &mut Dialer, name: &str, gpus: u32, metrics: Metrics) -> Option<()> {
    let (outbox, reports) = tokio::sync::mpsc::unbounded_channel();
    let send = |kind| outbox.send(v1::Report { kind: Some(kind), sent_at_ms: 0 }).ok();
    let status = status(name, gpus);
    let heartbeat = v1::Heartbeat { readings: status.readings.clone(), ..Default::default() };
    send(report::Kind::Hello(v1::Hello {
        protocol: berth_proto::PROTOCOL_VERSION,
        name: name.to_owned(),
        instance: name.to_owned(),
        boot_id: name.to_owned(),
        process: name.to_owned(),
        status: Some(status),
        ..Default::default()
    }))?;
    let mut client = AgentsClient::new(dialer.dial().await.ok()?);
    let mut orders = client.attend(UnboundedReceiverStream::new(reports)).await.ok()?.into_inner();
    let mut beats = tokio::time::interval(Duration::from_secs(1));
    loop {
        tokio::select! {
            _ = beats.tick() => send(report::Kind::Heartbeat(heartbeat.clone()))?,
            order = orders.message() => if let order::Kind::Start(start) = order.ok()??.kind? {
                let metric = |(name, value)| v1::Metric { name, value: Some(value) };
                send(report::Kind::AttemptEnded(v1::AttemptEnded {
                    attempt: start.attempt,
                    allocation: start.allocation,
                    outcome: Outcome::Succeeded.into(),
                    exit_code: Some(0),
                    metrics: metrics(start.point).into_iter().map(metric).collect(),
                    ..Default::default()
                }))?
            },
        }
    }
}
