//! The variables that say which GPUs the agent itself was given, on a shared server or in a Slurm allocation.

use super::device::{Found, Vendor};
use berth_model::text::joined;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mask(BTreeMap<String, String>);

impl fmt::Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(self.0.iter().map(|(name, value)| format!("{name}={value}")), " and "))
    }
}

/// As the runtimes read such a list: indexes or the starts of UUIDs, up to the first that names no GPU.
fn choose<'a>(list: &str, among: &[&'a Found]) -> Vec<&'a Found> {
    let find = |entry: &str| {
        let entry = entry.trim().to_lowercase();
        if let Ok(position) = entry.parse::<usize>() {
            return among.get(position).copied();
        }
        let mut named =
            among.iter().filter(|gpu| !entry.is_empty() && gpu.info.uuid.to_lowercase().starts_with(&entry));
        let first = named.next();
        if named.next().is_none() { first.copied() } else { None }
    };
    list.split(',').map_while(find).collect()
}

impl Mask {
    pub fn of_this_process() -> Mask {
        let value = |name: &str| Some((name.to_owned(), std::env::var_os(name)?.to_string_lossy().into_owned()));
        Mask([CUDA, HIP, ROCR].into_iter().filter_map(value).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The variables that count for this vendor, and the indexes that they leave. `None` if none is set.
    pub(super) fn apply(&self, vendor: Vendor, gpus: &[Found]) -> Option<(Mask, Vec<u32>)> {
        let get = |name: &str| self.0.get_key_value(name);
        let mut lists = match vendor {
            Vendor::Simulated => Vec::new(),
            Vendor::Nvidia => Vec::from_iter(get(CUDA)),
            // HIP counts within what ROCR leaves.
            Vendor::Amd => get(ROCR).into_iter().chain(get(HIP).or(get(CUDA))).collect(),
        };
        // Slurm sets them all to the same list, which is meant once.
        lists.dedup_by_key(|(_, list)| *list);
        let mut visible: Vec<&Found> = gpus.iter().collect();
        visible.sort_by_key(|gpu| gpu.ordinal);
        for (_, list) in &lists {
            visible = choose(list, &visible);
        }
        let counted = Mask(lists.into_iter().map(|(name, list)| (name.clone(), list.clone())).collect());
        (!counted.is_empty()).then(|| (counted, visible.iter().map(|gpu| gpu.info.index).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visible(vendor: Vendor, variables: &[(&str, &str)]) -> Option<Vec<u32>> {
        let mask = Mask(variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect());
        let mut gpus = super::super::simulated::discover(4).gpus;
        if vendor == Vendor::Amd {
            for gpu in gpus.iter_mut() {
                gpu.ordinal = 3 - gpu.ordinal;
            }
        }
        mask.apply(vendor, &gpus).map(|(_, indexes)| indexes)
    }

    #[test]
    fn a_list_ends_at_the_first_entry_that_names_no_gpu() {
        for (list, expected) in [
            ("2, 3", &[2, 3][..]),
            ("SIMULATED-3,0", &[3, 0]),
            ("1,-1,2", &[1]),
            ("1,9,2", &[1]),
            ("simulated", &[]),
            ("NoDevFiles", &[]),
            ("", &[]),
        ] {
            assert_eq!(visible(Vendor::Nvidia, &[(CUDA, list)]).unwrap(), expected, "{list}");
        }
        assert_eq!([visible(Vendor::Nvidia, &[(HIP, "1")]), visible(Vendor::Simulated, &[(CUDA, "")])], [None, None]);
    }

    #[test]
    fn amds_lists_count_in_the_runtimes_order_and_within_each_other() {
        assert_eq!(visible(Vendor::Amd, &[(HIP, "0"), (CUDA, "1")]).unwrap(), [3]);
        assert_eq!(visible(Vendor::Amd, &[(ROCR, "2,3"), (HIP, "1")]).unwrap(), [0]);
        assert_eq!(visible(Vendor::Amd, &[(ROCR, "2,3"), (CUDA, "2,3")]).unwrap(), [1, 0]);
    }
}
