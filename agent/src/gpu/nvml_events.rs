//! Listens for one GPU's Xids, on a thread of its own since the call blocks.

use super::health::is_hardware_xid;
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

const WAIT: Duration = Duration::from_secs(5);
/// NVML's code for an Xid that it doesn't know.
const UNKNOWN_XID: u64 = 999;

static EVENTS: AtomicU64 = AtomicU64::new(1);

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
    let registered =
        nvml.device_by_index(index)?.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?);
    let events = registered.map_err(|failure| failure.error)?;
    while listener.strong_count() > 0 {
        let xid = match events.wait(WAIT.as_millis() as u32).map(|event| event.event_data) {
            Ok(Some(XidError::Value(xid))) => xid,
            Ok(Some(XidError::Unknown)) => UNKNOWN_XID,
            Ok(None) | Err(NvmlError::Timeout) => continue,
            Err(error) => return Err(error),
        };
        if is_hardware_xid(xid)
            && let Some(last) = listener.upgrade()
        {
            *last.lock() = Some((EVENTS.fetch_add(1, Ordering::Relaxed), xid));
        }
    }
    Ok(())
}
