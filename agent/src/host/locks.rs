//! Machine-wide claims on GPUs and ports, between agents that know nothing of each other.
//!
//! A claim is a shared lock on one byte of a directory that everyone can open. That needs no file to be created, so
//! it works between users, and it ends with the last process that holds it.

use berth_host::sys;
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use tokio::net::TcpSocket;

/// Below the ephemeral range, and below the fixed ports of PyTorch and vLLM (29500 and up).
const PORTS: std::ops::Range<u32> = 20_000..29_000;

pub struct Locks(File);

/// Ports are their own offsets, and GPUs lie far above them.
pub fn gpu_offset(uuid: &str) -> i64 {
    let hash = berth_client::fingerprint(uuid.as_bytes());
    hash[..6].iter().fold(1, |offset, byte| offset << 8 | i64::from(*byte))
}

/// Held for as long as a shared cluster's agent offers the GPU.
pub fn offer_offset(uuid: &str) -> i64 {
    gpu_offset(&format!("{uuid} offered"))
}

impl Locks {
    pub fn open(directory: &Path) -> io::Result<Locks> {
        let file = File::open(directory)?;
        sys::is_locked(&file, 0)?;
        Ok(Locks(file))
    }

    /// Joins claims that are this allocation's already.
    pub fn share(&self, offsets: &[i64]) -> io::Result<()> {
        offsets.iter().try_for_each(|offset| sys::set_shared_lock(&self.0, *offset, true))
    }

    pub fn is_claimed_by_another(&self, offset: i64) -> bool {
        sys::is_locked(&self.0, offset).unwrap_or(true)
    }

    /// Locks first and looks second, so of two who try at once, at most one succeeds.
    pub fn claim(&self, offset: i64) -> bool {
        let claimed = sys::set_shared_lock(&self.0, offset, true).is_ok() && !self.is_claimed_by_another(offset);
        if !claimed {
            let _ = sys::set_shared_lock(&self.0, offset, false);
        }
        claimed
    }

    /// They are consecutive, since some servers take the next few too. Ports go round, so that a closing socket has
    /// time to go.
    pub fn claim_ports(&self, count: usize) -> Option<Vec<u16>> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let offset = std::process::id().wrapping_mul(997);
        for _ in PORTS {
            let first =
                PORTS.start + offset.wrapping_add(NEXT.fetch_add(count as u32, Ordering::Relaxed)) % PORTS.len() as u32;
            let wanted = (first..PORTS.end).take(count).map(|port| port as u16);
            let claimed = Vec::from_iter(wanted.take_while(|port| self.claim((*port).into())));
            if claimed.len() == count && claimed.iter().copied().all(is_unbound) {
                return Some(claimed);
            }
            for port in claimed {
                let _ = sys::set_shared_lock(&self.0, port.into(), false);
            }
        }
        None
    }
}

/// Binds without listening, so that the probe can't keep the job from binding, even through a copy in a forked child.
fn is_unbound(port: u16) -> bool {
    let is_taken = |address: IpAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let bound =
            socket.and_then(|socket| socket.set_reuseaddr(true).and_then(|()| socket.bind((address, port).into())));
        bound.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
    };
    !is_taken(Ipv4Addr::UNSPECIFIED.into()) && !is_taken(Ipv6Addr::UNSPECIFIED.into())
}

/// A process that is being spawned holds a copy of the descriptor for a moment, so closing it isn't enough.
impl Drop for Locks {
    fn drop(&mut self) {
        let _ = sys::unlock_all(&self.0);
    }
}
