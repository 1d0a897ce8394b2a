//! Users and admins. Like `ctl`, they send a request again until it is answered, and sometimes after.

use crate::controller::Controller;
use crate::machine::Machine;
use crate::store::at_once;
use crate::world::Common;
use berth_controller::Role;
use berth_controller::leader::Command;
use berth_proto::v1;
use serde_json::json;
use tokio::sync::oneshot::{self, Receiver, error::TryRecvError};
use tonic::Status;

const JOBS: usize = 8;

type Call<T> = Option<Receiver<Result<T, Status>>>;

#[derive(Default)]
pub struct Clients {
    /// Each with the call that is under way, and whether it still wants an answer.
    submits: Vec<(v1::SubmitRequest, Call<v1::SubmitResponse>, bool)>,
    removal: Option<(usize, Call<v1::RemoveNodeResponse>)>,
    /// The requests that undo them, each with the call that is under way.
    drains: Vec<(v1::DrainRequest, Call<v1::Node>)>,
}

/// `Some(None)` if the call is over without an answer.
fn finished<T>(call: &mut Call<T>) -> Option<Option<Result<T, Status>>> {
    match call.as_mut().map(Receiver::try_recv) {
        Some(Err(TryRecvError::Empty)) => None,
        result => Some(result.and_then(Result::ok)).inspect(|_| *call = None),
    }
}

fn job(name: &str, common: &mut Common) -> String {
    let mut job = json!({"name": name, "run": "x", "gpus": (["1", "1", "2", "0"][common.random.usize(..4)])});
    let period = (common.second * common.random.u32(2..=6)).as_secs().to_string();
    let fields = [
        (2, "requeue_after", json!(period)),
        (2, "stop_grace", json!((common.second * 10).as_secs().to_string())),
        (2, "sweep", json!({"n": ["1", "2", "3", "4"]})),
        (4, "retries", json!("1")),
        (4, "server", json!({"run": "s", "per": []})),
        (8, "on_failure", json!("stop")),
        (8, "max_parallel", json!("2")),
        (4, "priority", json!("1")),
        (4, "preemptible", json!("true")),
        (4, "timeout", json!((common.second * common.random.u32(30..90)).as_secs().to_string())),
    ];
    let of_sweeps = [
        (8, "pin", json!("true")),
        (8, "cutoff", json!({"axis": "n", "when": "failed"})),
        (8, "warmup", json!({"with": {"n": "1"}})),
    ];
    let dependency =
        common.random.choice(common.witness.jobs()).map(|earlier| (8, "after", json!([earlier.to_string()])));
    for (times, field, value) in fields.into_iter().chain(dependency) {
        common.one_in(times).then(|| job[field] = value);
    }
    for (times, field, value) in of_sweeps {
        (job.get("sweep").is_some() && common.one_in(times)).then(|| job[field] = value);
    }
    job.to_string()
}

impl Clients {
    pub fn are_done(&self) -> bool {
        self.submits.iter().all(|(_, _, wants_answer)| !wants_answer)
            && self.removal.is_none()
            && self.drains.is_empty()
    }

    pub fn act(&mut self, common: &mut Common, controllers: &mut [Controller], machines: &mut [Machine]) {
        let controller = &mut controllers[common.random.usize(..3)];
        self.submit(common, controller);
        self.remove_node(common, controller, machines);
        self.drain(common, controller, machines);
        if common.fault(100)
            && let Some(job) = common.random.choice(common.witness.jobs())
        {
            let target = v1::Target { job, point: common.one_in(2).then(|| common.random.u32(1..=4)) };
            let is_retry = common.one_in(2);
            common.tell(|| format!("{} {target}", if is_retry { "retry" } else { "cancel" }));
            controller.call(|storage| {
                if !is_retry {
                    return Some(Command::Cancel(Role::Admin, target, oneshot::channel().0));
                }
                let retry =
                    at_once(storage.prepare_retry(Role::Admin, target, format!("retry at {:?}", common.now))).ok()?;
                Some(Command::Retry(retry.into(), oneshot::channel().0))
            });
        }
    }

    fn submit(&mut self, common: &mut Common, controller: &mut Controller) {
        if self.submits.len() < JOBS && common.fault(50) {
            let key = format!("request {}", self.submits.len());
            let job_json = job(&key, common);
            common.tell(|| format!("submit {job_json}"));
            self.submits.push((
                v1::SubmitRequest { key, job_json, allow_unplaceable: true, ..Default::default() },
                None,
                true,
            ));
        }
        for (request, call, wants_answer) in &mut self.submits {
            match finished(call) {
                Some(Some(Ok(answer))) => {
                    common.tell(|| format!("{} is job {}", request.key, answer.job));
                    common.witness.check_acknowledgement(&request.key, answer.job);
                    *wants_answer = common.fault(3);
                    wants_answer.then(|| common.count("repeated submits"));
                }
                Some(Some(Err(status))) => assert_eq!(status.code(), tonic::Code::Unavailable, "{status}"),
                // A call that takes too long is sent again, and the first may still be carried out.
                state if *wants_answer && (state.is_some() || common.fault(40)) => {
                    let (reply, answer) = oneshot::channel();
                    let submit = |storage: &berth_controller::Storage| match at_once(
                        storage.prepare(request.clone(), &Role::Admin),
                    ) {
                        Ok(job) => Some(Command::Submit(job.into(), reply)),
                        Err(status) if status.code() == tonic::Code::Unavailable => None,
                        Err(status) => panic!("{status}"),
                    };
                    *call = controller.call(submit).then_some(answer);
                }
                _ => {}
            }
        }
    }

    /// The machine stays off until the request is over, which is the admin's word.
    fn remove_node(&mut self, common: &mut Common, controller: &mut Controller, machines: &mut [Machine]) {
        let Some((number, call)) = &mut self.removal else {
            if common.fault(1500) {
                let number = common.random.usize(..machines.len());
                machines[number].cut_power(common);
                (machines[number].is_switched_off, self.removal) = (true, Some((number, None)));
            }
            return;
        };
        match finished(call) {
            Some(Some(answer)) if answer.as_ref().err().is_none_or(|status| status.code() == tonic::Code::NotFound) => {
                common.tell(|| format!("node {number} is removed: {answer:?}"));
                common.count("nodes removed");
                machines[*number].is_switched_off = false;
                self.removal = None;
            }
            Some(_) => {
                let (node, (reply, answer)) = (machines[*number].hardware.name.clone(), oneshot::channel());
                let request =
                    v1::RemoveNodeRequest { key: format!("remove {node} {}", machines[*number].hardware.boot), node };
                *call = controller.call(|_| Some(Command::RemoveNode(request, reply))).then_some(answer);
            }
            None => {}
        }
    }

    /// Each drain is undone once the faults have stopped.
    fn drain(&mut self, common: &mut Common, controller: &mut Controller, machines: &[Machine]) {
        if common.fault(500) {
            let node = machines[common.random.usize(..machines.len())].hardware.name.clone();
            let request = v1::DrainRequest { node, gpu: common.one_in(2).then_some(0), undo: false };
            controller.call(|_| Some(Command::Drain(request.clone(), oneshot::channel().0)));
            self.drains.push((v1::DrainRequest { undo: true, ..request }, None));
        }
        self.drains.retain_mut(|(request, call)| match finished(call) {
            Some(Some(_)) => false,
            Some(None) if !common.is_stormy => {
                let (reply, answer) = oneshot::channel();
                *call = controller.call(|_| Some(Command::Drain(request.clone(), reply))).then_some(answer);
                true
            }
            _ => true,
        });
    }
}
