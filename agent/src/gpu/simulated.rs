//! GPUs that exist only to be scheduled. They measure nothing, so no made-up figure can reach a result.

use super::device::*;
use berth_proto::v1::{GpuInfo, Link, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

const DEFAULT_LIMIT_MW: u32 = 700_000;

struct SimulatedDevice {
    limit_mw: AtomicU32,
}

pub(super) fn discover(count: u32) -> Discovery {
    let gpu = |index: u32| Found {
        info: GpuInfo {
            index,
            uuid: format!("simulated-{index}"),
            model: "Simulated GPU".to_owned(),
            memory_total_mib: Some(80 << 10),
            shareable_mib: Some(80 << 10),
            power_range_mw: Some(Range { least: 100_000, most: 700_000 }),
            clock_range_mhz: Some(Range { least: 200, most: 2000 }),
            controllable: true,
            links: vec![Link::Fast.into(); count as usize],
        },
        ordinal: index,
        near_cpus: Vec::new(),
        device_files: Vec::new(),
        device_numbers: Vec::new(),
        is_built_in: false,
        failure: None,
        is_in_mig_mode: false,
        sensor: Sensor::default(),
        device: Arc::new(SimulatedDevice { limit_mw: AtomicU32::new(DEFAULT_LIMIT_MW) }),
    };
    Discovery {
        vendor: Vendor::Simulated,
        driver: "simulated".to_owned(),
        gpus: (0..count).map(gpu).collect(),
        ..Discovery::default()
    }
}

impl Device for SimulatedDevice {
    fn health(&self) -> Health {
        Health::default()
    }

    fn gauges(&self) -> DriverResult<Reading> {
        Ok(Reading { enforced_limit_mw: self.power_limit_mw()?, ..Default::default() })
    }

    fn look(&self) -> Look {
        Look::of(self, || self.gauges())
    }

    fn sample(&self) -> DriverResult<Sample> {
        Ok(Sample::default())
    }

    fn power_limit_mw(&self) -> DriverResult<Option<u32>> {
        Ok(Some(self.limit_mw.load(Ordering::Relaxed)))
    }

    fn default_power_limit_mw(&self) -> DriverResult<Option<u32>> {
        Ok(Some(DEFAULT_LIMIT_MW))
    }

    fn set_power_limit_mw(&self, limit: u32) -> DriverResult<()> {
        self.limit_mw.store(limit, Ordering::Relaxed);
        Ok(())
    }

    fn lock_clock_mhz(&self, _: Option<u32>) -> DriverResult<()> {
        Ok(())
    }
}
