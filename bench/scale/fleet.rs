//! A thousand nodes that speak the real agent protocol, each on a TLS connection of its own, and run nothing.

use berth_client::Dialer;
use berth_proto::v1::node_status::{Condition, condition::Kind};
use berth_proto::v1::{self, agents_client::AgentsClient, attempt_ended::Outcome, cue::Stage, order, report};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;

pub const NODES: u64 = 1000;
pub const GPUS: u32 = 8;

#[derive(Default)]
pub struct Fleet {
    pub connected: AtomicU64,
    /// A member of a group counts once it is told to run.
    pub started: AtomicU64,
    pub last_start: Mutex<Option<Instant>>,
    /// How many more attempts may end. The rest go on running.
    endings: AtomicI64,
    more_endings: watch::Sender<()>,
}

fn status() -> v1::NodeStatus {
    let gpu = |index| v1::GpuInfo {
        index,
        uuid: format!("simulated-{index}"),
        model: "Simulated GPU".to_owned(),
        memory_total_mib: Some(80 << 10),
        links: vec![v1::Link::Fast.into(); GPUS as usize],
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
    let gpus = (0..GPUS).map(gpu).collect();
    v1::NodeStatus {
        inventory: Some(v1::Inventory { gpus, max_jobs: 256, simulated: true, ..Default::default() }),
        conditions: vec![Condition { kind: Kind::Free.into(), ..Default::default() }; GPUS as usize],
        readings: (0..GPUS).map(reading).collect(),
        obstacle: String::new(),
    }
}

fn ended(attempt: u64) -> report::Kind {
    let metric = |name: &str| v1::Metric { name: name.to_owned(), value: Some(1.0) };
    report::Kind::AttemptEnded(v1::AttemptEnded {
        attempt,
        allocation: attempt,
        outcome: Outcome::Succeeded.into(),
        exit_code: Some(0),
        metrics: berth_spec::BUILT_IN_METRICS.map(metric).into(),
        output_dir: format!("/var/lib/berth-agent/outputs/1/1-{attempt}"),
        ..Default::default()
    })
}

fn prepared(attempt: u64) -> report::Kind {
    report::Kind::Prepared(v1::Prepared { attempt, host: "192.0.2.1".to_owned(), master_port: 20_000, port: 0 })
}

impl Fleet {
    pub fn start(dialer: &Dialer, nodes: u64) -> Arc<Fleet> {
        let fleet = Arc::new(Fleet::default());
        (0..nodes).for_each(|node| drop(tokio::spawn(fleet.clone().be_a_node(node, dialer.clone().without_pings()))));
        fleet
    }

    pub fn let_end(&self, attempts: u64) {
        self.endings.store(attempts as i64, Relaxed);
        self.more_endings.send_replace(());
    }

    fn begin(&self, attempt: u64, held: &mut BTreeMap<u64, bool>) {
        held.insert(attempt, false);
        *self.last_start.lock().unwrap() = Some(Instant::now());
        self.started.fetch_add(1, Relaxed);
    }

    /// It dials again at the real agent's pace.
    async fn be_a_node(self: Arc<Self>, node: u64, mut dialer: Dialer) {
        let (mut held, mut last_contact) = (BTreeMap::new(), Instant::now());
        loop {
            let mut was_connected = false;
            self.attend(node, &mut dialer, &mut held, &mut was_connected).await;
            if was_connected {
                self.connected.fetch_sub(1, Relaxed);
                last_contact = Instant::now();
            }
            tokio::time::sleep(berth_agent::pause_before_dialling(last_contact.elapsed())).await;
        }
    }

    /// `held` has each attempt until its end is acknowledged, and whether it has ended.
    async fn attend(
        &self,
        node: u64,
        dialer: &mut Dialer,
        held: &mut BTreeMap<u64, bool>,
        is_connected: &mut bool,
    ) -> Option<()> {
        let (connection, (outbox, reports)) = (dialer.dial().await.ok()?, mpsc::unbounded_channel());
        let (send, name, attempts) = (
            |kind| outbox.send(v1::Report { kind: Some(kind), sent_at_ms: 0 }).ok(),
            format!("n{node:04}"),
            Vec::from_iter(held.keys().copied()),
        );
        send(report::Kind::Hello(v1::Hello {
            protocol: berth_proto::PROTOCOL_VERSION,
            instance: name.clone(),
            boot_id: name.clone(),
            process: name.clone(),
            name,
            status: Some(status()),
            allocations: attempts.clone(),
            attempts,
        }))?;
        let mut orders =
            AgentsClient::new(connection).attend(UnboundedReceiverStream::new(reports)).await.ok()?.into_inner();
        let heartbeat = report::Kind::Heartbeat(v1::Heartbeat { readings: status().readings, ..Default::default() });
        send(heartbeat.clone())?;
        held.iter().filter(|(_, has_ended)| **has_ended).try_for_each(|(attempt, _)| send(ended(*attempt)))?;
        // Real nodes' heartbeats aren't in step.
        let mut next_beat = tokio::time::Instant::now() + Duration::from_millis(node);
        let mut interval = Duration::from_secs(1);
        let mut more_endings = self.more_endings.subscribe();
        loop {
            for (attempt, has_ended) in held.iter_mut().filter(|(_, has_ended)| !**has_ended) {
                *has_ended = self.endings.fetch_sub(1, Relaxed) > 0;
                has_ended.then(|| send(ended(*attempt)));
            }
            tokio::select! {
                order = orders.message() => {
                    if !std::mem::replace(is_connected, true) {
                        self.connected.fetch_add(1, Relaxed);
                    }
                    match order.ok()??.kind? {
                        order::Kind::Start(start) if !held.contains_key(&start.attempt) => match start.membership {
                            None => self.begin(start.attempt, held),
                            Some(membership) if membership.position == 0 => send(prepared(start.attempt))?,
                            Some(_) => {}
                        },
                        order::Kind::Cue(cue) if cue.stage() == Stage::Reach => send(prepared(cue.attempt))?,
                        order::Kind::Cue(cue) if cue.stage() == Stage::Run => self.begin(cue.attempt, held),
                        order::Kind::HeartbeatAck(ack) => interval = Duration::from_secs(ack.interval_s.max(1).into()),
                        order::Kind::Acknowledged(attempt) => _ = held.remove(&attempt),
                        _ => {}
                    }
                }
                () = tokio::time::sleep_until(next_beat) => {
                    next_beat += interval;
                    send(heartbeat.clone())?;
                }
                _ = more_endings.changed() => {}
            }
        }
    }
}
