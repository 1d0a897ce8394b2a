//! AMD and Hygon GPUs, from the files that their kernel driver provides.

use super::device::*;
use berth_proto::v1::{GpuInfo, Link, Range};
use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const VENDORS: [(&str, &str); 2] = [("0x1002", "AMD"), ("0x1d94", "Hygon")];
const TOPOLOGY: &str = "class/kfd/kfd/topology/nodes";
const XGMI_LINK: u64 = 11;
/// The MI250X and the MI250, whose two dies are two GPUs with one power sensor.
const CARDS_OF_TWO_DIES: [u64; 2] = [0x7408, 0x740c];

/// The `gfx_target_version` of the GPUs that are built into desktops' and laptops' processors.
const BUILT_IN: [u64; 12] =
    [90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110501, 110502, 110503];
const DRM_MAJOR: u32 = 226;

struct SysfsDevice {
    device: PathBuf,
    hwmon: PathBuf,
    processes: PathBuf,
    gpu_id: u64,
    topology: PathBuf,
    /// How many nodes that had when the GPUs were counted.
    topology_size: usize,
    is_partitioned: bool,
}

/// A GPU in the kernel's compute topology.
struct KfdNode {
    number: u64,
    path: PathBuf,
    properties: HashMap<String, u64>,
    /// A further partition of a card has none.
    vendor: Option<&'static str>,
    device: SysfsDevice,
}

fn text(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

/// `None` for a file that this GPU doesn't have. While a GPU resets, reading fails.
fn number(path: PathBuf) -> DriverResult<Option<u64>> {
    let failed = |cause: String| format!("can't read {}: {cause}", path.file_name().unwrap_or_default().display());
    match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(failed(error.to_string())),
        Ok(text) => text.trim().parse().map(Some).map_err(|_| failed("it holds no number".to_owned())),
    }
}

fn properties(directory: &Path) -> HashMap<String, u64> {
    let pair =
        |line: &str| line.split_once(' ').and_then(|(key, value)| Some((key.to_owned(), value.trim().parse().ok()?)));
    text(directory.join("properties")).unwrap_or_default().lines().filter_map(pair).collect()
}

/// The entries of a directory whose names are numbers, in order.
fn numbered(directory: &Path) -> Vec<(u64, PathBuf)> {
    let entry = |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()));
    let mut entries: Vec<_> = fs::read_dir(directory).into_iter().flatten().flatten().filter_map(entry).collect();
    entries.sort();
    entries
}

fn kfd_node(root: &Path, node: u64, path: PathBuf) -> Option<KfdNode> {
    let gpu_id = number(path.join("gpu_id")).ok()?.filter(|id| *id != 0)?;
    let properties = properties(&path);
    let render = format!("renderD{}", properties.get("drm_render_minor")?);
    // HIP leaves out a GPU that it can't open, as in a container, and numbers the rest without it.
    if root == Path::new("/sys")
        && rustix::fs::access(format!("/dev/dri/{render}"), rustix::fs::Access::WRITE_OK).is_err()
    {
        return None;
    }
    let device = root.join("class/drm").join(render).join("device");
    let vendor = VENDORS.iter().find(|(id, _)| text(device.join("vendor")).as_deref() == Some(id)).map(|it| it.1);
    let hwmon = fs::read_dir(device.join("hwmon")).into_iter().flatten().flatten().map(|entry| entry.path()).min();
    let hwmon = hwmon.unwrap_or_else(|| device.join("hwmon/none"));
    let device = SysfsDevice {
        device,
        hwmon,
        processes: root.join("class/kfd/kfd/proc"),
        gpu_id,
        topology: root.join(TOPOLOGY),
        topology_size: 0,
        is_partitioned: false,
    };
    Some(KfdNode { number: node, path, properties, vendor, device })
}

impl KfdNode {
    fn property(&self, key: &str) -> u64 {
        self.properties.get(key).copied().unwrap_or(0)
    }

    /// The file is as in `0-15,32-47`.
    fn near_cpus(&self) -> Vec<usize> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
        };
        text(self.device.device.join("local_cpulist"))
            .unwrap_or_default()
            .split(',')
            .filter_map(range)
            .flatten()
            .map(usize::from)
            .collect()
    }

    fn device_files(&self) -> Vec<PathBuf> {
        let of_hygon = (self.vendor == Some("Hygon")).then(|| "/dev/mkfd".into());
        ["/dev/kfd".into(), format!("/dev/dri/renderD{}", self.property("drm_render_minor")).into()]
            .into_iter()
            .chain(of_hygon)
            .collect()
    }

    /// Its render node and its card's.
    fn device_numbers(&self) -> Vec<DeviceNumber> {
        let of_the_card = fs::read_dir(self.device.device.join("drm")).into_iter().flatten().flatten();
        let of_the_card = of_the_card.filter_map(|node| device_number(&node.path()));
        of_the_card.chain([(DRM_MAJOR, self.property("drm_render_minor") as u32)]).collect()
    }

    /// Partitions have their card's PCI address, with their own number as the function.
    fn card(&self) -> (u64, u64) {
        (self.property("domain"), self.property("location_id") >> 3)
    }

    fn link_to(&self, other: &KfdNode) -> Link {
        let is_xgmi = |(_, link): &(u64, PathBuf)| {
            let link = properties(link);
            link.get("type") == Some(&XGMI_LINK) && link.get("node_to") == Some(&other.number)
        };
        let numa_node = |node: &KfdNode| text(node.device.device.join("numa_node"));
        if numbered(&self.path.join("io_links")).iter().any(is_xgmi) {
            Link::Fast
        } else if numa_node(self).is_some() && numa_node(self) == numa_node(other) {
            Link::Numa
        } else {
            Link::System
        }
    }

    fn describe(&self, index: u32, all: &[(u32, KfdNode)]) -> DriverResult<GpuInfo> {
        let SysfsDevice { device, hwmon, .. } = &self.device;
        let milliwatts =
            |file: &str| number(hwmon.join(file)).ok().flatten().map(|microwatts| (microwatts / 1000) as u32);
        let unique_id = text(device.join("unique_id")).filter(|id| id.chars().any(|digit| digit != '0'));
        let by_address = || format!("pci-{:04x}-{:04x}", self.property("domain"), self.property("location_id"));
        let memory_total_mib = number(device.join("mem_info_vram_total"))?.map(|bytes| bytes >> 20);
        Ok(GpuInfo {
            index,
            uuid: format!("GPU-{}", unique_id.unwrap_or_else(by_address)),
            model: text(device.join("product_name")).unwrap_or_else(|| {
                format!("{} GPU {:04x}", self.vendor.unwrap_or_default(), self.property("device_id"))
            }),
            memory_total_mib,
            shareable_mib: memory_total_mib,
            power_range_mw: milliwatts("power1_cap_max")
                .map(|most| Range { least: milliwatts("power1_cap_min").unwrap_or(0), most }),
            clock_range_mhz: None,
            controllable: rustix::fs::access(hwmon.join("power1_cap"), rustix::fs::Access::WRITE_OK).is_ok(),
            links: all.iter().map(|(_, other)| self.link_to(other).into()).collect(),
        })
    }
}

pub(super) fn discover(root: &Path) -> Discovery {
    let topology = numbered(&root.join(TOPOLOGY));
    let topology_size = topology.len();
    let all = Vec::from_iter(topology.into_iter().filter_map(|(number, path)| kfd_node(root, number, path)));
    let device_numbers = all.iter().flat_map(KfdNode::device_numbers).collect();
    let cards = Vec::from_iter(all.iter().map(KfdNode::card));
    // HIP counts in the topology's order, partitions included. rocm-smi, whose indexes people know, goes by PCI address.
    let mut nodes: Vec<(u32, KfdNode)> = (0..).zip(all).filter(|(_, node)| node.vendor.is_some()).collect();
    nodes.sort_by_key(|(_, node)| (node.property("domain"), node.property("location_id")));
    let described = Vec::from_iter((0..).zip(&nodes).map(|(index, (_, node))| node.describe(index, &nodes)));
    let found = |((described, (ordinal, node)), index): ((DriverResult<GpuInfo>, (u32, KfdNode)), u32)| {
        let is_partitioned = cards.iter().filter(|card| **card == node.card()).count() > 1;
        Found {
            sensor: Sensor {
                averages_over_s: 0.0,
                shared_with: CARDS_OF_TWO_DIES.contains(&node.property("device_id")).then_some(index ^ 1),
            },
            is_in_mig_mode: false,
            failure: described.as_ref().err().cloned(),
            info: described.unwrap_or(GpuInfo { index, model: "unknown".to_owned(), ..Default::default() }),
            ordinal,
            near_cpus: node.near_cpus(),
            device_files: node.device_files(),
            device_numbers: node.device_numbers(),
            is_built_in: BUILT_IN.contains(&node.property("gfx_target_version")),
            device: Arc::new(SysfsDevice { topology_size, is_partitioned, ..node.device }),
        }
    };
    let gpus = described.into_iter().zip(nodes).zip(0..).map(found).collect();
    let version = |module: &str| Some(format!("{module} {}", text(root.join("module").join(module).join("version"))?));
    Discovery {
        vendor: Vendor::Amd,
        driver: ["amdgpu", "hydcu", "hycu"].into_iter().find_map(version).unwrap_or_default(),
        gpus,
        device_numbers,
        ..Discovery::default()
    }
}

impl SysfsDevice {
    fn why_out_of_service(&self) -> Option<&'static str> {
        let mode = text(self.device.join("current_compute_partition"));
        if !self.device.exists() {
            Some("the GPU is gone from sysfs")
        } else if self.is_partitioned || mode.is_some_and(|mode| matches!(&*mode, "DPX" | "TPX" | "QPX" | "CPX")) {
            Some("it is partitioned, and Berth uses only whole GPUs; its compute partition mode must be SPX")
        } else if numbered(&self.topology).len() != self.topology_size {
            Some("the machine's GPUs are numbered anew: drain and undrain the node, or restart its agent")
        } else {
            None
        }
    }

    fn sensor(&self, file: &str) -> Option<u64> {
        number(self.hwmon.join(file)).ok().flatten()
    }

    /// The runtime registers a process with every GPU, so only memory or a queue shows that it uses this one.
    fn process(&self, (pid, directory): (u64, PathBuf)) -> Option<GpuProcess> {
        let bytes = number(directory.join(format!("vram_{}", self.gpu_id))).ok().flatten();
        let has_queue = || {
            numbered(&directory.join("queues"))
                .into_iter()
                .any(|(_, queue)| number(queue.join("gpuid")) == Ok(Some(self.gpu_id)))
        };
        (bytes > Some(0) || has_queue()).then(|| GpuProcess {
            pid: pid as u32,
            memory_mib: bytes.map(|bytes| bytes >> 20),
            draws: false,
        })
    }
}

impl Device for SysfsDevice {
    fn health(&self) -> Health {
        let memory_errors = text(self.device.join("ras/umc_err_count")).unwrap_or_default();
        Health {
            out_of_service: self.why_out_of_service().map(str::to_owned),
            last_xid: None,
            uncorrected_errors: memory_errors.lines().find_map(|line| line.strip_prefix("ue:")?.trim().parse().ok()),
        }
    }

    fn gauges(&self) -> DriverResult<Reading> {
        if !self.device.exists() {
            return Err("the GPU is gone from sysfs".to_owned());
        }
        let Sample { watts, memory_used_mib } = self.sample()?;
        Ok(Reading {
            memory_used_mib,
            processes: Vec::new(),
            utilization_pct: number(self.device.join("gpu_busy_percent")).ok().flatten().map(|percent| percent as u32),
            watts,
            enforced_limit_mw: self.power_limit_mw().ok().flatten(),
            temperature_c: self
                .sensor("temp1_input")
                .or_else(|| self.sensor("temp2_input"))
                .map(|millidegrees| (millidegrees / 1000) as u32),
            clock_mhz: self.sensor("freq1_input").map(|hertz| (hertz / 1_000_000) as u32),
            too_hot: false,
            is_braked: false,
        })
    }

    fn look(&self) -> Look {
        let processes = || numbered(&self.processes).into_iter().filter_map(|process| self.process(process)).collect();
        Look::of(self, || Ok(Reading { processes: processes(), ..self.gauges()? }))
    }

    /// The energy counter is in a versioned binary file, and wrong on some cards, so power is integrated instead.
    fn sample(&self) -> DriverResult<Sample> {
        let microwatts = self.sensor("power1_average").or_else(|| self.sensor("power1_input"));
        Ok(Sample {
            watts: microwatts.map(|microwatts| microwatts as f64 / 1e6),
            memory_used_mib: number(self.device.join("mem_info_vram_used"))?.map(|bytes| bytes >> 20),
        })
    }

    fn power_limit_mw(&self) -> DriverResult<Option<u32>> {
        Ok(number(self.hwmon.join("power1_cap"))?.map(|microwatts| (microwatts / 1000) as u32))
    }

    fn default_power_limit_mw(&self) -> DriverResult<Option<u32>> {
        Ok(number(self.hwmon.join("power1_cap_default"))?.map(|microwatts| (microwatts / 1000) as u32))
    }

    fn set_power_limit_mw(&self, limit: u32) -> DriverResult<()> {
        fs::write(self.hwmon.join("power1_cap"), (u64::from(limit) * 1000).to_string())
            .map_err(|error| format!("can't write power1_cap: {error}"))
    }

    fn lock_clock_mhz(&self, clock: Option<u32>) -> DriverResult<()> {
        clock.map_or(Ok(()), |_| Err("Berth can't lock the clock of this kind of GPU".to_owned()))
    }
}
