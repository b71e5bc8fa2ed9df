//! Failovers and resharding, one at a time, under a Sentinel group or a Cluster.

use std::thread::sleep;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use redlock::Error;
use redlock::blocking::Redlock;
use redlock_harness::{Cluster, PATIENCE, Sentinels, Server};

use super::clients::{CLIENTS, Client};
use super::faults::Kind;
use super::log::Log;
use super::run::Run;
use crate::history::{Target, What};

/// The slots of a Cluster that vote.
const SLOTS: [u16; 3] = [2730, 8192, 13653];
const LONG: Duration = Duration::from_secs(600);

/// Something that happens to a node's primary.
type Change<T> = (&'static str, fn(&T, usize, &mut StdRng));

/// Servers that find their own primaries.
pub trait Topology: Sized + 'static {
    const CHANGES: &[Change<Self>];
    fn url(&self) -> String;
}

impl Topology for Sentinels {
    const CHANGES: &[Change<Self>] = &[
        ("planned failover", |group, _, _| {
            group.fail_over();
            // Time in which both servers take writes.
            sleep(Duration::from_secs(3));
            group.settle();
        }),
        ("primary killed", |group, _, _| {
            let old = group.primary();
            old.kill();
            until_replaced(group, old);
            old.restart();
            group.settle();
        }),
        ("primary frozen", |group, _, _| {
            let old = group.primary();
            old.freeze();
            until_replaced(group, old);
            old.thaw();
            group.settle();
        }),
        ("Sentinel frozen", |group, _, rng| {
            freeze(&group.sentinels()[rng.random_range(0..3)], Duration::from_millis(1_200));
        }),
    ];

    fn url(&self) -> String {
        self.url()
    }
}

impl Topology for Cluster {
    const CHANGES: &[Change<Self>] = &[
        ("planned failover", |cluster, node, _| cluster.fail_over(SLOTS[node])),
        ("primary frozen", |cluster, node, _| {
            // Long enough for its replica to be elected.
            freeze(cluster.owner(SLOTS[node]), Duration::from_secs(4));
            cluster.settle();
        }),
        ("migration", |cluster, node, rng| {
            cluster.migrate(SLOTS[node], other_primary(cluster, node, rng));
        }),
        ("atomic migration, if any", |cluster, node, rng| {
            let target = other_primary(cluster, node, rng);
            if !cluster.migrate_atomically(SLOTS[node], target) {
                cluster.migrate(SLOTS[node], target);
            }
        }),
    ];

    fn url(&self) -> String {
        self.url()
    }
}

fn freeze(server: &Server, time: Duration) {
    server.freeze();
    sleep(time);
    server.thaw();
}

/// A primary that does not have the slot of `node`. The slot after each of ours never moves.
fn other_primary<'a>(cluster: &'a Cluster, node: usize, rng: &mut StdRng) -> &'a Server {
    let mut others = SLOTS.map(|slot| cluster.owner(slot + 1)).to_vec();
    others.retain(|other| other.port() != cluster.owner(SLOTS[node]).port());
    others[rng.random_range(0..others.len())]
}

/// Makes every change at least once, and goes on for the run's duration. A lease of the run's own
/// must outlast them all.
pub fn inflict<T: Topology>(run: Run, servers: &T, clients: &mut [Client], log: &Log) {
    if let Err(error) = under_a_lease(run, servers, clients, log) {
        log.note(What::Unexpected(format!("the long lease: {error}")));
    }
}

fn under_a_lease<T: Topology>(
    run: Run,
    servers: &T,
    clients: &mut [Client],
    log: &Log,
) -> redlock::Result<()> {
    let patient = || redlock::Redlock::builder().outage_timeout(PATIENCE);
    let client = || Redlock::with_builder(patient(), [servers.url()]);
    let (holder, rival) = (client()?, client()?);
    let kept = holder.lock("kept", LONG).fixed().wait()?;
    // Until the clients know of each other, one that is frozen could be missed.
    sleep(Duration::from_secs(2));
    let (mut rng, mut id) = (StdRng::seed_from_u64(run.seed), 0);
    let end = log.now() + run.duration;
    while log.now() < end {
        let mut changes = T::CHANGES.to_vec();
        changes.shuffle(&mut rng);
        for (kind, change) in changes {
            let (node, client) = (rng.random_range(0..run.nodes), rng.random_range(0..CLIENTS));
            let frozen = Kind::FreezeClient.name();
            log.note(What::Fault { id, kind: kind.into(), on: Target::Node(node) });
            log.note(What::Fault { id: id + 1, kind: frozen.into(), on: Target::Client(client) });
            clients[client].strike(Kind::FreezeClient);
            change(servers, node, &mut rng);
            clients[client].heal();
            log.note(What::Healed(id + 1));

            rival.lock("free", Duration::from_secs(2)).wait()?.release()?;
            log.note(What::Healed(id));
            match rival.try_lock("kept", LONG).wait() {
                Ok(_) => log.note(What::Unexpected(format!("{kind}: a held lock was granted"))),
                Err(Error::Held { .. } | Error::NoQuorum { .. }) => {}
                Err(error) => return Err(error),
            }
            id += 2;
            sleep(Duration::from_millis(rng.random_range(300..1_000)));
        }
    }
    log.wait(PATIENCE, || holder.health().all_vote());
    kept.extend(LONG)?;
    kept.release()
}

fn until_replaced(group: &Sentinels, old: &Server) {
    while group.primary().port() == old.port() {
        sleep(Duration::from_millis(20));
    }
}
