//! Each feature through each interface, on each kind of deployment, with two callers and with twenty.

use std::process::Command;

use redlock::{Redlock, blocking};
use redlock_harness::{Cluster, Nodes, Sentinels};
use tokio::runtime::Runtime;

use crate::measure::{Runs, SHORT_RUN, Sample, TTL, repeat_for, repeat_on_threads, table};

#[derive(Clone, Copy, Debug)]
enum Feature {
    Lock,
    Read,
    LockAll,
    Permit,
    Fence,
    Handle,
    Status,
}

#[derive(Clone, Copy, Debug)]
enum Interface {
    Async,
    Blocking,
    Command,
}

/// One use of a feature, written once for both APIs. `$wait` follows a request and `$end` any other call.
macro_rules! exercise {
    ($feature:expr, $redlock:expr, $name:expr, [$($wait:tt)*], [$($end:tt)*]) => {{
        let (redlock, name) = ($redlock, $name);
        let lock = || redlock.lock(name, TTL);
        match $feature {
            Feature::Lock => lock()$($wait)*.unwrap().release()$($end)*,
            Feature::Read => redlock.read("shared", TTL)$($wait)*.unwrap().release()$($end)*,
            Feature::LockAll => {
                redlock.lock_all(ten_names(name), TTL)$($wait)*.unwrap().release()$($end)*
            }
            Feature::Permit => {
                redlock.semaphore("pool", 50).acquire(TTL)$($wait)*.unwrap().release()$($end)*
            }
            Feature::Fence => {
                let guard = lock()$($wait)*.unwrap();
                guard.fencing_token()$($end)*.unwrap();
                guard.release()$($end)*
            }
            Feature::Handle => {
                let handle = lock()$($wait)*.unwrap().detach(TTL)$($end)*.unwrap();
                redlock.resume(&handle, TTL)$($wait)*.unwrap().release()$($end)*
            }
            Feature::Status => redlock.status(name)$($end)*.map(drop),
        }
        .unwrap()
    }};
}

fn ten_names(name: &str) -> Vec<String> {
    (0..10).map(|number| format!("{name}:{number}")).collect()
}

/// One use of a feature through the command. `run` always draws a fencing token.
fn command(feature: Feature, nodes: &str, name: &str) {
    let redlock = |args: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_redlock"));
        let output = command.env("REDLOCK_NODES", nodes).args(args).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let run = |args: &[&str]| redlock(&[&["run"], args, &["--", "true"]].concat());
    match feature {
        Feature::Lock => run(&[name]),
        Feature::Read => run(&["--shared", "shared"]),
        Feature::LockAll => run(&Vec::from_iter(ten_names(name).iter().map(String::as_str))),
        Feature::Permit | Feature::Fence => {
            unreachable!("the command has no {feature:?} of its own")
        }
        Feature::Handle => redlock(&["release", &redlock(&["acquire", "--ttl", "10s", name])]),
        Feature::Status => redlock(&["status", name]),
    };
}

/// A deployment, and a client of each API.
struct Clients {
    nodes: String,
    asynchronous: Redlock,
    blocking: blocking::Redlock,
}

impl Clients {
    fn new(runtime: &Runtime, nodes: String) -> Self {
        let (asynchronous, blocking) = (Redlock::new([&nodes]), blocking::Redlock::new([&nodes]));
        let (asynchronous, blocking) = (asynchronous.unwrap(), blocking.unwrap());
        runtime.block_on(asynchronous.ready()).unwrap();
        blocking.ready().unwrap();
        Self { nodes, asynchronous, blocking }
    }

    fn run(&self, runtime: &Runtime, how: (Interface, Feature), callers: usize) -> Sample {
        let ((interface, feature), redlock) = (how, self.asynchronous.clone());
        let step = move |name: String| {
            let redlock = redlock.clone();
            async move { exercise!(feature, &redlock, name.as_str(), [.await], [.await]) }
        };
        match interface {
            Interface::Async => runtime.block_on(repeat_for(SHORT_RUN, callers, step)),
            Interface::Blocking => repeat_on_threads(SHORT_RUN, callers, |name| {
                exercise!(feature, &self.blocking, name, [.wait()], []);
            }),
            Interface::Command => {
                repeat_on_threads(SHORT_RUN, callers, |name| command(feature, &self.nodes, name))
            }
        }
    }
}

pub fn run() {
    use Feature::*;
    let (plain, group, cluster) = (Nodes::start(3), Sentinels::start(), Cluster::start(3, 1));
    let runtime = Runtime::new().unwrap();
    let deployments = [plain.urls().join(","), group.url(), cluster.url()];
    let deployments = deployments.map(|nodes| Clients::new(&runtime, nodes));
    table("interface | feature | three nodes: 2 callers | 20 | Sentinel: 2 | 20 | Cluster: 2 | 20");
    for interface in [Interface::Async, Interface::Blocking, Interface::Command] {
        for feature in [Lock, Read, LockAll, Permit, Fence, Handle, Status] {
            if matches!((interface, feature), (Interface::Command, Permit | Fence)) {
                continue;
            }
            let mut cells = <[Runs; 6]>::default();
            for _ in 0..3 {
                for (cell, runs) in cells.iter_mut().enumerate() {
                    let (clients, callers) = (&deployments[cell / 2], [2, 20][cell % 2]);
                    runs.0.push(clients.run(&runtime, (interface, feature), callers));
                }
            }
            let cells = cells.map(|runs| runs.rates()).join(" | ");
            println!("| {interface:?} | {feature:?} | {cells} |");
        }
    }
}
