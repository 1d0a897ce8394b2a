//! A user and the admin. Like `ctl`, they send a request again until it is answered, and sometimes after.

use crate::controller::Controller;
use crate::node::Node;
use crate::store::at_once;
use crate::world::Common;
use berth_controller::leader::submission::{prepare, prepare_retry};
use berth_controller::leader::{Command, Reply};
use berth_controller::{Error, Role, Storage, records};
use berth_model::{JobId, Limit, Overrides, Owner, Target};
use berth_proto::store::v1::UserRecord;
use berth_proto::v1::{self, change_user_request::Change};
use serde_json::json;
use tokio::sync::oneshot::{self, Receiver, error::TryRecvError};

const JOBS: usize = 8;
const USER: &str = "ann";
pub const USER_CAP: u32 = 2;

/// It is one request, which may be under way.
struct Call<T>(Option<Receiver<Result<T, Error>>>);

enum Status<T> {
    UnderWay,
    /// It was never sent, or must be sent again.
    Unanswered,
    Answered(Result<T, Error>),
}

impl<T> Default for Call<T> {
    fn default() -> Self {
        Call(None)
    }
}

impl<T> Call<T> {
    fn status(&mut self) -> Status<T> {
        match self.0.as_mut().map(Receiver::try_recv) {
            Some(Err(TryRecvError::Empty)) => Status::UnderWay,
            Some(Ok(answer)) if !answer.as_ref().is_err_and(|error| error.code() == tonic::Code::Unavailable) => {
                self.0 = None;
                Status::Answered(answer)
            }
            _ => Status::Unanswered,
        }
    }

    fn send(&mut self, controller: &mut Controller, command: impl FnOnce(&Storage, Reply<T>) -> Option<Command>) {
        let (reply, answer) = oneshot::channel();
        self.0 = controller.call(|storage| command(storage, reply)).then_some(answer);
    }
}

struct Submit {
    request: v1::SubmitRequest,
    role: Role,
    call: Call<v1::SubmitResponse>,
    wants_answer: bool,
    is_service: bool,
    /// What it comes after may have failed, or have been removed.
    has_dependency: bool,
}

#[derive(Default)]
pub struct Clients {
    submits: Vec<Submit>,
    adding_user: Call<v1::ChangeUserResponse>,
    user: Option<Role>,
    node_removal: Option<(usize, Call<v1::RemoveNodeResponse>)>,
    job_removal: Option<(JobId, Call<()>)>,
    /// These are the requests that undo them.
    drains: Vec<(v1::DrainRequest, Call<v1::Node>)>,
    /// Each may run for ever, unless the timeout that it is given later reaches it.
    services: Vec<(JobId, Call<()>)>,
}

fn job(name: &str, common: &mut Common) -> serde_json::Value {
    let second = common.second;
    let seconds = |count: u32| json!((second * count).as_secs().to_string());
    let mut job = json!({"name": name, "run": "x", "gpus": (["1", "1", "2", "0"][common.random.usize(..4)])});
    if job["gpus"] == "1" && common.one_in(2) {
        job["gpu_share"] = json!(format!("{}GiB", common.random.u32(2..=8)));
    }
    let mut server = json!({"run": "s", "ready": "/health", "ready_timeout": seconds(5)});
    let fields = [
        (2, "requeue_after", seconds(common.random.u32(2..=6))),
        (2, "stop_grace", seconds(10)),
        (4, "retries", json!("1")),
        (4, "priority", json!("1")),
        (4, "preemptible", json!("true")),
        (3, "timeout", seconds(common.random.u32(5..40))),
    ];
    let of_sweeps = [
        (8, "on_failure", json!("stop")),
        (8, "max_parallel", json!("2")),
        (8, "pin", json!("true")),
        (8, "cutoff", json!({"axis": "n", "when": "failed"})),
        (8, "warmup", json!({"with": {"n": "1"}})),
    ];
    let dependency = common.random.choice(common.witness.jobs()).map(|job| (8, "after", json!([job.to_string()])));
    let is_sweep = common.one_in(2);
    let of_sweeps = if is_sweep { &of_sweeps[..] } else { &[] };
    for (times, field, value) in fields.iter().chain(&dependency).chain(of_sweeps) {
        if common.one_in(*times) {
            job[field] = value.clone();
        }
    }
    if is_sweep {
        job["sweep"] = json!({"n": ["1", "2", "3", "4"]});
        if job.get("cutoff").is_none() && job.get("on_failure").is_none() && common.one_in(4) {
            job["sweep"]["series"] = json!(["a", "b"]);
            job["search"] = json!({"axis": "n", "within": "n < 4"});
            for (field, value) in [("best", "max:n"), ("budget", "4")] {
                if common.one_in(2) {
                    job["search"][field] = json!(value);
                }
            }
            common.count("searches");
        }
    }
    if common.one_in(3) {
        if is_sweep && !common.one_in(4) {
            server["per"] = json!([]);
            if common.one_in(2) {
                server["reset"] = json!("r");
            }
        } else if !is_sweep && common.one_in(2) {
            job.as_object_mut().unwrap().remove("run");
        }
        job["server"] = server;
    }
    job
}

/// Makes it a job of two nodes, or of several servers, within the user's cap. Gives the number of members.
fn make_a_group(job: &mut serde_json::Value, common: &mut Common) -> u64 {
    let fields = job.as_object_mut().unwrap();
    for field in ["gpus", "gpu_share", "pin"] {
        fields.remove(field);
    }
    let Some(server) = fields.get("server").cloned().filter(|_| common.one_in(2)) else {
        job["nodes"] = json!("2");
        job["gpus"] = json!(common.random.u32(0..=1).to_string());
        return 2;
    };
    fields.remove("server");
    job["servers"] = json!({"back": server, "front": server});
    job["servers"]["back"]["gpus"] = json!("1");
    job["servers"]["back"]["copies"] = json!("2");
    if common.one_in(2) {
        job["servers"]["front"]["after"] = json!(["back"]);
    }
    if common.one_in(2) {
        job["spread"] = json!("true");
    }
    3
}

impl Clients {
    pub fn are_done(&self) -> bool {
        self.submits.iter().all(|submit| !submit.wants_answer)
            && self.node_removal.is_none()
            && self.job_removal.is_none()
            && self.drains.is_empty()
    }

    pub fn act(&mut self, common: &mut Common, controllers: &mut [Controller], nodes: &mut [Node]) {
        let controller = &mut controllers[common.random.usize(..3)];
        self.add_user(controller);
        self.submit(common, controller);
        self.remove_node(common, controller, nodes);
        self.remove_job(common, controller);
        self.drain(common, controller, nodes);
        self.limit_services(common, controller);
        if common.fault(70)
            && let Some(job) = common.random.choice(common.witness.jobs())
        {
            meddle(job, common, controller);
        }
    }

    fn add_user(&mut self, controller: &mut Controller) {
        if self.user.is_some() {
            return;
        }
        match self.adding_user.status() {
            Status::UnderWay => {}
            Status::Unanswered => {
                let user = v1::User { name: USER.into(), max_gpus: Some(USER_CAP), ..Default::default() };
                let request =
                    v1::ChangeUserRequest { key: "add the user".into(), change: Change::Add.into(), user: Some(user) };
                self.adding_user.send(controller, |_, reply| Some(Command::ChangeUser(Owner::Admin, request, reply)));
            }
            Status::Answered(answer) => {
                answer.unwrap();
                controller.call(|storage| {
                    let record = at_once(records::get::<UserRecord>(&storage.db, &format!("{}{USER}", records::USERS)));
                    self.user = Some(Role::User {
                        name: USER.into(),
                        first_job: JobId(record.ok()?.unwrap().first_job),
                        is_admin: false,
                    });
                    None
                });
            }
        }
    }

    fn submit(&mut self, common: &mut Common, controller: &mut Controller) {
        if self.submits.len() < JOBS && common.fault(50) {
            let key = format!("request {}", self.submits.len());
            let mut job = job(&key, common);
            if common.one_in(3) {
                let size = make_a_group(&mut job, common);
                common.witness.group_sizes.insert(key.clone(), size);
            }
            let has_dependency = job.get("after").is_some();
            let role = match &self.user {
                Some(user) if !has_dependency && common.one_in(2) => user.clone(),
                _ => Role::Admin,
            };
            common.tell(|| format!("{role:?} submits {job}"));
            self.submits.push(Submit {
                request: v1::SubmitRequest {
                    key,
                    job_json: job.to_string(),
                    allow_unplaceable: true,
                    ..Default::default()
                },
                role,
                call: Call::default(),
                wants_answer: true,
                is_service: job.get("run").is_none(),
                has_dependency,
            });
        }
        for submit in self.submits.iter_mut().filter(|submit| submit.wants_answer) {
            match submit.call.status() {
                Status::Answered(Ok(v1::SubmitResponse { refusal: Some(refusal), .. })) => {
                    assert!(submit.has_dependency, "{}", refusal.message);
                    submit.wants_answer = false;
                }
                Status::Answered(Ok(answer)) => {
                    common.tell(|| format!("{} is job {}", submit.request.key, answer.job));
                    common.witness.check_acknowledgement(&submit.request.key, JobId(answer.job));
                    if submit.role != Role::Admin {
                        common.count("jobs of the user");
                    }
                    if submit.is_service {
                        self.services.push((JobId(answer.job), Call::default()));
                    }
                    submit.wants_answer = common.fault(3);
                    if submit.wants_answer {
                        common.count("repeated submits");
                    }
                }

                Status::Answered(Err(error)) => panic!("{error}"),
                // A call that takes too long is sent again, and the first may still be carried out.
                Status::UnderWay if !common.fault(40) => {}
                Status::UnderWay | Status::Unanswered => submit.call.send(controller, |storage, reply| {
                    match at_once(prepare(storage, submit.request.clone(), &submit.role)) {
                        Ok(job) => Some(Command::Submit(job.into(), reply)),
                        Err(Error::Store(_)) => None,
                        Err(error) => panic!("{error}"),
                    }
                }),
            }
        }
    }

    /// The node stays off until the request is over, which is the admin's word.
    fn remove_node(&mut self, common: &mut Common, controller: &mut Controller, nodes: &mut [Node]) {
        let Some((number, call)) = &mut self.node_removal else {
            if common.fault(1500) {
                let number = common.random.usize(..nodes.len());
                nodes[number].cut_power(common);
                nodes[number].is_switched_off = true;
                self.node_removal = Some((number, Call::default()));
            }
            return;
        };
        let node = &mut nodes[*number];
        match call.status() {
            Status::UnderWay => {}
            Status::Answered(answer @ (Ok(_) | Err(Error::NoSuchNode { .. }))) => {
                common.tell(|| format!("node {number} is removed: {answer:?}"));
                common.count("nodes removed");
                node.is_switched_off = false;
                self.node_removal = None;
            }
            Status::Answered(Err(_)) | Status::Unanswered => {
                let name = node.hardware.name.clone();
                let request =
                    v1::RemoveNodeRequest { key: format!("remove {name} {}", node.hardware.boot), node: name };
                call.send(controller, |_, reply| Some(Command::RemoveNode(Owner::Admin, request, reply)));
            }
        }
    }

    fn remove_job(&mut self, common: &mut Common, controller: &mut Controller) {
        let Some((job, call)) = &mut self.job_removal else {
            if common.fault(100) {
                self.job_removal = common.random.choice(common.witness.jobs()).map(|job| (job, Call::default()));
            }
            return;
        };
        let job = *job;
        let mut is_over = false;
        match call.status() {
            Status::UnderWay => {}
            Status::Unanswered => call.send(controller, |storage, reply| {
                let record = at_once(records::get_job(&storage.db, job)).ok()?;
                is_over = record.is_none();
                Some(Command::RemoveJobs {
                    role: Role::Admin,
                    jobs: vec![record?],
                    key: format!("remove job {job}"),
                    reply,
                })
            }),
            Status::Answered(Ok(())) => {
                common.tell(|| format!("job {job} is removed"));
                common.count("jobs removed");
                common.witness.check_removal(job);
                is_over = true;
            }
            Status::Answered(Err(Error::JobIsLive(_))) => is_over = true,
            Status::Answered(Err(error)) => panic!("{error}"),
        }
        if is_over {
            self.job_removal = None;
        }
    }

    /// Each drain is undone once the faults have stopped.
    fn drain(&mut self, common: &mut Common, controller: &mut Controller, nodes: &[Node]) {
        if common.fault(500) {
            let node = nodes[common.random.usize(..nodes.len())].hardware.name.clone();
            let request = v1::DrainRequest { node, gpu: common.one_in(2).then_some(0), ..Default::default() };
            controller.call(|_| Some(Command::Drain(Owner::Admin, request.clone(), oneshot::channel().0)));
            self.drains.push((v1::DrainRequest { undo: true, ..request }, Call::default()));
        }
        self.drains.retain_mut(|(request, call)| match call.status() {
            Status::Answered(_) => false,
            Status::Unanswered if !common.is_stormy => {
                call.send(controller, |_, reply| Some(Command::Drain(Owner::Admin, request.clone(), reply)));
                true
            }
            Status::Unanswered | Status::UnderWay => true,
        });
    }

    fn limit_services(&mut self, common: &mut Common, controller: &mut Controller) {
        let overrides = Overrides { timeout: Some(Limit::AtMost(common.second * 10)), ..Overrides::default() };
        // A service that has ended may be retried for as long as the faults go on.
        self.services.retain_mut(|(job, call)| match call.status() {
            Status::Answered(answer) => answer.is_err() && common.is_stormy,
            Status::Unanswered if !common.is_stormy || common.one_in(200) => {
                call.send(controller, |_, reply| {
                    Some(Command::Update { role: Role::Admin, job: *job, overrides, reply })
                });
                true
            }
            Status::Unanswered | Status::UnderWay => true,
        });
    }
}

/// Cancels or retries, and doesn't wait for the answer.
fn meddle(job: JobId, common: &mut Common, controller: &mut Controller) {
    let target = Target { job, point: common.one_in(2).then(|| common.random.u32(1..=4)) };
    if common.one_in(2) {
        common.tell(|| format!("cancel {target}"));
        controller.call(|_| Some(Command::Cancel { role: Role::Admin, target, reply: oneshot::channel().0 }));
    } else {
        common.tell(|| format!("retry {target}"));
        controller.call(|storage| {
            let retry =
                at_once(prepare_retry(storage, Role::Admin, target, format!("retry at {:?}", common.now))).ok()?;
            Some(Command::Retry(retry.into(), oneshot::channel().0))
        });
    }
}
