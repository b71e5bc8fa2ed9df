//! What a Sentinel or a server of a Cluster believes, and the answers that follow from it.

use super::keyspace::Keyspace;
use super::resp::Reply;

/// The slots that vote in a Cluster, and the hash tags of their keys.
pub const SLOTS: [(u16, &str); 3] =
    [(2730, "{redlock12021}"), (8192, "{redlock11636}"), (13653, "{redlock13790}")];

const HOST: &str = "host";

/// One server's picture of the others. A port stands for a server, and is also its id.
#[derive(Debug, Clone)]
pub struct Topology {
    /// Whether it is a Sentinel, or else in a Cluster.
    pub is_sentinel: bool,
    /// Its own port.
    pub port: u16,
    /// All the Sentinels, or the Cluster's primaries.
    pub peers: Vec<u16>,
    /// The primary of each of [`SLOTS`], or of the one group.
    pub owners: Vec<u16>,
    /// Whether it is giving each of [`SLOTS`] away, key by key.
    pub migrating: [bool; 3],
    /// Its `cluster_my_epoch`.
    pub epoch: u64,
}

impl Topology {
    /// What `HELLO` gives as the mode.
    pub(super) fn mode(&self) -> &'static str {
        if self.is_sentinel { "sentinel" } else { "cluster" }
    }

    /// The reply, if the command is about the topology or is not for this server.
    pub(super) fn answer(&self, words: &[&[u8]], data: &Keyspace) -> Option<Reply> {
        let text = |port: u16| Reply::bulk(port.to_string());
        let others = self.peers.iter().filter(|&&port| port != self.port);
        let sentinel = |&port| {
            Reply::Map(vec![("runid", text(port)), ("ip", Reply::bulk(HOST)), ("port", text(port))])
        };
        // The client reads only who the primaries are, so the ranges are left empty.
        let range = |&port: &u16| {
            let primary = vec![Reply::bulk(HOST), Reply::Integer(port.into()), text(port)];
            Reply::Array(vec![Reply::Integer(0), Reply::Integer(0), Reply::Array(primary)])
        };
        Some(match words {
            [b"SENTINEL" | b"CLUSTER", b"MYID"] => text(self.port),
            [b"SENTINEL", b"SENTINELS", _] => Reply::Array(others.map(sentinel).collect()),
            [b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", _] => {
                Reply::Array(vec![Reply::bulk(HOST), text(self.owners[0])])
            }
            [b"CLUSTER", b"SLOTS"] => Reply::Array(self.peers.iter().map(range).collect()),
            [b"CLUSTER", b"INFO"] => Reply::bulk(format!("cluster_my_epoch:{}\r\n", self.epoch)),
            [b"EVAL" | b"EVALSHA", _, count, rest @ ..] => {
                let count: usize = str::from_utf8(count).ok()?.parse().ok()?;
                assert!(count > 0, "a script for a Cluster must name a key");
                return self.redirect(&rest[..count], data);
            }
            [b"MGET" | b"EXISTS", keys @ ..] => return self.redirect(keys, data),
            [b"GET" | b"SET" | b"ZRANGE", key, ..] => return self.redirect(&[key], data),
            _ => return None,
        })
    }

    fn redirect(&self, keys: &[&[u8]], data: &Keyspace) -> Option<Reply> {
        let has_all =
            |(_, tag): &(u16, &str)| keys.iter().all(|key| key.starts_with(tag.as_bytes()));
        let index =
            SLOTS.iter().position(has_all).expect("a command's keys are in one of our slots");
        let (slot, owner) = (SLOTS[index].0, self.owners[index]);
        let present = keys.iter().filter(|key| data.get(key).is_some()).count();
        if owner != self.port {
            Some(Reply::error(format!("MOVED {slot} {HOST}:{owner}")))
        } else if !self.migrating[index] || present == keys.len() {
            None
        } else if present == 0 {
            Some(Reply::error(format!("ASK {slot} {HOST}:0")))
        } else {
            Some(Reply::error("TRYAGAIN Multiple keys request during rehashing of slot"))
        }
    }
}
