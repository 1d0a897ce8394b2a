//! What a job's points ask of a node, given where its earlier points have run.

use super::Job;
use crate::cluster::Need;
use berth_model::{Limit, Site, WARMUP_POINT};
use berth_spec::{Point, Request};
use std::sync::Arc;
use std::time::Duration;

/// Gives the part of a request that says where it may run.
pub fn hardware(request: &Request) -> impl Ord + use<> {
    let Request { gpu_model, node, labels, gpu_ids, .. } = request;
    (gpu_model.clone(), node.clone(), labels.clone(), gpu_ids.clone())
}

impl Job {
    pub fn lane_request(&self, lane: usize) -> &Arc<Request> {
        &self.plan.lanes()[lane].request
    }

    pub fn warmup_request(&self) -> Option<&Arc<Request>> {
        self.warmup.as_ref()
    }

    /// Gives those of all its lanes, and that of its warm-up.
    pub fn requests(&self) -> impl Iterator<Item = &Arc<Request>> {
        self.plan.lanes().iter().map(|lane| &lane.request).chain(&self.warmup)
    }

    pub fn request_of(&self, point: u32) -> Arc<Request> {
        match &self.warmup {
            Some(warmup) if point == WARMUP_POINT => warmup.clone(),
            _ => self.lane_request(self.plan.lane_of(point)).clone(),
        }
    }

    /// Whether its next placement chooses the GPUs for all its points.
    pub fn will_pin(&self) -> bool {
        self.plan.spec.pin && self.pin.is_none()
    }

    pub fn has_gpu_model(&self) -> bool {
        self.gpu_model.is_some()
    }

    /// Whether its next placement chooses a GPU model for all. It doesn't if the sweep itself varies where points run.
    pub fn will_keep_to_a_model(&self) -> bool {
        let is_alike = |lane| hardware(self.lane_request(lane)) == hardware(self.lane_request(0));
        self.gpu_model.is_none()
            && !self.plan.spec.mix_gpu_models
            && self.plan.total() > 1
            && (1..self.lanes.len()).all(is_alike)
    }

    /// Keeps its later points to this site and this model, as far as it asks for that. Says whether that is news.
    pub fn bind(&mut self, pin: Option<Site>, gpu_model: Option<String>) -> bool {
        let is_news = pin.is_some() || gpu_model.is_some();
        if self.pin.is_none() {
            self.pin = pin;
        }
        if self.gpu_model.is_none() {
            self.gpu_model = gpu_model;
        }
        is_news
    }

    pub fn need(&self, request: Arc<Request>) -> Need {
        let mut need = Need::from(request);
        match &self.pin {
            // Narrower points always get the same part of the pinned GPUs.
            Some(pin) => {
                let gpus = pin.gpus.iter().copied().take(need.request.gpus as usize).collect();
                need.pin = Some(Site { node: pin.node.clone(), gpus });
            }
            None => need.model = self.gpu_model.clone(),
        }
        need.preemptible_at = self.plan.spec.preemptible.then_some(self.settings.rank);
        need
    }

    pub fn need_of(&self, point: u32) -> Need {
        self.need(self.request_of(point))
    }

    pub fn timed_need_of(&self, point: u32, is_server_ready: bool) -> Need {
        Need { lasts: self.longest_run(point, is_server_ready), ..self.need_of(point) }
    }

    /// Gives the warm-up's amounts, on the kind of node and GPU that the lane needs.
    pub fn warmup_need(&self, lane: usize) -> Option<Need> {
        let warmup = Request::clone(self.warmup.as_ref()?);
        let Request { gpu_model, gpu_memory_mib, labels, node, gpu_ids, .. } = Request::clone(self.lane_request(lane));
        Some(self.need(Arc::new(Request { gpu_model, gpu_memory_mib, labels, node, gpu_ids, ..warmup })))
    }

    /// Gives how long it can take, by its timeouts, until all the point's processes are gone.
    pub fn longest_run(&self, point: u32, is_server_ready: bool) -> Option<Duration> {
        let spec = &self.plan.spec;
        let is_warmup = point == WARMUP_POINT;
        let changed = if is_warmup { None } else { self.settings.timeout };
        if changed.is_none() && !spec.has_timeout() && !is_warmup {
            return None;
        }
        let Point { limits, servers, request, .. } = self.plan.point(point).ok()?;
        let mut longest = changed.map_or(limits.timeout, Limit::most)? + limits.stop_grace;
        // The other members are stopped only once the first has ended.
        if request.member_count() > 1 {
            longest += limits.stop_grace;
        }
        if spec.has_server() && !spec.is_service() {
            longest += limits.stop_grace;
            if !is_server_ready {
                longest += servers.iter().map(|server| server.ready_timeout).sum::<Duration>();
            }
        }
        if self.plan.warms_servers() && !is_server_ready && !is_warmup {
            longest += self.longest_run(WARMUP_POINT, true)?;
        }
        Some(longest)
    }
}
