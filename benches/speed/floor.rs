//! The limit that the nodes and the kernel set: pipelined `SET NX PX` and an unchecked `DEL`, on
//! blocking sockets, with replies counted and not parsed. It is no lock, only a yardstick.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use redlock_harness::Nodes;

use crate::measure::{RUN, TTL};

/// Cycles a second, with `depth` keys in each round trip.
pub fn rate(nodes: &Nodes, depth: usize) -> f64 {
    let connect = |port| TcpStream::connect(("127.0.0.1", port)).unwrap();
    let mut sockets: Vec<TcpStream> = nodes.iter().map(|node| connect(node.port())).collect();
    sockets.iter().for_each(|socket| socket.set_nodelay(true).unwrap());
    let (mut set, mut del) = (redis::pipe(), redis::pipe());
    for key in (0..depth).map(|key| format!("bench:floor:{key}")) {
        set.cmd("SET")
            .arg(&key)
            .arg("0123456789abcdef0123")
            .arg("NX")
            .arg("PX")
            .arg(TTL.as_millis() as u64);
        del.cmd("DEL").arg(&key);
    }
    let phases = [(set.get_packed_pipeline(), "+OK\r\n"), (del.get_packed_pipeline(), ":1\r\n")];
    let mut replies = vec![0; 5 * depth];
    let (began, mut cycles) = (Instant::now(), 0);
    while began.elapsed() < RUN {
        for (request, reply) in &phases {
            sockets.iter_mut().for_each(|socket| socket.write_all(request).unwrap());
            for socket in &mut sockets {
                socket.read_exact(&mut replies[..depth * reply.len()]).unwrap();
                assert!(replies.starts_with(reply.as_bytes()));
            }
        }
        cycles += depth;
    }
    cycles as f64 / began.elapsed().as_secs_f64()
}
