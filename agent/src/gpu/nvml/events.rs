//! Listens for one GPU's Xids, on a thread of its own since the call blocks.

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper::{Device, Nvml};
use parking_lot::Mutex;

use std::sync::{Arc, Weak};
use std::time::Duration;

const WAIT: Duration = Duration::from_secs(5);
/// NVML's code for an Xid that it doesn't know.
const UNKNOWN_XID: u64 = 999;

/// It only says that the driver's advice for the GPU has changed.
const NEW_ADVICE: u64 = 154;

/// NVIDIA's catalogue says to ignore these. 45 is the clean-up after an application was killed.
const TO_BE_IGNORED: &[u64] =
    &[14, 37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161];
/// For these it says to restart the application.
const OF_APPLICATIONS: &[u64] = &[
    8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 94, 96, 97,
    98, 99, 100, 101, 102, 103, 104, 105, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135, 139,
];

fn needs_no_recovery(device: &Device<'_>) -> bool {
    let fields = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]).unwrap_or_default();
    let action = fields.into_iter().flatten().find_map(|field| field.value.ok());
    matches!(action, Some(SampleValue::U32(0) | SampleValue::U64(0)))
}

/// As in `Health::last_xid`. The thread ends when this is dropped.
pub(super) type LastXid = Mutex<Option<(u64, u64)>>;

pub(super) fn listen(nvml: Arc<Nvml>, index: u32) -> Arc<LastXid> {
    let last = Arc::default();
    let listener = Arc::downgrade(&last);
    let _ = std::thread::Builder::new().name(format!("xids-{index}")).spawn(move || {
        while let Err(error) = receive(&nvml, index, &listener)
            && !matches!(error, NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_))
            && listener.strong_count() > 0
        {
            std::thread::sleep(WAIT);
        }
    });
    last
}

fn receive(nvml: &Nvml, index: u32, listener: &Weak<LastXid>) -> Result<(), NvmlError> {
    let device = nvml.device_by_index(index)?;
    let uuid = device.uuid()?;
    let registered = device.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?);
    let events = registered.map_err(|failure| failure.error)?;
    while listener.strong_count() > 0 {
        let event = match events.wait(WAIT.as_millis() as u32) {
            Err(NvmlError::Timeout) => continue,
            event => event?,
        };
        let xid = match event.event_data {
            // A GPU that has just been lost can't give its UUID any more.
            _ if event.device.uuid().is_ok_and(|other| other != uuid) => continue,
            Some(XidError::Value(NEW_ADVICE)) if needs_no_recovery(&device) => continue,
            Some(XidError::Value(xid)) if TO_BE_IGNORED.contains(&xid) || OF_APPLICATIONS.contains(&xid) => continue,
            Some(XidError::Value(xid)) => xid,
            Some(XidError::Unknown) => UNKNOWN_XID,
            None => continue,
        };
        if let Some(last) = listener.upgrade() {
            *last.lock() = Some((berth_host::time_since_boot().as_nanos() as u64, xid));
        }
    }
    Ok(())
}
