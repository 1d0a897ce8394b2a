//! Faults that take a GPU out of service.

use super::Gpus;
use super::device::Health;
use crate::host::directory::{read_json, write_json};
use berth_model::AllocationId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What a GPU is remembered for, until an admin clears it or the machine restarts.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Faults {
    xid: Option<u64>,
    uncorrected_errors: u64,
    cleared_errors: u64,
    #[serde(skip)]
    last_event: u64,
}

/// `faults.json`.
#[derive(Serialize, Deserialize)]
struct Saved {
    boot_id: String,
    gpus: BTreeMap<String, Faults>,
}

impl Faults {
    /// Why the GPU is unhealthy, if it is.
    pub fn judge(&mut self, health: Health, index: u32, node: &str) -> Option<String> {
        if let Some((event, xid)) = health.last_xid.filter(|(event, _)| *event > self.last_event) {
            self.last_event = event;
            self.xid = Some(xid);
        }
        // The count starts again when the GPU is reset.
        self.uncorrected_errors = health.uncorrected_errors.unwrap_or(self.uncorrected_errors);
        self.cleared_errors = self.cleared_errors.min(self.uncorrected_errors);
        let way_out = format!("drain it, reset or check it, and then `ctl undrain {node} --gpu {index}`");
        let xid = self.xid.map(|xid| format!("Xid {xid}, a hardware error; {way_out}"));
        let errors = Some(self.uncorrected_errors - self.cleared_errors).filter(|count| *count > 0);
        let errors =
            errors.map(|count| format!("{}; {way_out}", berth_model::text::plural(count, "uncorrectable ECC error")));
        health.out_of_service.or(xid).or(errors)
    }
}

impl Gpus {
    fn faults_file(&self) -> std::path::PathBuf {
        self.config.data_dir.join("faults.json")
    }

    pub(super) fn load_faults(&self) {
        let saved = read_json::<Saved>(&self.faults_file());
        let saved = saved.filter(|saved| berth_host::boot_id().is_ok_and(|boot| boot == saved.boot_id));
        for (uuid, faults) in saved.into_iter().flat_map(|saved| saved.gpus) {
            self.change(&uuid, |state| state.faults = faults);
        }
    }

    /// Gives why the GPU is unhealthy, if it is.
    pub(super) fn note_health(&self, gpu: &super::Gpu, health: Health) -> Option<String> {
        let (fault, is_news, must_save) = self.change(&gpu.key, |state| {
            let before = state.faults.clone();
            let fault = state.faults.judge(health, gpu.info.index, &self.config.name);
            (fault.clone(), std::mem::replace(&mut state.fault, fault) != state.fault, state.faults != before)
        });
        if must_save {
            self.save_faults();
        }
        if is_news {
            for fault in fault.iter() {
                tracing::warn!("GPU {} is unhealthy: {fault}", gpu.info.index);
            }
            self.news.notify_one();
        }
        fault
    }

    fn save_faults(&self) {
        let states = self.states.lock();
        let gpus = states.iter().map(|(uuid, state)| (uuid.clone(), state.faults.clone())).collect();
        let saved = berth_host::boot_id().and_then(|boot_id| write_json(&self.faults_file(), &Saved { boot_id, gpus }));
        let _ = saved.inspect_err(|error| tracing::warn!("can't write {}: {error}", self.faults_file().display()));
    }

    /// It shows at the next look.
    pub fn clear_faults(&self, index: u32) {
        if let Some(gpu) = self.by_index(index) {
            self.change(&gpu.key, |super::state::State { faults, .. }| {
                (faults.xid, faults.cleared_errors) = (None, faults.uncorrected_errors)
            });
            self.save_faults();
        }
    }

    pub fn set_stuck(&self, allocation: AllocationId, is_stuck: bool) {
        self.change_holders(allocation, |holder| holder.is_stuck = is_stuck);
    }
}
