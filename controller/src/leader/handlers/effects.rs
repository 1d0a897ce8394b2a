//! Turns the scheduler's effects into one commit, and what waited for that into messages.

use crate::leader::Leader;
use crate::leader::commit::{Change, into_units, numbers_needed};
use crate::leader::live::JobChange;
use crate::storage::records::{CLUSTER, put};
use anyhow::{Context, Result};
use berth_model::text::joined;
use berth_model::{Attempt, AttemptId, Grant, Member, Members, PointId, Share};
use berth_proto::v1::order;
use berth_scheduler::{AllocationInfo, Effect, Input, Placement};
use std::collections::BTreeSet;

impl Leader {
    pub(in crate::leader) async fn finish_batch(&mut self) -> Result<()> {
        for effect in self.scheduler.decide(self.now.since_election) {
            self.carry_out(effect)?;
        }
        let batch = std::mem::take(&mut self.batch);
        // The cluster's record comes first, and is filled in below.
        let mut changes = vec![Change { writes: Vec::new(), events: batch.cluster_events }];
        changes.extend(batch.first);
        changes.extend(self.users.take_changes());
        changes.extend(self.destinations.take_changes());
        changes.extend(self.jobs.changes_to_commit());
        changes.extend(self.users.take_charges());
        changes.extend(self.nodes.take_changes());
        changes.extend(self.requests.take_changes());
        if changes.len() > 1 {
            let first_number = self.cluster.next_events;
            self.cluster.next_events += numbers_needed(&changes);
            changes[0].writes.push(put(CLUSTER.to_owned(), &self.cluster));
            let units = into_units(changes, first_number, self.term.writes_per_unit());
            self.term.commit(units).await?;
        } else if self.nodes.has_orders() || !batch.replies.is_empty() {
            // A deposed leader would renew leases, and order again what has since been run and forgotten.
            self.term.confirm().await?;
        }

        if batch.have_tokens_changed {
            self.live.access.set(&self.storage.keys, &self.cluster, self.users.tokens());
        }
        for dropped in self.nodes.send_orders() {
            tracing::warn!(node = %dropped, "too far behind its orders; its jobs run on");
            self.apply(Input::Unreachable(dropped));
        }
        if let Some(connected) = self.nodes.take_connected() {
            self.term.show_nodes(connected);
        }
        for reply in batch.replies {
            reply();
        }
        self.milestones.extend(self.jobs.take_milestones());
        self.jobs.settle(|job, points| {
            let points = || points.iter().map(|(number, point)| (*number, (*point).clone()));
            self.live.publish(job.id, || JobChange { job: job.clone(), points: points().collect() });
            self.storage.note_change(job.id, |changes| {
                changes.record = Some(job.clone());
                changes.points.extend(points());
            });
        });
        Ok(())
    }

    fn carry_out(&mut self, effect: Effect) -> Result<()> {
        match effect {
            Effect::Start(point, placement) => self.begin_attempt(point, placement)?,
            Effect::Stop(node, allocation) => {
                if let Some(held) = self.scheduler.allocation(allocation).filter(|held| held.attempt.is_some()) {
                    self.jobs.change_point(held.point).stopping = held.stopping;
                }
                self.nodes.order_stop(&node, allocation);
            }
            Effect::PointChanged(point, status, reason) => self.jobs.set_status(point, status, reason),
            Effect::JobChanged(id, progress) => self.jobs.set_progress(id, progress),
            Effect::JobEnded(id, state, progress) => self.jobs.end_job(id, state, progress, self.now.unix_ms),
        }
        Ok(())
    }

    fn begin_attempt(&mut self, point: PointId, placement: Placement) -> Result<()> {
        let Placement { attempt: id, allocation, sites, warms_for } = placement;
        let held = self.scheduler.allocation(allocation).context("an attempt has begun without an allocation")?;
        let mut members =
            Members::new(sites.iter().map(|_| Member::default()).collect()).context("an attempt has no member")?;
        for (position, member) in members.iter_mut().enumerate() {
            let place = self.scheduler.allocation(allocation.of_member(position)).context("a member has no GPUs")?;
            *member = self.member_of(&place);
        }
        let mut attempt = Attempt { warms_for, ..Attempt::begin(id, allocation, members, self.now.unix_ms) };
        self.jobs.get(point.job).context("an attempt has no job")?.give_roles(point.point, &mut attempt)?;
        self.cluster.next_attempt = self.cluster.next_attempt.max(id.of_member(sites.len()).0);
        self.jobs.begin_attempt(point, attempt, held.fills_in);
        for position in 0..sites.len() {
            self.extend_lease(point.job, allocation.of_member(position));
        }
        self.order_start(point, id, None)
    }

    fn member_of(&self, AllocationInfo { site, share_mib, node_gpus, .. }: &AllocationInfo) -> Member {
        let gpus = self.nodes.inventory(&site.node).into_iter().flat_map(|inventory| &inventory.gpus);
        let gpus = gpus.filter(|gpu| site.gpus.contains(&gpu.index));
        let models = BTreeSet::from_iter(gpus.clone().map(|gpu| &gpu.model));
        let card_mib = gpus.filter_map(|gpu| gpu.memory_mib).max();
        let share = share_mib.map_or(Share::Whole, |mib| Share::Part { mib, card_mib: card_mib.unwrap_or(mib) });
        Member {
            node: site.node.clone(),
            grants: site.gpus.iter().map(|gpu| Grant { gpu: *gpu, share }).collect(),
            gpu_model: joined(models, " + "),
            node_gpus: *node_gpus,
            ..Member::default()
        }
    }

    /// It is for the member at that position, or else for all that are yet to end.
    pub(super) fn order_start(&mut self, point: PointId, id: AttemptId, only: Option<usize>) -> Result<()> {
        let job = self.jobs.get(point.job).context("a running attempt has no job")?;
        let (number, attempt) = job.attempt(point.point, id).context("a running attempt has no record")?;
        let positions = only.map_or(0..attempt.members.len(), |only| only..only + 1);
        let positions = positions.filter(|position| attempt.members[*position].end.is_none());

        for (position, start) in job.start_orders(point.point, number, attempt, positions, &self.storage.keys)? {
            self.nodes.order(&attempt.members[position].node, order::Kind::Start(start));
        }
        Ok(())
    }
}
