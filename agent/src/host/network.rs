//! How the other members of a group find this node. Each function may look up a name, and so blocks.

use std::net::{IpAddr, ToSocketAddrs};

pub const LOOPBACK: &str = "127.0.0.1";
/// No network has this address, so the way to it is the default route.
const ELSEWHERE: &str = "192.0.2.1:9";

/// A node that reaches its controller on loopback can't be found there by others.
pub fn own_host(controller: &str) -> String {
    let own = [controller, ELSEWHERE].into_iter().find_map(berth_host::address_towards);
    own.map_or_else(berth_host::host_name, |address| address.to_string())
}

/// Gives the name of this machine's interface that has the host's address.
pub fn interface_of(host: &str) -> Option<String> {
    let wanted = Vec::from_iter((host, 0).to_socket_addrs().ok()?.map(|address| address.ip()));
    let mut interfaces = nix::ifaddrs::getifaddrs().ok()?;
    let has_it = |interface: &nix::ifaddrs::InterfaceAddress| {
        let address = interface.address.as_ref();
        let v4 = address.and_then(|it| Some(IpAddr::from(it.as_sockaddr_in()?.ip())));
        let own = v4.or_else(|| Some(address?.as_sockaddr_in6()?.ip().into()));
        own.is_some_and(|own| wanted.contains(&own))
    };
    interfaces.find(has_it).map(|interface| interface.interface_name)
}
