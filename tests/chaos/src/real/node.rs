//! Reads a node directly, so that the run's view of it does not rest on the library.

use std::time::Duration;

use redis::{Cmd, Connection, RedisResult};

use crate::workload::is_permanent;

const MARK: &str = "__redlock:mark";

fn connect(url: &str) -> RedisResult<Connection> {
    connect_within(url, Duration::from_secs(2))
}

fn connect_within(url: &str, patience: Duration) -> RedisResult<Connection> {
    let connection = redis::Client::open(url)?.get_connection_with_timeout(patience)?;
    connection.set_read_timeout(Some(patience))?;
    Ok(connection)
}

pub fn answers(url: &str) -> bool {
    connect(url).is_ok_and(|mut node| Cmd::ping().exec(&mut node).is_ok())
}

/// Whether the node's mark says `in`, and was written since the server last started.
pub fn is_admitted(url: &str) -> bool {
    let mut both = redis::pipe();
    both.cmd("INFO").arg("server").get(MARK);
    let Ok((info, mark)) = connect(url).and_then(|mut n| both.query::<(String, String)>(&mut n))
    else {
        return false;
    };
    let run_id = info.lines().find_map(|line| line.strip_prefix("run_id:"));
    let mark: serde_json::Value = serde_json::from_str(&mark).expect("a mark is JSON");
    mark["in"].is_object() && mark["run"].as_str() == run_id
}

/// How many of the nodes that answer at once have lost their seat to another. Each client has its own
/// names for the nodes, so one may give a new node the seat of another that it cannot see.
pub fn displaced(urls: &[String]) -> usize {
    let read = |url: &String| {
        let mut node = connect_within(url, Duration::from_millis(25)).ok()?;
        serde_json::from_str(&Cmd::get(MARK).query::<String>(&mut node).ok()?).ok()
    };
    let marks: Vec<serde_json::Value> = urls.iter().filter_map(read).collect();
    let is_displaced = |mark: &&serde_json::Value| {
        let (own, seats) = (&mark["in"], mark["in"]["seats"].as_array());
        let seat = seats.and_then(|seats| seats.iter().position(|seat| seat[1] == mark["nonce"]));
        let Some(seat) = seat else { return mark["out"]["cause"] == "displaced" };
        let rank = |roster: &serde_json::Value| [0, 1].map(|at| roster["seats"][seat][at].as_u64());
        let mut rosters = marks.iter().map(|other| &other["in"]);
        rosters.any(|other| other["deployment"] == own["deployment"] && rank(other) > rank(own))
    };
    marks.iter().filter(is_displaced).count()
}

/// The keys on a node, other than those that are there for good, and the queues that killed waiters
/// leave for up to a minute.
pub fn passing_keys(url: &str) -> Vec<String> {
    let mut node = connect(url).expect("a healthy node refused a connection");
    let mut keys: Vec<String> = Cmd::keys("*").query(&mut node).expect("it refused KEYS");
    let mut lapses = |key: &str| matches!(Cmd::ttl(key).query(&mut node), Ok(-2 | 0..=60i64));
    keys.retain(|key| !(is_permanent(key) || key.starts_with("__redlock:queue:") && lapses(key)));
    keys
}
