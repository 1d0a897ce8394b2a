//! How a job is kept to its GPUs: the devices that it is denied, and the names by which its runtime finds its own.

use super::device::{DeviceNumber, MPS_SERVER};
use super::{Gpu, Gpus, Vendor};
use crate::host::processes::Process;
use berth_model::text::joined;
use std::path::Path;
use std::sync::Arc;

/// Which of the machine's GPUs a task can open.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    All,
    Filtered,
    Container,
}

impl Gpus {
    pub fn can_be_filtered(&self) -> bool {
        let offer = self.offer.lock();
        let mut known = offer.gpus.iter().filter(|gpu| !gpu.info.uuid.is_empty());
        !offer.device_numbers.is_empty() && !offer.has_one_device && known.all(|gpu| !gpu.device_numbers.is_empty())
    }

    pub fn devices_other_than(&self, own: &[Arc<Gpu>]) -> Vec<DeviceNumber> {
        let is_own = |number: &DeviceNumber| own.iter().any(|gpu| gpu.device_numbers.contains(number));
        self.offer.lock().device_numbers.iter().copied().filter(|number| !is_own(number)).collect()
    }

    /// MPS numbers the GPUs as its daemon was started. That makes its server only for the first client.
    fn has_mps(&self) -> bool {
        let states = self.states.lock();
        let listed = states.values().flat_map(|state| &state.reading).flat_map(|reading| &reading.processes);
        listed.filter_map(|process| Process::find(process.pid)).any(|process| process.is_named(MPS_SERVER))
            || Path::new("/tmp/nvidia-mps/control").exists()
    }

    /// CUDA leaves out a GPU that it can't use, and numbers the rest without it. One that is drained may be in a reset.
    fn may_be_miscounted(&self, own: &[Arc<Gpu>]) -> bool {
        let (has_a_doubtful_gpu, all) = {
            let offer = self.offer.lock();
            (offer.has_a_doubtful_gpu, offer.gpus.clone())
        };
        let is_doubtful = |gpu: &Arc<Gpu>| match self.is_drained(gpu) {
            true if own.iter().any(|own| own.ordinal > gpu.ordinal) => true,
            is_drained => {
                self.change(&gpu.key, |state| state.fault.is_some() || (!is_drained && state.reading.is_none()))
            }
        };
        has_a_doubtful_gpu || all.iter().any(is_doubtful)
    }

    /// Gives the value of `CUDA_VISIBLE_DEVICES`: numbers where they are sure, since UUIDs crash many versions of vLLM.
    pub fn visible_devices(&self, own: &[Arc<Gpu>], view: View, uses_mps: bool) -> String {
        let sees_all = view == View::All || self.offer.lock().has_one_device;
        let inner = |gpu: &Arc<Gpu>| own.iter().filter(|other| other.ordinal < gpu.ordinal).count() as u32;
        match self.vendor() {
            // A simulated GPU's index would be that of somebody's real one.
            Vendor::Simulated => String::new(),
            Vendor::Nvidia
                if uses_mps
                    || (view != View::Container && self.has_mps())
                    || (sees_all && self.may_be_miscounted(own)) =>
            {
                joined(own.iter().map(|gpu| &gpu.info.uuid), ",")
            }
            _ => joined(own.iter().map(|gpu| if sees_all { gpu.ordinal } else { inner(gpu) }), ","),
        }
    }
}
