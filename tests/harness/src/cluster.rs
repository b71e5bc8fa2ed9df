//! A Redis Cluster.

use std::ops::Range;

use crate::{Nodes, Server, ServerBuilder, eventually_blocking};

const SLOTS: usize = 16_384;

/// Servers that share the hash slots evenly, and their replicas. A shard fails over by itself a few
/// seconds after its primary has gone, and the others keep serving meanwhile.
#[derive(Debug)]
pub struct Cluster {
    servers: Nodes,
}

impl Cluster {
    /// Starts `shards` primaries with `replicas` replicas each.
    pub fn start(shards: usize, replicas: usize) -> Self {
        Self::start_with(Server::builder(), shards, replicas, 0)
    }

    /// The same from `settings`, and with `empty` more primaries that have no slots.
    pub fn start_with(
        settings: ServerBuilder,
        shards: usize,
        replicas: usize,
        empty: usize,
    ) -> Self {
        let settings = settings
            .args(["--cluster-enabled", "yes", "--cluster-node-timeout", "1500"])
            .args(["--cluster-require-full-coverage", "no", "--repl-diskless-sync-delay", "0"])
            .args(["--cluster-allow-replica-migration", "no"])
            .args(["--cluster-replica-validity-factor", "0"]);
        let servers = settings.start_many(shards * (1 + replicas) + empty);
        for (index, server) in servers.iter().enumerate() {
            server.run::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            if index < shards {
                add_slots(server, SLOTS * index / shards..SLOTS * (index + 1) / shards);
            }
        }
        // Meeting each other directly saves waiting for gossip.
        for (index, server) in servers.iter().enumerate() {
            for other in &servers[..index] {
                server.run::<()>(&["CLUSTER", "MEET", "127.0.0.1", &other.port().to_string()]);
            }
        }
        for (index, replica) in servers[shards..][..shards * replicas].iter().enumerate() {
            replicate(replica, &servers[index % shards]);
        }
        let cluster = Self { servers };
        cluster.settle();
        cluster
    }

    /// `redis+cluster://127.0.0.1:<port>`, with the first server as the only seed.
    pub fn url(&self) -> String {
        format!("redis+cluster://127.0.0.1:{}", self.servers[0].port())
    }

    /// The first primaries, then their replicas in the same order, then the empty primaries.
    pub fn servers(&self) -> &[Server] {
        &self.servers
    }

    /// The running primary that has `slot`, once there is exactly one.
    pub fn owner(&self, slot: u16) -> &Server {
        let mut owners = Vec::new();
        eventually_blocking("the slot has one owner", || {
            owners = self.running().filter(|server| slots(server).contains(&slot)).collect();
            owners.len() == 1
        });
        owners[0]
    }

    /// A running replica of `primary`.
    fn replica_of(&self, primary: &Server) -> &Server {
        let id = id(primary);
        self.running().find(|server| own_line(server)[3] == id).expect("it has no replica")
    }

    /// Has the shard of `slot` change its primary, as an operator would.
    pub fn fail_over(&self, slot: u16) {
        let replica = self.replica_of(self.owner(slot));
        eventually_blocking("the replica takes over", || {
            // A request that comes before the replica is known to all gets no votes.
            let _ = replica.try_run::<()>(&["CLUSTER", "FAILOVER"]);
            (0..100).any(|_| {
                std::thread::sleep(std::time::Duration::from_millis(20));
                slots(replica).contains(&slot)
            })
        });
        self.settle();
    }

    /// Moves `slot` to `target`, key by key.
    pub fn migrate(&self, slot: u16, target: &Server) {
        self.begin_migration(slot, target).finish();
    }

    /// Opens the migration of `slot` to `target`, and moves no key yet.
    pub fn begin_migration<'a>(&'a self, slot: u16, target: &'a Server) -> Migration<'a> {
        let (source, slot) = (self.owner(slot), slot.to_string());
        target.run::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(source)]);
        source.run::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(target)]);
        Migration { cluster: self, slot, source, target }
    }

    /// Moves `slot` to `target` in one step, and says whether the servers can: Redis 8.4 and
    /// Valkey 9 do.
    pub fn migrate_atomically(&self, slot: u16, target: &Server) -> bool {
        let (source, text, id) = (self.owner(slot), &*slot.to_string(), &*id(target));
        let valkey = ["CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", text, text, "NODE", id];
        let redis = ["CLUSTER", "MIGRATION", "IMPORT", text, text];
        let begun =
            [(source, &valkey[..]), (target, &redis[..])].iter().any(|(server, command)| {
                match server.try_run::<()>(command) {
                    Err(error) if error.to_string().to_lowercase().contains("unknown sub") => false,
                    result => result.map(|()| true).expect("the migration was refused"),
                }
            });
        if begun {
            eventually_blocking("the slot has moved", || slots(target).contains(&slot));
            self.settle();
        }
        begun
    }

    /// Waits until the running servers serve and agree, and every replica has its primary's data.
    pub fn settle(&self) {
        eventually_blocking("the Cluster has settled", || {
            let mut layouts = self.running().map(layout);
            let first = layouts.next();
            layouts.all(|other| Some(other) == first) && self.running().all(is_ready)
        });
    }

    fn running(&self) -> impl Iterator<Item = &Server> {
        self.servers.iter().filter(|server| server.pid().is_some())
    }
}

/// A slot on its way from one primary to another.
#[derive(Debug)]
pub struct Migration<'a> {
    cluster: &'a Cluster,
    slot: String,
    source: &'a Server,
    target: &'a Server,
}

impl Migration<'_> {
    /// Moves one key.
    pub fn move_key(&self, key: &str) {
        let port = self.target.port().to_string();
        self.source.run(&["MIGRATE", "127.0.0.1", &port, key, "0", "5000", "REPLACE"])
    }

    /// Moves the remaining keys, and gives the target the slot.
    pub fn finish(self) {
        let next = ["CLUSTER", "GETKEYSINSLOT", &self.slot, "1"];
        while let Some(key) = self.source.run::<Vec<String>>(&next).pop() {
            self.move_key(&key);
        }
        let assign = ["CLUSTER", "SETSLOT", &self.slot, "NODE", &id(self.target)];
        self.target.run::<()>(&assign);
        // A source that has already heard of losing its last slot may have become a replica.
        let _ = self.source.try_run::<()>(&assign);
        self.cluster.settle();
    }

    /// Gives up, which loses the keys that have moved.
    pub fn abort(self) {
        for server in [self.target, self.source] {
            server.run::<()>(&["CLUSTER", "SETSLOT", &self.slot, "STABLE"]);
        }
    }
}

fn add_slots(server: &Server, slots: Range<usize>) {
    let slots: Vec<String> = slots.map(|slot| slot.to_string()).collect();
    let command = ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(String::as_str));
    server.run(&command.collect::<Vec<_>>())
}

fn replicate(replica: &Server, primary: &Server) {
    let command = ["CLUSTER", "REPLICATE", &id(primary)];
    eventually_blocking("the replica knows its primary", || {
        replica.try_run::<()>(&command).is_ok()
    });
}

fn id(server: &Server) -> String {
    server.run(&["CLUSTER", "MYID"])
}

/// The fields of each line of `CLUSTER NODES`.
fn lines(server: &Server) -> Vec<Vec<String>> {
    let text: String = server.run(&["CLUSTER", "NODES"]);
    text.lines().map(|line| line.split(' ').map(str::to_owned).collect()).collect()
}

fn own_line(server: &Server) -> Vec<String> {
    let own = lines(server).into_iter().find(|line| line[2].contains("myself"));
    own.expect("a server lists itself")
}

/// The slots that a server takes for its own.
fn slots(server: &Server) -> Vec<u16> {
    let range = |text: &String| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    own_line(server)[8..].iter().filter_map(range).flatten().collect()
}

/// Each server's id, primary and slots, as one of them sees it.
fn layout(server: &Server) -> Vec<String> {
    let entry = |line: Vec<String>| {
        let slots = line[8..].iter().filter(|slots| !slots.starts_with('['));
        format!("{} {} {:?}", line[0], line[3], slots.collect::<Vec<_>>())
    };
    let mut layout: Vec<String> = lines(server).into_iter().map(entry).collect();
    layout.sort();
    layout
}

fn is_ready(server: &Server) -> bool {
    server.run::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
        && !server.run::<String>(&["INFO", "replication"]).contains("master_link_status:down")
}
