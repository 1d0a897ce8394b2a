//! What the daemons and the command line all ask of the machine that they run on.

pub mod sys;

use std::fs;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::Path;
use std::time::Duration;
use tempfile::NamedTempFile;

/// This is still the same program after an upgrade has replaced its file.
pub const OWN_BINARY: &str = "/proc/self/exe";

pub fn unix_time_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

/// This clock never jumps, and runs on while the machine is suspended.
pub fn time_since_boot() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap_or_default()
}

/// It changes when the machine restarts, which is the one sure sign that its processes are gone.
pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

pub fn user_name() -> String {
    let uid = nix::unistd::getuid();
    let known = nix::unistd::User::from_uid(uid).ok().flatten().map(|user| user.name);
    known.or_else(|| std::env::var("USER").ok()).unwrap_or_else(|| uid.to_string())
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Gives the address from which this machine would reach `HOST:PORT`, unless that is loopback. It may look up a name.
pub fn address_towards(peer: &str) -> Option<IpAddr> {
    let towards = |peer: SocketAddr| {
        let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // Connecting a UDP socket only looks up the route.
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(peer).ok()?;
        Some(socket.local_addr().ok()?.ip().to_canonical())
    };
    peer.to_socket_addrs().ok()?.find_map(towards).filter(|own| !own.is_loopback())
}

/// Gives 128 random bits as text.
pub fn random_id() -> io::Result<String> {
    let bits = ring::rand::generate::<[u8; 16]>(&ring::rand::SystemRandom::new());
    Ok(hex::encode(bits.map_err(|_| io::Error::other("the system gives no random numbers"))?.expose()))
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn stage(path: &Path, contents: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(directory_of(path))?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Replaces a file in one step with one that only its owner can read, and that outlasts a power cut.
pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    let write = || {
        stage(path, contents)?.persist(path)?;
        fs::File::open(directory_of(path))?.sync_all()
    };
    write().map_err(|error| io::Error::new(error.kind(), format!("can't write {}: {error}", path.display())))
}

/// It is as [`write_private`], but fails with `AlreadyExists` if the file is there.
pub fn create_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    stage(path, contents)?.persist_noclobber(path)?;
    fs::File::open(directory_of(path))?.sync_all()
}
