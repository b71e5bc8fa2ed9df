//! Reaching a node in spite of its name and its network, and the cause given when that fails.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use redlock::{Error, Problem, Redlock};
use redlock_harness::{Nodes, Port, Server, eventually_blocking};

use crate::support::*;

/// Why a first call on the one node at `url` fails.
async fn cause(url: String) -> Problem {
    problems(&Redlock::new([url]).unwrap().try_lock("r", HOUR).await).remove(0)
}

#[tokio::test]
async fn a_round_trip_beyond_the_node_timeout_is_named() {
    let nodes = Nodes::start(1);
    let links = Links::to(&nodes);
    links.delay(ms(700));
    let problem = cause(links[0].url()).await;
    assert!(matches!(problem, Problem::Distant(round_trip) if round_trip >= ms(700)), "{problem}");
    assert_mentions(&problem.to_string(), &["round trip", "node timeout"]);
}

#[tokio::test]
async fn redis_6_0_is_named_though_it_takes_hello() {
    let port = Port::reserve();
    let listener = TcpListener::bind(port.address()).unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            for _ in lines.filter(|line| line == "HELLO") {
                (&stream).write_all(b"%1\r\n+version\r\n+6.0.14\r\n").unwrap();
            }
        }
    });
    assert_eq!(cause(port.url()).await, Problem::Outdated("6.0.14".into()));
}

#[tokio::test]
async fn a_proxy_that_hangs_up_on_hello_is_named() {
    // Like Twemproxy, it answers PING and closes the connection at a command that it does not know.
    let port = Port::reserve();
    let listener = TcpListener::bind(port.address()).unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            for _ in lines.take_while(|line| line != "HELLO").filter(|line| line == "PING") {
                (&stream).write_all(b"+PONG\r\n").unwrap();
            }
        }
    });
    assert_eq!(cause(port.url()).await, Problem::NoHello);
    let old = Server::builder().args(["--rename-command", "HELLO", ""]).start();
    assert_eq!(cause(old.url()).await, Problem::NoHello);
}

#[tokio::test]
async fn a_server_that_is_loading_or_runs_a_long_script_is_named() {
    let args = ["--lua-time-limit", "10", "--key-load-delay", "2000", "--rdbcompression", "no"];
    let busy = Server::builder().args(args).start();
    // Early releases of Redis 6.2 lack this setting, and answer only once they have loaded 2 MB.
    let often = ["--loading-process-events-interval-bytes", "1024"];
    let has_it = !busy.run::<Vec<String>>(&["CONFIG", "GET", &often[0][2..]]).is_empty();
    let loading = Server::builder().args(args).args(often.iter().filter(|_| has_it)).start();
    fill(&loading, 10_000);
    let endless = redis::cmd("EVAL").arg("while true do end").arg(0).get_packed_command();
    let states = [(&busy, "BUSY"), (&loading, "LOADING")];
    let enter = |&(server, code): &(&Server, &str)| {
        let mut connection = server.connect().unwrap();
        if code == "BUSY" {
            connection.send_packed_command(&endless).unwrap();
        } else {
            server.begin_restart_from(&server.snapshot());
        }
        let refuses = || server.try_run::<()>(&["GET", "a"]).is_err_and(|e| e.code() == Some(code));
        eventually_blocking("it refuses commands", refuses);
        connection
    };
    let _connections: Vec<_> = states[..1 + usize::from(has_it)].iter().map(enter).collect();
    let is_loading = async { !has_it || cause(loading.url()).await == Problem::Loading };
    assert_eq!(tokio::join!(cause(busy.url()), is_loading), (Problem::Busy, true));
}

/// The names here are known only to [`Network`], and lead to the test's own servers.
#[cfg(feature = "simulation")]
mod names {
    use std::io;
    use std::sync::Arc;
    use std::time::{Duration, Instant};

    use futures::FutureExt;
    use futures::future::{BoxFuture, pending};
    use parking_lot::Mutex;
    use redis::ConnectionAddr;
    use redlock::environment::{Environment, Stream};
    use redlock_harness::Direction;
    use tokio::net::TcpStream;
    use tokio::runtime::Handle;

    use super::*;

    struct Network {
        began: Instant,
        /// How long the machine has been suspended.
        slept: Mutex<Duration>,
        /// Where the address `live` leads. Any other drops packets.
        port: Mutex<u16>,
    }

    impl Environment for Network {
        fn now(&self) -> Duration {
            self.began.elapsed() + *self.slept.lock()
        }

        fn random(&self) -> u128 {
            rand::random()
        }

        fn resolve(&self, host: &str) -> BoxFuture<'static, io::Result<Vec<String>>> {
            let (delay, addresses): (_, &[&str]) = match host {
                "quick" => (ms(0), &["live"]),
                "slow" => (ms(1200), &["live"]),
                "patchy" => (ms(0), &["dead", "dead", "live"]),
                "silent" => (HOUR, &[]),
                _ => return async { Err(io::Error::other("no such name")) }.boxed(),
            };
            let addresses = addresses.iter().map(ToString::to_string).collect();
            tokio::time::sleep(delay).map(|()| Ok(addresses)).boxed()
        }

        fn connect(&self, to: &ConnectionAddr) -> BoxFuture<'static, io::Result<Box<dyn Stream>>> {
            if !matches!(to, ConnectionAddr::Tcp(host, _) if host == "live") {
                return pending().boxed();
            }
            let stream = TcpStream::connect(("127.0.0.1", *self.port.lock()));
            async { Ok(Box::new(stream.await?) as Box<dyn Stream>) }.boxed()
        }

        fn spawn(&self, task: BoxFuture<'static, ()>) -> io::Result<Handle> {
            tokio::spawn(task);
            Ok(Handle::current())
        }
    }

    fn client_of(name: &str, port: u16) -> (Redlock, Arc<Network>) {
        let network = Network { began: Instant::now(), slept: Mutex::default(), port: port.into() };
        let network = Arc::new(network);
        let settings = fresh().connect_timeout(2 * SECOND).environment(network.clone());
        (settings.build([format!("redis://{name}")]).unwrap(), network)
    }

    #[tokio::test]
    async fn a_slow_name_or_a_dead_first_address_fails_no_call_at_first_or_after_a_break() {
        for name in ["slow", "patchy"] {
            let server = Server::start();
            let (redlock, _) = client_of(name, server.port());
            let _first = ok(redlock.try_lock("a", HOUR)).await;
            server.run::<()>(&["CLIENT", "KILL", "TYPE", "pubsub"]);
            let _second = ok(redlock.try_lock("b", HOUR)).await;
        }
    }

    #[tokio::test]
    async fn a_name_that_does_not_resolve_is_blamed_and_not_the_node() {
        for (name, why) in [("unknown", "no such name"), ("silent", "connect timeout")] {
            let result = client_of(name, Port::reserve().number()).0.try_lock("r", HOUR).await;
            assert_mentions(&result.unwrap_err().to_string(), &["resolve", why]);
        }
    }

    #[tokio::test]
    async fn the_first_call_after_a_long_sleep_works_though_the_connection_was_dropped_silently() {
        let server = Server::start();
        let old_route = server.proxy();
        let (redlock, network) = client_of("quick", old_route.port());
        ok(ok(redlock.try_lock("r", HOUR)).await.release()).await;
        old_route.cut(Direction::Both);
        *network.port.lock() = server.port();
        *network.slept.lock() = 300 * SECOND;
        let _guard = ok(redlock.try_lock("r", HOUR)).await;
    }
}

#[tokio::test]
async fn a_node_that_is_too_slow_is_not_buried_in_greetings() {
    let nodes = Nodes::start(1);
    nodes[0].freeze();
    let redlock = fresh().node_timeout(ms(50)).build(nodes.urls()).unwrap();
    let began = std::time::Instant::now();
    while began.elapsed() < 2 * SECOND {
        assert_error!(redlock.try_lock("r", HOUR).await, Error::NoQuorum { .. });
    }
    nodes[0].thaw();
    until_voting(&redlock, 1).await;
    let stats: String = nodes[0].run(&["INFO", "commandstats"]);
    let calls = |command: &str| -> u32 {
        let counts = stats.split_once(&format!("cmdstat_{command}:calls="));
        counts.map_or(0, |(_, rest)| rest.split_once(',').unwrap().0.parse().unwrap())
    };
    assert!(calls("hello") < calls("ping"), "{stats}");
}
