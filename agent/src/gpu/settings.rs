//! Power limits and clocks: applied for an attempt, and put back after it.
//!
//! The earlier values are written down before anything is changed. Whoever finds that file after the attempt puts
//! them back: the agent, its successor, or the supervisor if there is no agent.

use super::device::{Device, DriverResult, Look};
use super::driver::{Backend, Driver};
use super::{Gpu, Gpus};
use crate::host::directory::{read_json, write_json, write_json_durably};
use anyhow::{Context, anyhow};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::sync::Arc;

/// Drivers keep a limit in whole watts.
const READ_BACK_TOLERANCE_MW: u32 = 999;

#[derive(Serialize, Deserialize)]
struct Saved {
    backend: Backend,
    gpus: Vec<Earlier>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Earlier {
    uuid: String,
    power_limit_mw: Option<u32>,
    unlock_clock: bool,
}

impl Earlier {
    pub(super) fn is_in_force(&self, look: &Look) -> bool {
        !self.unlock_clock && look.power_limit_mw == Ok(self.power_limit_mw)
    }

    pub(super) fn restore(&self, device: &dyn Device) -> DriverResult<()> {
        let limit = match self.power_limit_mw {
            Some(limit) if device.power_limit_mw()? != Some(limit) => device.set_power_limit_mw(limit),
            _ => Ok(()),
        };
        limit.and(if self.unlock_clock { device.lock_clock_mhz(None) } else { Ok(()) })
    }
}

fn set_and_read_back(device: &dyn Device, limit: u32) -> DriverResult<()> {
    device.set_power_limit_mw(limit)?;
    match device.power_limit_mw()? {
        Some(found) if found.abs_diff(limit) <= READ_BACK_TOLERANCE_MW => Ok(()),
        found => Err(format!(
            "it reads back as {}",
            found.map_or("nothing".to_owned(), |found| format!("{} W", f64::from(found) / 1e3))
        )),
    }
}

impl Gpus {
    /// Notes the limits even if none is asked for, since the job may set one itself.
    pub async fn apply_settings(
        &self,
        gpus: &[Arc<Gpu>],
        file: &Path,
        limit_mw: Option<u32>,
        clock_mhz: Option<u32>,
    ) -> DriverResult<()> {
        let changes = limit_mw.is_some() || clock_mhz.is_some();
        let mut saved = Saved { backend: self.config.backend.clone(), gpus: Vec::new() };
        let noted = gpus.iter().filter(|gpu| changes || (gpu.info.controllable && !self.is_simulated()));
        let noted = Vec::from_iter(noted);
        let limits = join_all(noted.iter().map(|gpu| gpu.power_limit_mw())).await;
        for gpu in gpus {
            gpu.lull.lock().end();
        }
        for (gpu, limit) in noted.into_iter().zip(limits) {
            let power_limit_mw = match limit {
                Err(cause) if limit_mw.is_some() => {
                    return Err(format!("can't read the power limit of GPU {}: {cause}", gpu.info.index));
                }
                limit => limit.ok().flatten(),
            };
            saved.gpus.push(Earlier { uuid: gpu.info.uuid.clone(), power_limit_mw, unlock_clock: false });
        }
        // A job that asks for no change is spared the wait for the disk.
        let write = if changes { write_json_durably } else { write_json };
        let save =
            |saved: &Saved| write(file, saved).map_err(|error| format!("can't write {}: {error}", file.display()));
        if !saved.gpus.is_empty() {
            save(&saved)?;
        }
        for (position, gpu) in gpus.iter().enumerate() {
            let index = gpu.info.index;
            if let Some(limit) = limit_mw {
                let set = gpu.call(move |device| set_and_read_back(device, limit)).await;
                set.map_err(|cause| {
                    format!("can't set the power limit of GPU {index} to {} W: {cause}", f64::from(limit) / 1e3)
                })?;
            }
            if let Some(clock) = clock_mhz {
                saved.gpus[position].unlock_clock = true;
                save(&saved)?;
                if let Err(cause) = gpu.call(move |device| device.lock_clock_mhz(Some(clock))).await {
                    // A GPU that refuses to lock would refuse to unlock too, and never come back into service.
                    let _ = gpu.call(|device| device.lock_clock_mhz(None)).await;
                    saved.gpus[position].unlock_clock = false;
                    save(&saved)?;
                    return Err(format!("can't lock the clock of GPU {index} at {clock} MHz: {cause}"));
                }
            }
        }
        Ok(())
    }

    fn unrestored_file(&self) -> std::path::PathBuf {
        self.config.data_dir.join("unrestored.json")
    }

    fn note_unrestored(&self, uuid: &str, earlier: Option<Earlier>) {
        let mut states = self.states.lock();
        states.entry(uuid.to_owned()).or_default().unrestored = earlier;
        let all: Vec<&Earlier> = states.values().filter_map(|state| state.unrestored.as_ref()).collect();
        if let Err(error) = write_json_durably(&self.unrestored_file(), &all) {
            tracing::warn!("can't write {}: {error}", self.unrestored_file().display());
        }
    }

    pub(super) fn load_unrestored(&self) {
        for earlier in read_json::<Vec<Earlier>>(&self.unrestored_file()).unwrap_or_default() {
            self.change(&earlier.uuid.clone(), |state| state.unrestored = Some(earlier));
        }
    }

    pub(super) async fn retry_restore(&self, gpu: &Gpu) -> DriverResult<()> {
        let Some(earlier) = self.change(&gpu.info.uuid, |state| state.unrestored.clone()) else { return Ok(()) };
        gpu.restore(earlier).await.map_err(|cause| format!("its earlier settings aren't back: {cause}"))?;
        self.note_unrestored(&gpu.info.uuid, None);
        Ok(())
    }

    /// For GPUs whose earlier settings are lost. Gives what is to be restored, and says so for each that this changes.
    async fn defaults(&self, uuids: &[String], warnings: &mut Vec<String>) -> Vec<Earlier> {
        let mut defaults = Vec::new();
        for gpu in uuids.iter().filter_map(|uuid| self.find(uuid)).filter(|gpu| gpu.info.controllable) {
            // A card that can't lock its clock refuses this too.
            let _ = gpu.call(|device| device.lock_clock_mhz(None)).await;
            let limits = gpu.call(|device| Ok((device.power_limit_mw()?, device.default_power_limit_mw()?))).await;
            let lost = format!("the earlier power limit of GPU {} is unknown", gpu.info.index);
            match limits {
                Ok((present, default)) if present == default => {}
                Ok((_, Some(default))) => {
                    warnings.push(format!("{lost}, so it gets the card's default of {} W", f64::from(default) / 1e3));
                    defaults.push(Earlier {
                        uuid: gpu.info.uuid.clone(),
                        power_limit_mw: Some(default),
                        unlock_clock: false,
                    });
                }
                _ => warnings.push(format!("{lost}, and so is the card's default: check it")),
            }
        }
        for warning in warnings {
            tracing::warn!("{warning}");
        }
        defaults
    }

    /// `uuids` are the allocation's GPUs. Gives a warning for each where it failed, which is out of use until a later
    /// try succeeds.
    pub async fn restore_settings(&self, file: &Path, uuids: &[String]) -> Vec<String> {
        let mut warnings = Vec::new();
        let gpus = match read_json::<Saved>(file) {
            Some(saved) => saved.gpus,
            None if file.exists() => self.defaults(uuids, &mut warnings).await,
            None => return warnings,
        };
        for earlier in gpus {
            let restored = match self.find(&earlier.uuid) {
                Some(gpu) => gpu.restore(earlier.clone()).await,
                None => Err("it isn't found".to_owned()),
            };
            if let Err(cause) = restored {
                warnings.push(format!("the earlier settings of {} aren't back yet: {cause}", earlier.uuid));
                self.note_unrestored(&earlier.uuid.clone(), Some(earlier));
            }
        }
        let _ = std::fs::remove_file(file);
        warnings
    }
}

/// What a supervisor runs, as a process of its own, when its task ends and no agent is there.
pub fn restore_settings(file: &Path) -> anyhow::Result<()> {
    let saved: Saved = read_json(file).with_context(|| format!("can't read {}", file.display()))?;
    let found = Driver::new(saved.backend).discover().map_err(|cause| anyhow!(cause))?.gpus;
    let restore = |earlier: &Earlier| {
        earlier.restore(&*found.iter().find(|gpu| gpu.info.uuid == earlier.uuid).ok_or("a GPU is missing")?.device)
    };
    saved.gpus.iter().map(restore).fold(Ok(()), Result::and).map_err(|cause| anyhow!(cause))?;
    // Otherwise the agent, when it is back, would undo whatever the GPU's next user has set.
    Ok(std::fs::remove_file(file)?)
}
