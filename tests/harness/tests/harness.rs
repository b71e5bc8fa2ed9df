//! The harness does to a server what it says it does.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use redlock_harness::{Direction, Nodes, PATIENCE, Process, Server, eventually_blocking};

struct Client(TcpStream);

impl Client {
    fn connect(port: u16) -> Self {
        Self(TcpStream::connect(("127.0.0.1", port)).unwrap())
    }

    fn set(&mut self, key: &str) -> &mut Self {
        // On a broken connection this may fail, and then so does the reply.
        let _ = self.0.write_all(format!("SET {key} 1\r\n").as_bytes());
        self
    }

    fn hears_within(&mut self, patience: Duration) -> bool {
        self.0.set_read_timeout(Some(patience)).unwrap();
        self.0.read_exact(&mut [0; b"+OK\r\n".len()]).is_ok()
    }
}

const A_MOMENT: Duration = Duration::from_millis(50);

#[test]
fn a_restart_has_the_data_of_its_snapshot_or_none() {
    let server = Server::start();
    server.run::<()>(&["SET", "old", "1"]);
    let snapshot = server.snapshot();
    server.run::<()>(&["SET", "new", "1"]);
    server.kill();
    assert!(server.connect().is_err());
    server.restart_from(&snapshot);
    assert_eq!(server.keys("*"), ["old"]);
    server.restart();
    assert!(server.keys("*").is_empty());
}

#[test]
fn a_frozen_server_runs_its_commands_when_it_thaws() {
    let server = Server::start();
    let mut connection = Client::connect(server.port());
    server.freeze();
    connection.set("a");
    assert!(!connection.hears_within(A_MOMENT));
    server.thaw();
    eventually_blocking("the key is set", || server.keys("*") == ["a"]);
}

#[test]
fn extra_arguments_make_other_kinds_of_server() {
    let with = |args: &[&str]| Server::builder().args(args).start();
    let info = |server: Server| server.run::<String>(&["INFO", "server"]);
    assert!(info(with(&["--sentinel"])).contains("_mode:sentinel"));
    assert!(info(with(&["--cluster-enabled", "yes"])).contains("_mode:cluster"));
    let local = with(&["--unixsocket", "redis.sock"]);
    assert!(local.dir().join("redis.sock").exists());
    let secured = Server::builder().args(["--requirepass", "secret"]);
    assert!(secured.clone().start().try_run::<()>(&["PING"]).is_err());
    secured.login("default", "secret").start().flush();
}

#[test]
fn a_cut_holds_up_one_direction_until_it_heals() {
    let server = Server::start();
    let proxy = server.proxy();
    let mut connection = Client::connect(proxy.port());
    proxy.cut(Direction::Requests);
    connection.set("a");
    assert!(!connection.hears_within(A_MOMENT));
    assert!(server.keys("*").is_empty());
    proxy.cut(Direction::Replies);
    eventually_blocking("the request arrives", || server.keys("*") == ["a"]);
    assert!(!connection.hears_within(A_MOMENT));
    proxy.heal();
    assert!(connection.hears_within(PATIENCE));
}

#[test]
fn retargeting_breaks_connections_and_leads_to_the_other_server() {
    let nodes = Nodes::start(2);
    let proxy = nodes[0].proxy();
    let mut connection = Client::connect(proxy.port());
    assert!(connection.set("a").hears_within(PATIENCE));
    proxy.retarget(nodes[1].port());
    assert!(!connection.set("lost").hears_within(PATIENCE));
    assert!(Client::connect(proxy.port()).set("b").hears_within(PATIENCE));
    assert_eq!(nodes[0].keys("*"), ["a"]);
    assert_eq!(nodes[1].keys("*"), ["b"]);
}

#[test]
fn a_delay_is_added_to_the_round_trip() {
    let server = Server::start();
    let proxy = server.proxy();
    let mut connection = Client::connect(proxy.port());
    let delay = Duration::from_millis(30);
    proxy.delay(delay);
    let start = Instant::now();
    assert!(connection.set("a").hears_within(PATIENCE));
    assert!(start.elapsed() >= delay);
}

#[test]
fn a_server_dies_with_its_owner() {
    const OWNER: &str = "HARNESS_TEST_OWNER";
    if std::env::var_os(OWNER).is_some() {
        let server = Server::start();
        server.freeze();
        eprintln!("{}", server.port());
        loop {
            std::thread::park();
        }
    }
    let mut owner = Process::spawn(
        Command::new(std::env::current_exe().unwrap())
            .args(["a_server_dies_with_its_owner", "--nocapture"])
            .env(OWNER, "1")
            .stdout(Stdio::null())
            .stderr(Stdio::piped()),
    );
    let mut lines = BufReader::new(owner.child().stderr.take().unwrap()).lines();
    let port: u16 = lines.next().unwrap().unwrap().parse().unwrap();
    let listening = || TcpStream::connect(("127.0.0.1", port)).is_ok();
    assert!(listening());
    drop(owner);
    eventually_blocking("the server is gone", || !listening());
}
