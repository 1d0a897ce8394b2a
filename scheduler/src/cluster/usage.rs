//! A sum of claims on a node.

use super::gpu_set::{GpuSet, MAX_GPUS_PER_NODE, members};
use berth_spec::Request;

/// A GPU that is held whole has this in place of a share, so no share fits beside it.
const WHOLE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    /// Those that are held, wholly or in part.
    pub gpus: GpuSet,
    /// How much of each, by position.
    gpu_mib: [u32; MAX_GPUS_PER_NODE],
    pub millicpus: u64,
    pub memory_mib: u64,
    pub slots: u64,
    pub exclusive: bool,
}

impl Default for Usage {
    fn default() -> Usage {
        Usage { gpus: 0, gpu_mib: [0; MAX_GPUS_PER_NODE], millicpus: 0, memory_mib: 0, slots: 0, exclusive: false }
    }
}

impl Usage {
    pub fn of(request: &Request, gpus: GpuSet) -> Usage {
        let Request { millicpus, memory_mib, exclusive, gpu_share_mib, .. } = *request;
        let mut gpu_mib = [0; MAX_GPUS_PER_NODE];
        for position in members(gpus) {
            gpu_mib[position] = gpu_share_mib.and_then(|mib| mib.try_into().ok()).unwrap_or(WHOLE);
        }
        Usage { gpus, gpu_mib, millicpus: millicpus.into(), memory_mib, slots: 1, exclusive }
    }

    pub fn mib_on(&self, position: usize) -> u64 {
        self.gpu_mib[position].into()
    }

    pub fn competes_with(self, other: Usage) -> bool {
        let both_want_more =
            (self.millicpus > 0 && other.millicpus > 0) || (self.memory_mib > 0 && other.memory_mib > 0);
        self.gpus & other.gpus != 0 || self.exclusive || other.exclusive || both_want_more
    }

    /// `part` must be one of those that were added up.
    pub fn minus(mut self, part: Usage) -> Usage {
        for position in members(part.gpus) {
            self.gpu_mib[position] = self.gpu_mib[position].saturating_sub(part.gpu_mib[position]);
            if self.gpu_mib[position] == 0 {
                self.gpus &= !(1 << position);
            }
        }
        self.millicpus -= part.millicpus;
        self.memory_mib = self.memory_mib.saturating_sub(part.memory_mib);
        self.slots -= part.slots;
        self.exclusive &= !part.exclusive;
        self
    }

    pub fn plus(mut self, other: Usage) -> Usage {
        for position in members(other.gpus) {
            self.gpu_mib[position] = self.gpu_mib[position].saturating_add(other.gpu_mib[position]);
        }
        self.gpus |= other.gpus;
        self.millicpus += other.millicpus;
        self.memory_mib = self.memory_mib.saturating_add(other.memory_mib);
        self.slots += other.slots;
        self.exclusive |= other.exclusive;
        self
    }
}
