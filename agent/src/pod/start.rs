//! Makes a task's Pod, and waits until its supervisor is there or it is clear that it won't be.

use super::status::{self, Unstarted};
use super::{Hindrance, POLL, Pods, Request, Started, manifest, out_of_reach};
use crate::lock;
use crate::supervisor::in_pod::Meeting;
use crate::work::verdict::Failure;
use berth_proto::v1::attempt_ended::Outcome;
use k8s_openapi::api::core::v1::Event;
use kube::api::ListParams;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

const LONGEST_POLL: Duration = Duration::from_secs(5);
/// How long the kubelet may go on warning, as of a volume that it can't mount, before the start counts as failed.
const WARNING_PATIENCE: Duration = Duration::from_secs(60);
/// Kubernetes counts a Pod for some seconds after its end, so the next may find no room at first.
const ROOM_PATIENCE: Duration = Duration::from_secs(15);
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
                Err(Unstarted::NoRoom(why)) if began.elapsed() > ROOM_PATIENCE => {
                    return Err(self.decline(Hindrance::Node(format!("has no room for a Pod ({why})"))));
                }
                Err(Unstarted::NoRoom(why)) => say(format!("Kubernetes has no room for its Pod: {why}")),
            }
            tokio::time::sleep(ROOM_PAUSE).await;
        }
    }

    async fn try_to_start(&self, request: &Request, say: Say<'_>) -> Result<Started, Unstarted> {
        let failed = |error| Failure::io("start its Pod", error);
        let Request { job, point, task, .. } = request;
        let random = berth_proto::random_id().map_err(failed)?;
        let name: Arc<str> = format!("{}-{job}-{point}-{task}-{}", self.config.job_template, &random[..6]).into();
        lock(&self.starting).push(name.clone());
        let place = self.meetings.join(&*name);
        let made = fs::create_dir(&place).and_then(|()| fs::set_permissions(&place, Permissions::from_mode(0o755)));
        let meeting =
            made.and_then(|()| Meeting::open(&place, name.clone(), request.account.as_ref())).map_err(failed)?;

        let template = self.templates.get(&self.config.job_template).await;
        let mut pod = manifest::from_template(&template.map_err(|error| self.decline(out_of_reach(error)))?, &name);
        let host = manifest::Host {
            name: &self.node_name,
            has_strict_groups: self.has_strict_groups.load(Ordering::Relaxed),
            entry: &self.entry,
            meeting: &place,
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
            started = meeting.accept(true) => Ok(started.map_err(failed)?),
            unstarted = self.until_hopeless(&name, say) => Err(unstarted),
        }
    }

    async fn until_hopeless(&self, name: &str, say: Say<'_>) -> Unstarted {
        let (began, mut warned_since) = (Instant::now(), None);
        loop {
            tokio::time::sleep((began.elapsed() / 10).clamp(POLL, LONGEST_POLL)).await;
            match self.pods.get_opt(name).await {
                Ok(Some(pod)) if pod.metadata.deletion_timestamp.is_none() => {
                    if let Some(unstarted) = status::failure_to_start(&pod) {
                        return unstarted;
                    }
                }
                Ok(_) => return status::taken_away("deleted before it began").into(),
                Err(_) => continue,
            }
            let warning = if began.elapsed() > LONGEST_POLL { self.standing_warning(name).await } else { None };
            warned_since = warning.as_ref().map(|_| warned_since.unwrap_or_else(Instant::now));
            match warning {
                Some(warning) if warned_since.is_some_and(|since| since.elapsed() > WARNING_PATIENCE) => {
                    return Failure::new(Outcome::Refused, format!("its Pod can't start: {warning}")).into();
                }
                Some(warning) => say(format!("its Pod {name} can't start yet: {warning}")),
                None => say(format!("its Pod {name} is starting, or pulling its image")),
            }
        }
    }

    /// What the Pod's last event says, if that is a warning.
    async fn standing_warning(&self, name: &str) -> Option<String> {
        let events =
            self.events.list(&ListParams::default().fields(&format!("involvedObject.name={name}"))).await.ok()?;
        let is_warning = |event: &Event| event.type_.as_deref() == Some("Warning");
        events
            .into_iter()
            .max_by_key(|event| (event.last_timestamp.clone(), !is_warning(event)))
            .filter(is_warning)?
            .message
    }
}
