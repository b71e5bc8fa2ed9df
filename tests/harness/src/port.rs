//! Loopback ports that stay reserved while nothing listens on them.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};

// Below every system's ephemeral range, so no outgoing connection takes one. The Cluster bus, at
// 10,000 above a server's port, is clear of both ranges too.
const FIRST: u16 = 10_000;
const COUNT: u16 = 10_000;

/// A free TCP port on 127.0.0.1 that no harness, in any process, hands out until this is dropped.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    // The UDP port of the same number is the reservation: a machine-wide lock that ends with us.
    _claim: UdpSocket,
}

impl Port {
    /// Reserves a port. Connections to it are refused until something listens there.
    pub fn reserve() -> Self {
        let start = RandomState::new().hash_one(()) as u16 % COUNT;
        (0..COUNT)
            .find_map(|step| Self::claim(FIRST + (start + step) % COUNT))
            .expect("no free loopback port")
    }

    fn claim(number: u16) -> Option<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let _claim = UdpSocket::bind(address).ok()?;
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None).ok()?;
        probe.set_reuse_address(true).ok()?;
        probe.bind(&address.into()).ok()?;
        Some(Self { address, _claim })
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.address.port()
    }

    /// `127.0.0.1:<port>`.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// `redis://127.0.0.1:<port>`.
    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}
