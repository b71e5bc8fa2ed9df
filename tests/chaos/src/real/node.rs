//! Reads a node directly, so that the run's view of it does not rest on the library.

use std::time::Duration;

use redis::{Cmd, Connection, RedisResult};

use crate::workload::is_permanent;

const MARK: &str = "__redlock:mark";

fn connect(url: &str) -> RedisResult<Connection> {
    let patience = Duration::from_secs(2);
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

/// The keys on a node, other than those that are there for good, and the queues that killed waiters
/// leave for up to a minute.
pub fn passing_keys(url: &str) -> Vec<String> {
    let mut node = connect(url).expect("a healthy node refused a connection");
    let mut keys: Vec<String> = Cmd::keys("*").query(&mut node).expect("it refused KEYS");
    let mut lapses = |key: &str| matches!(Cmd::ttl(key).query(&mut node), Ok(-2 | 0..=60i64));
    keys.retain(|key| !(is_permanent(key) || key.starts_with("__redlock:queue:") && lapses(key)));
    keys
}
