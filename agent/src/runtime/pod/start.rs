//! Makes a task's Pod, and waits until its supervisor is there or it is clear that it won't be.

use super::status::{self, Unstarted};
use super::{Blocker, POLL, Pods, Request, Started, manifest, out_of_reach, placement};
use crate::failure::Failure;
use crate::supervisor::in_pod::PodSocket;
use berth_model::Outcome;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::ListParams;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

const LONGEST_POLL: Duration = Duration::from_secs(5);
/// How long Kubernetes may go on trying, as to pull an image or mount a volume, before the start counts as failed.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
/// Kubernetes counts a Pod for some seconds after its end, so the next may find no room at first.
const ROOM_TIMEOUT: Duration = Duration::from_secs(15);
const ROOM_PAUSE: Duration = Duration::from_secs(1);

/// Is told why the Pod isn't running yet.
type Say<'a> = &'a (dyn Fn(String) + Sync);

impl Pods {
    /// It may take as long as the image does. If this is dropped, the Pod is removed.
    pub async fn start(&self, request: &Request, say: Say<'_>) -> Result<Started, Failure> {
        let began = Instant::now();
        loop {
            match self.try_to_start(request, say).await {
                Ok(started) => return Ok(started),
                Err(Unstarted::Failed(failure)) => return Err(failure),
                Err(Unstarted::NoRoom(why)) if began.elapsed() > ROOM_TIMEOUT => {
                    return Err(self.decline(Blocker::Node(format!("has no room for a Pod ({why})"))));
                }
                Err(Unstarted::NoRoom(why)) => say(format!("Kubernetes has no room for its Pod: {why}")),
            }
            tokio::time::sleep(ROOM_PAUSE).await;
        }
    }

    async fn try_to_start(&self, request: &Request, say: Say<'_>) -> Result<Started, Unstarted> {
        let failed = |error| Failure::io("start its Pod", error);
        let Request { job, point, .. } = request;
        let task = request.task.word();
        let random = berth_host::random_id().map_err(failed)?;
        let name: Arc<str> = format!("{}-{job}-{point}-{task}-{}", self.config.job_template, &random[..6]).into();
        self.starting.lock().push(name.clone());
        let place = self.socket_dirs.join(&*name);
        let made = fs::create_dir(&place).and_then(|()| fs::set_permissions(&place, Permissions::from_mode(0o755)));
        let socket =
            made.and_then(|()| PodSocket::open(&place, name.clone(), request.account.as_ref())).map_err(failed)?;

        let pod = self.new_pod(&self.config.job_template, &name).await;
        let mut pod = pod.map_err(|error| self.decline(out_of_reach(error)))?;
        let host = manifest::Host {
            has_strict_groups: self.has_strict_groups.load(Ordering::Relaxed),
            entry: &self.entry,
            socket: &place,
        };
        request.fill_in(&mut pod, host).map_err(|why| Failure::new(Outcome::Refused, why))?;
        self.pods.create(&Default::default(), &pod).await.map_err(|error| match &error {
            kube::Error::Api(status) if let Some(at) = status.message.find("exceeded quota") => {
                Unstarted::NoRoom(status.message[at..].to_owned())
            }
            kube::Error::Api(status) if matches!(status.code, 400 | 403 | 422) => {
                Failure::new(Outcome::Refused, format!("Kubernetes refused its Pod: {}", status.message)).into()
            }
            _ => self.decline(out_of_reach(error)).into(),
        })?;
        tokio::select! {
            biased;
            started = socket.accept(true) => Ok(started.map_err(failed)?),
            unstarted = self.until_start_fails(&name, say) => Err(unstarted),
        }
    }

    async fn until_start_fails(&self, name: &str, say: Say<'_>) -> Unstarted {
        let began = Instant::now();
        let mut troubled_since = None;
        loop {
            tokio::time::sleep((began.elapsed() / 10).clamp(POLL, LONGEST_POLL)).await;
            let pod = match self.pods.get_opt(name).await {
                Ok(Some(pod)) if pod.metadata.deletion_timestamp.is_none() => pod,
                Ok(_) => return status::taken_away("deleted before it began").into(),
                Err(_) => continue,
            };
            if let Some(unstarted) = status::failure_to_start(&pod) {
                return unstarted;
            }
            let unplaced = placement::why_unplaced(&pod);
            if let Some(why) = unplaced.filter(|why| placement::is_about_the_node(why)) {
                if let Some(failure) = self.misfit(&pod).await {
                    return failure.into();
                } else if began.elapsed() > ROOM_TIMEOUT {
                    return Unstarted::NoRoom(why.to_owned());
                }
                say(format!("Kubernetes has no room for its Pod: {why}"));
                continue;
            }
            let event = if began.elapsed() > LONGEST_POLL { self.last_event(name).await } else { None };
            // The status shows the last failure for as long as the next pull takes.
            let is_pulling = event.as_ref().is_some_and(|event| event.reason.as_deref() == Some("Pulling"));
            let warning = event.filter(is_warning).and_then(|event| event.message);
            let trouble = status::setback(&pod)
                .map(|setback| setback.reason)
                .or_else(|| Some(format!("its Pod can't start: {}", unplaced.or(warning.as_deref())?)));
            troubled_since = trouble.as_ref().map(|_| troubled_since.unwrap_or_else(Instant::now));
            match trouble {
                Some(trouble) if !is_pulling && troubled_since.is_some_and(|at| at.elapsed() > RETRY_TIMEOUT) => {
                    return Failure::new(Outcome::Refused, trouble).into();
                }
                Some(trouble) => say(format!("Kubernetes tries again, since {trouble}")),
                None if placement::is_placed(&pod) => say(format!("its Pod {name} is starting, or pulling its image")),
                None => say(format!("its Pod {name} waits for Kubernetes's scheduler, or for its volumes")),
            }
        }
    }

    async fn misfit(&self, pod: &Pod) -> Option<Failure> {
        let excess = placement::excess(pod, &self.nodes.get(&self.node_name).await.ok()?)?;
        Some(Failure::new(Outcome::Refused, format!("its Pod could never fit the node: {excess}")))
    }

    async fn last_event(&self, name: &str) -> Option<Event> {
        let events =
            self.events.list(&ListParams::default().fields(&format!("involvedObject.name={name}"))).await.ok()?;
        // Times are in whole seconds. A pull that has failed in the second in which it began is over.
        let rank = |event: &Event| (event.reason.as_deref() == Some("Failed"), !is_warning(event));
        events.into_iter().max_by_key(|event| (event.last_timestamp.clone(), rank(event)))
    }
}

fn is_warning(event: &Event) -> bool {
    event.type_.as_deref() == Some("Warning")
}
