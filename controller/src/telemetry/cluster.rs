//! The metrics that describe the cluster. Only the leader has any, and it is asked only when they are collected.

use super::recent_jobs::Figures;
use super::{Telemetry, meter};

use crate::leader::{Census, Command, JobName, LeaderHandle, Route};
use berth_proto::v1::node::{Gpu, gpu::State};
use berth_proto::v1::{GpuInfo, GpuReading};
use opentelemetry::KeyValue;
use opentelemetry::metrics::AsyncInstrument;
use parking_lot::Mutex;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// So that all metrics of one collection come from one census.
const FRESH_FOR: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(3);
const MEBIBYTE: f64 = (1 << 20) as f64;
const GPU_STATES: [State; 6] =
    [State::Free, State::Allocated, State::Busy, State::Drained, State::Unhealthy, State::Unknown];

#[derive(Default)]
struct View {
    census: Census,
    jobs: Vec<(JobName, Figures)>,
    /// Those whose results are exported too.
    jobs_with_results: Vec<(JobName, Figures)>,
}

struct Source {
    telemetry: Weak<Telemetry>,
    leader: LeaderHandle,
    last: Mutex<Option<(Instant, View)>>,
}

enum Kind {
    Gauge,
    Counter,
    UpDownCounter,
}

type Out<'a> = &'a dyn AsyncInstrument<f64>;

fn with(attributes: &[KeyValue], key: &'static str, value: impl Into<String>) -> Vec<KeyValue> {
    [attributes, &[KeyValue::new(key, value.into())]].concat()
}

impl View {
    /// It blocks, on the thread of whichever reader collects.
    fn ask(telemetry: &Telemetry, leader: &LeaderHandle) -> Option<View> {
        let (reply, answer) = std::sync::mpsc::channel();
        leader
            .inbox()
            .ok()?
            .commands
            .try_send(Command::Inspect(Box::new(move |it| _ = reply.send(it.census()))))
            .ok()?;
        let census = answer.recv_timeout(TIMEOUT).ok()?;
        let jobs = telemetry.recent_jobs.with_progress(&census.progress);
        let mut jobs_with_results = jobs.clone();
        jobs_with_results.retain(|(job, _)| telemetry.exports_results(job, census.has_users));
        Some(View { census, jobs, jobs_with_results })
    }

    fn gpus(&self) -> impl Iterator<Item = (Vec<KeyValue>, &GpuInfo, &Gpu)> {
        self.census.nodes.iter().flat_map(|node| {
            node.inventory.iter().flat_map(|inventory| &inventory.gpus).zip(&node.gpus).map(|(info, gpu)| {
                let attributes = [
                    ("hw.id", info.uuid.clone()),
                    ("hw.type", "gpu".to_owned()),
                    ("hw.model", info.model.clone()),
                    ("berth.node", node.name.clone()),
                    ("berth.gpu.index", info.index.to_string()),
                ];
                (attributes.map(|(key, value)| KeyValue::new(key, value)).into(), info, gpu)
            })
        })
    }
}

fn labelled(jobs: &[(JobName, Figures)]) -> impl Iterator<Item = (Vec<KeyValue>, &Figures)> {
    jobs.iter()
        .map(|(job, figures)| (with(&with(&[], "berth.user", job.user.name()), "berth.job.name", &job.name), figures))
}

impl Source {
    fn add(
        self: &Arc<Self>,
        (kind, name, unit, description): (Kind, &'static str, &'static str, &'static str),
        observe: impl Fn(&View, Out<'_>) + Send + Sync + 'static,
    ) {
        let source = self.clone();
        let meter = meter();
        let collect = move |out: Out<'_>| {
            let mut last = source.last.lock();
            last.take_if(|(at, _)| at.elapsed() > FRESH_FOR);
            let (_, view) = last.get_or_insert_with(|| {
                let view = source.telemetry.upgrade().and_then(|telemetry| View::ask(&telemetry, &source.leader));
                (Instant::now(), view.unwrap_or_default())
            });
            observe(view, out)
        };
        macro_rules! build {
            ($instrument:ident) => {
                _ = meter.$instrument(name).with_unit(unit).with_description(description).with_callback(collect).build()
            };
        }
        match kind {
            Kind::Gauge => build!(f64_observable_gauge),
            Kind::Counter => build!(f64_observable_counter),
            Kind::UpDownCounter => build!(f64_observable_up_down_counter),
        }
    }

    /// What a GPU doesn't measure has no series.
    fn add_gpus(self: &Arc<Self>) {
        use Kind::*;
        type Read = fn(&GpuInfo, GpuReading) -> Option<f64>;
        let readings: [(_, Read); 8] = [
            ((Gauge, "hw.gpu.utilization", "1", "Share of time in which the GPU computed"), |_, now| {
                Some(f64::from(now.utilization_pct?) / 100.0)
            }),
            ((UpDownCounter, "hw.gpu.memory.usage", "By", "GPU memory in use"), |_, now| {
                Some(now.memory_used_mib? as f64 * MEBIBYTE)
            }),
            ((UpDownCounter, "hw.gpu.memory.limit", "By", "Size of the GPU's memory"), |gpu, _| {
                Some(gpu.memory_total_mib? as f64 * MEBIBYTE)
            }),
            ((Gauge, "hw.gpu.memory.utilization", "1", "Share of GPU memory in use"), |gpu, now| {
                Some(now.memory_used_mib? as f64 / gpu.memory_total_mib.filter(|total| *total > 0)? as f64)
            }),
            ((Gauge, "hw.power", "W", "Power that the GPU draws"), |_, now| now.power_w),
            ((Gauge, "berth.gpu.power.limit", "W", "Power limit in force"), |_, now| now.power_limit_w),
            ((Gauge, "hw.temperature", "Cel", "Temperature of the GPU"), |_, now| now.temperature_c.map(f64::from)),
            ((Counter, "hw.energy", "J", "Energy that the GPU has used since its agent started"), |_, now| {
                now.energy_j
            }),
        ];
        for (metric, read) in readings {
            self.add(metric, move |view, out| {
                for (attributes, info, gpu) in view.gpus() {
                    read(info, gpu.reading.unwrap_or_default()).inspect(|value| out.observe(*value, &attributes));
                }
            });
        }
        // Every state is there, since a series that is pushed stays in sight for minutes after its last value.
        self.add((Gauge, "berth.gpu.state", "", "1 for the state that the GPU is in"), |view, out| {
            for (attributes, _, gpu) in view.gpus() {
                for state in GPU_STATES {
                    out.observe((gpu.state() == state).into(), &with(&attributes, "berth.state", state.word()));
                }
            }
        });
        self.add((UpDownCounter, "hw.status", "", "1 for the GPU's health"), |view, out| {
            for (attributes, _, gpu) in view.gpus() {
                let is_ok = !matches!(gpu.state(), State::Unhealthy | State::Unknown);
                out.observe(is_ok.into(), &with(&attributes, "hw.state", "ok"));
                out.observe((gpu.state() == State::Unhealthy).into(), &with(&attributes, "hw.state", "failed"));
            }
        });
        self.add((Gauge, "berth.node.state", "", "1 for the state that the node is in"), |view, out| {
            for node in &view.census.nodes {
                for state in ["ready", "draining", "unreachable"] {
                    let attributes = with(&with(&[], "berth.node", &node.name), "berth.state", state);
                    out.observe((node.state() == state).into(), &attributes);
                }
            }
        });
    }

    fn add_work(self: &Arc<Self>) {
        use Kind::*;
        type Read = fn(&berth_proto::v1::get_usage_response::Usage, &crate::leader::Backlog) -> f64;
        let of_users: [(_, Read); 6] = [
            ((Gauge, "berth.queue.jobs", "", "Jobs with a point that waits"), |_, live| live.jobs as f64),
            ((Gauge, "berth.queue.points", "", "Points that wait"), |_, live| live.pending_points as f64),
            ((Gauge, "berth.running.points", "", "Points that run"), |_, live| live.running_points as f64),
            ((Gauge, "berth.user.gpus", "", "GPUs that the user's points run on"), |used, _| used.exact_gpus_now),
            ((Gauge, "berth.user.gpu.time", "s", "GPU time ever, as in `ctl usage`"), |used, _| {
                used.gpu_hours * 3600.0
            }),
            ((Counter, "berth.user.energy", "J", "Energy of ended runs"), |used, _| used.energy_j.unwrap_or(0.0)),
        ];
        for (metric, read) in of_users {
            self.add(metric, move |view, out| {
                for (usage, backlog) in &view.census.users {
                    out.observe(read(usage, backlog), &with(&[], "berth.user", &usage.user));
                }
            });
        }
        self.add((Counter, "berth.job.gpu.time", "s", "GPU time of ended attempts"), |view, out| {
            for (attributes, figures) in labelled(&view.jobs) {
                out.observe(figures.gpu_seconds, &attributes);
            }
        });
        self.add((Counter, "berth.job.energy", "J", "Energy of ended runs"), |view, out| {
            for (attributes, figures) in labelled(&view.jobs_with_results) {
                out.observe(figures.energy_j, &attributes);
            }
        });
        self.add((Gauge, "berth.job.metric", "", "Latest value of a job's own metric"), |view, out| {
            for (attributes, figures) in labelled(&view.jobs_with_results) {
                for (name, value) in &figures.latest {
                    out.observe(*value, &with(&attributes, "berth.metric", name));
                }
            }
        });
    }
}

pub(crate) fn observe(telemetry: &Arc<Telemetry>, leader: &LeaderHandle) {
    let source =
        Arc::new(Source { telemetry: Arc::downgrade(telemetry), leader: leader.clone(), last: Mutex::default() });
    source.add_gpus();
    source.add_work();
    let route = leader.route.subscribe();
    let controller = [telemetry.controller.clone()];
    let leads = move |out: Out<'_>| out.observe(matches!(*route.borrow(), Route::Here(_)).into(), &controller);
    meter().f64_observable_gauge("berth.leader").with_description("1 if it leads").with_callback(leads).build();
}
