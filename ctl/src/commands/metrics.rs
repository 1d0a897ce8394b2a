//! `ctl metrics`: GPU readings and metrics so far for what runs, and what is kept of what has ended.

use crate::cluster;
use crate::commands::wait::until_interrupted;
use crate::output::{joined, json_metrics, json_number, note, plain, readable, timestamp};
use anyhow::Result;
use berth_client::Client;
use berth_client::Id;
use berth_model::WARMUP_POINT;
use berth_proto::v1::{self, State, Target};
use clap::Args;
use serde_json::{Value, json};
use std::collections::HashSet;

#[derive(Args)]
pub struct Flags {
    id: Id,
    /// Go on, once a second, until it ends
    #[arg(short, long)]
    follow: bool,
    /// One object on each line. A point that has ended has its readings over time too
    #[arg(long)]
    json: bool,
}

struct Printer {
    job: v1::Job,
    as_json: bool,
}

impl Printer {
    fn print(&self, time_ms: u64, state: State, sample: &v1::readings::Running) -> Result<()> {
        let id = Target {
            job: self.job.id,
            point: Some(sample.point).filter(|point| self.job.is_sweep || *point == WARMUP_POINT),
        };
        let time = timestamp(time_ms).unwrap_or_default();
        let line = if self.as_json {
            let gpu = |gpu: &v1::GpuReading| {
                json!({
                    "index": gpu.index,
                    "memory_used_mib": gpu.memory_used_mib,
                    "utilization_pct": gpu.utilization_pct,
                    "power_w": json_number(gpu.power_w),
                    "power_limit_w": json_number(gpu.power_limit_w),
                    "temperature_c": gpu.temperature_c,
                    "clock_mhz": gpu.clock_mhz,
                })
            };
            let gpus = sample.gpus.iter().map(gpu).collect::<Value>();
            let metrics = json_metrics(&sample.metrics);
            json!({"time": time, "id": id.to_string(), "state": state.word(), "node": sample.node, "simulated": sample.simulated, "gpus": gpus, "metrics": metrics})
                .to_string()
        } else {
            let gpu = |gpu: &v1::GpuReading| {
                let [percent, mib, watts] = [
                    gpu.utilization_pct.map(f64::from),
                    gpu.memory_used_mib.map(|mib| mib as f64),
                    gpu.power_w.map(f64::round),
                ]
                .map(readable);
                if sample.simulated {
                    format!("GPU {} (simulated)", gpu.index)
                } else {
                    format!("GPU {}: {percent}% {mib} MiB {watts} W", gpu.index)
                }
            };
            let metrics = sample.metrics.iter().map(|metric| format!("{}={}", metric.name, readable(metric.value)));
            plain(&format!(
                "{time}  {id}  {}  {}  {}",
                state.word(),
                sample.node,
                joined(sample.gpus.iter().map(gpu).chain(metrics), "  ")
            ))
        };
        Ok(crate::output::line(line)?)
    }

    fn print_final(&self, point: &v1::Point, seen: &mut HashSet<u64>) -> Result<()> {
        let is_news = |attempt: &&v1::Attempt| {
            point.number != WARMUP_POINT && attempt.state().has_ended() && seen.insert(attempt.id)
        };
        let Some(attempt) = point.attempts.last().filter(is_news) else { return Ok(()) };
        let simulated = attempt.telemetry.as_ref().is_some_and(|telemetry| telemetry.simulated);
        let sample = v1::readings::Running {
            point: point.number,
            node: attempt.node.clone(),
            gpus: Vec::new(),
            metrics: attempt.metrics.clone(),
            simulated,
        };
        self.print(attempt.finished_at_ms, attempt.state(), &sample)
    }

    /// Prints the lines that the point's last attempt gave while it ran.
    async fn print_history(&self, client: &Client, point: &v1::Point) -> Result<()> {
        let Some(attempt) = point.attempts.last() else { return Ok(()) };
        for member in attempt.each_member().iter().filter(|member| member.has_history) {
            self.print_members_history(client, point, attempt, member).await?;
        }
        Ok(())
    }

    async fn print_members_history(
        &self,
        client: &Client,
        point: &v1::Point,
        attempt: &v1::Attempt,
        member: &v1::Attempt,
    ) -> Result<()> {
        let history = match client.read_history(Target { job: self.job.id, point: Some(point.number) }, member).await? {
            Ok(history) => history,
            Err(cause) => {
                note(format!("note: {}.{}: {cause}", self.job.id, point.number));
                return Ok(());
            }
        };
        let began_ms = attempt.finished_at_ms.saturating_sub(history.length_ms);
        for sample in history.samples {
            let metric =
                |(at, name): (u32, &String)| v1::Metric { name: name.clone(), value: sample.metrics.get(&at).copied() };
            let running = v1::readings::Running {
                point: point.number,
                node: member.node.clone(),
                metrics: (0..).zip(&history.metric_names).map(metric).collect(),
                gpus: sample.gpus,
                simulated: attempt.telemetry.as_ref().is_some_and(|telemetry| telemetry.simulated),
            };
            self.print(began_ms + sample.at_ms, State::Running, &running)?;
        }
        Ok(())
    }

    async fn print_readings(&self, client: &Client, target: Target, follow: bool) -> Result<()> {
        let read = async |mut api: berth_client::Api| {
            let mut stream = api.stream_readings(target).await?.into_inner();
            while let Some(readings) = stream.message().await? {
                readings
                    .points
                    .iter()
                    .try_for_each(|sample| self.print(berth_host::unix_time_ms(), State::Running, sample))?;
                if !follow {
                    break;
                }
            }
            Ok(())
        };
        if follow { client.follow(read).await } else { client.call(read).await }
    }
}

pub async fn metrics(Flags { id, follow, json }: Flags) -> Result<u8> {
    let (client, id) = cluster::find(&id).await?;
    let printer = Printer { job: client.job(id.job, false).await?, as_json: json };
    let mut seen = HashSet::new();
    if !follow {
        let mut points = Vec::new();
        client.points(id, |point| points.extend((!point.attempts.is_empty()).then_some(point))).await?;
        for point in &points {
            if json {
                printer.print_history(&client, point).await?;
            }
            printer.print_final(point, &mut seen)?;
        }
        return printer.print_readings(&client, id, false).await.map(|()| 0);
    }
    let until_the_end = async {
        tokio::select! {
            end = client.watch(id, true, |update| update.points.iter().try_for_each(|point| printer.print_final(point, &mut seen))) => end.map(|_| 0),
            Err(error) = printer.print_readings(&client, id, true) => Err(error),
        }
    };
    until_interrupted(id, until_the_end).await
}
