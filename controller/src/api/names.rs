//! Finds a job by its name, or the caller's last.

use super::JobReader;
use crate::auth::Role;
use crate::grpc::{Rpc, store_failed};
use crate::leader::Leader;
use crate::storage::records::{ENDED, Pages};
use berth_model::JobRecord;
use berth_model::text::joined;
use berth_proto::v1;
use tonic::Status;

/// Ended jobs are searched from the latest, this many ids at first. It doubles, since a restore leaves a wide gap.
const FIRST_WINDOW: u64 = 500;
const MOST_NAMED: usize = 10;

impl JobReader {
    pub(super) async fn look_up(&self, request: v1::FindJobRequest, role: Role) -> Rpc<v1::Target> {
        let v1::FindJobRequest { name, user } = request;
        let is_by_name = !name.is_empty();
        // Several people may share the admin's token, and each has a last job.
        let matches = {
            let name = name.clone();
            move |job: &JobRecord| {
                if is_by_name {
                    job.name == name && role.may_use(job)
                } else {
                    role.has_submitted(job) && (role != Role::Admin || job.submitter == user)
                }
            }
        };
        let is_wanted = matches.clone();
        let live_ids = move |leader: &Leader| {
            Vec::from_iter(leader.jobs().records().filter(|job| is_wanted(job)).map(|job| job.id.0))
        };
        let (live, mut below) = self.leader.inspect(move |leader| (live_ids(leader), leader.next_job().0)).await?;
        let found = |job| Ok(v1::Target { job, point: None });
        match live[..] {
            [job] if is_by_name => return found(job),
            [_, _, ..] if is_by_name => {
                let ids = joined(live.iter().take(MOST_NAMED), ", ");
                let more = if live.len() > MOST_NAMED { ", …" } else { "" };
                return Err(Status::invalid_argument(format!(
                    "{} jobs called `{name}` wait or run: give one's id ({ids}{more})",
                    live.len()
                )));
            }
            _ => {}
        }
        let latest_live = live.last().copied();
        let mut window = FIRST_WINDOW;
        while below > latest_live.unwrap_or(0) + 1 {
            let from = below.saturating_sub(window);
            let mut pages = Pages::new(&self.storage.db, ENDED, from);
            let mut latest = None;
            while let Some(page) = pages.next::<JobRecord>().await.map_err(store_failed)? {
                latest = page.iter().rfind(|(_, job)| matches(job)).map(|(id, _)| *id).or(latest);
                if page.last().is_some_and(|(id, _)| id + 1 >= below) {
                    break;
                }
            }
            if let Some(job) = latest {
                return found(job.max(latest_live.unwrap_or(0)));
            }
            below = from;
            window = window.saturating_mul(2);
        }
        found(latest_live.unwrap_or(0))
    }
}
