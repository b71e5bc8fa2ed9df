//! The simulated node answers commands as a real server does.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use redis::Value;
use redlock_chaos::sim::node::Reply;
use redlock_harness::{PATIENCE, eventually_blocking};

use crate::twins::{Twins, parsed};

/// TTLs are whole hours, so the time that the test takes cannot change a rounded `PTTL`.
const HOUR: i64 = 3_600_000;

/// Each `$letter` stands for a random word.
const COMMANDS: &[&str] = &[
    "GET $k",
    "MGET $k $k $k",
    "GETRANGE $k $i $i",
    "SET $k $v",
    "SET $k $v XX",
    "SET $k $v PX $t",
    "SET $k $v NX PX $t",
    "SET $k $v PX $t XX",
    "SET $k $v KEEPTTL",
    "SETEX $k $e $n",
    "INCRBY $k $i",
    "DECRBY $k $i",
    "EXPIRE $k $e",
    "DEL $k $k",
    "EXISTS $k $k",
    "PTTL $k",
    "PEXPIRE $k $t",
    "PEXPIREAT $k $a",
    "ZADD $k $s $v",
    "ZADD $k $s $v",
    "ZADD $k $s $v",
    "ZADD $k XX $s $v",
    "ZADD $k NX $s $v $s $v",
    "ZADD $k GT $s $v $s $v",
    "ZADD $k XX GT $s $v",
    "ZRANGE $k $s $s BYSCORE",
    "ZRANGE $k -inf $s BYSCORE LIMIT $n $i WITHSCORES",
    "ZREM $k $v",
    "ZSCORE $k $v",
    "ZCARD $k",
    "ZRANK $k $v",
    "ZRANGE $k $i $i",
    "ZRANGE $k $i $i WITHSCORES",
    "ZREMRANGEBYSCORE $k -inf $s",
    "PUBLISH $k $v",
];

/// Runs its arguments as a command, and shows how Lua saw the reply.
const RELAY: &str = "local reply = redis.pcall(unpack(ARGV)) return { type(reply), reply }";

fn real_micros(twins: &Twins) -> i64 {
    let (seconds, micros): (i64, i64) = twins.server.run(&["TIME"]);
    seconds * 1_000_000 + micros
}

fn start() -> (Twins, i64) {
    let mut twins = Twins::start(0);
    let now = real_micros(&twins);
    twins.simulated.set_clock(now);
    (twins, now / 1000)
}

fn draw(rng: &mut StdRng, now: i64) -> Vec<String> {
    let template = COMMANDS.choose(rng).unwrap();
    let fill = |word: &str| match word {
        "$k" => format!("key{}", rng.random_range(0..4)),
        "$v" => ["", "a", "bc", "d\r\n\0é"].choose(rng).unwrap().to_string(),
        "$i" => rng.random_range(-4..5).to_string(),
        "$n" => rng.random_range(0..3).to_string(),
        "$t" => (rng.random_range(0..6) * HOUR).to_string(),
        "$e" => (rng.random_range(0..6) * HOUR / 1000).to_string(),
        "$a" => (now - HOUR + rng.random_range(0..4) * 2 * HOUR).to_string(),
        "$s" => (now * 1000 + rng.random_range(0..3)).to_string(),
        _ => word.to_owned(),
    };
    template.split(' ').map(fill).collect()
}

fn in_hours(value: Value) -> Value {
    match value {
        Value::Int(ms) if ms > HOUR / 2 => Value::Int((ms + HOUR / 2) / HOUR * HOUR),
        Value::Array(items) => Value::Array(items.into_iter().map(in_hours).collect()),
        other => other,
    }
}

#[track_caller]
fn agree(twins: &mut Twins, words: &[impl AsRef<[u8]> + std::fmt::Debug]) -> Value {
    let (simulated, real) = (twins.ask_simulated(words), twins.ask_real(words));
    assert_eq!(in_hours(simulated), in_hours(real.clone()), "{words:?}");
    real
}

#[test]
fn random_commands_get_the_same_replies_directly_and_in_scripts() {
    let (mut twins, now) = start();
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..10_000 {
        let mut words = draw(&mut rng, now);
        if rng.random() {
            words.splice(..0, ["EVAL", RELAY, "0"].map(String::from));
        }
        agree(&mut twins, &words);
    }
}

#[test]
fn full_memory_refuses_the_same_writes() {
    let (mut twins, now) = start();
    let mut rng = StdRng::seed_from_u64(2);
    let after_a_write = format!("redis.call('DEL', 'nothing') {RELAY}");
    for full in [false, true].repeat(10) {
        twins.simulated.set_memory_full(full);
        twins.server.run::<()>(&["CONFIG", "SET", "maxmemory", if full { "1" } else { "0" }]);
        for _ in 0..150 {
            let mut words = draw(&mut rng, now);
            if let Some(script) =
                [None, Some(RELAY), Some(&after_a_write)].choose(&mut rng).unwrap()
            {
                words.splice(..0, ["EVAL", script, "0"].map(String::from));
            }
            agree(&mut twins, &words);
        }
    }
}

#[test]
fn a_replica_serves_the_same_reads_and_refuses_the_same_writes() {
    let (mut twins, now) = start();
    let mut rng = StdRng::seed_from_u64(3);
    // It never answers, so the data stays.
    let master = redlock_harness::Server::start();
    master.freeze();
    for _ in 0..5 {
        for demoted in [false, true] {
            if demoted {
                twins.simulated.replication.demote();
                twins.server.run::<()>(&["REPLICAOF", "127.0.0.1", &master.port().to_string()]);
            }
            for _ in 0..150 {
                let mut words = draw(&mut rng, now);
                if rng.random() {
                    words.splice(..0, ["EVAL", RELAY, "0"].map(String::from));
                }
                agree(&mut twins, &words);
            }
        }
        twins.simulated.replication.promote(2);
        twins.server.run::<()>(&["REPLICAOF", "NO", "ONE"]);
    }
}

#[test]
fn a_script_returns_its_values_and_errors_in_the_same_form() {
    let (mut twins, _) = start();
    agree(&mut twins, &["ZADD", "set", "1", "a"]);
    for script in [
        "return { 1, 2.7, 'a', true, false, { err = 'RIVAL here' }, { ok = 'FINE' }, {}, nil, 3 }",
        "return false",
        "return { err = 'CODE and words' }",
        "return { KEYS, ARGV, 2 ^ 52, string.format('%.0f', 2 ^ 52) }",
        "redis.call('SET', KEYS[1], 1234567) return redis.call('GET', KEYS[1])",
        "return (pcall(redis.call, 'GET', 'set'))",
    ] {
        agree(&mut twins, &["EVAL", script, "1", "key", "one", "two"]);
    }
}

#[test]
fn a_flushed_script_is_unknown_until_it_is_sent_again() {
    let (mut twins, _) = start();
    let script = redis::Script::new("return 7");
    let by_name = ["EVALSHA", script.get_hash(), "0"];
    for _ in 0..2 {
        assert_ne!(agree(&mut twins, &by_name), Value::Int(7));
        agree(&mut twins, &["EVAL", "return 7", "0"]);
        assert_eq!(agree(&mut twins, &by_name), Value::Int(7));
        twins.simulated.flush_scripts();
        twins.server.run::<()>(&["SCRIPT", "FLUSH"]);
    }
}

#[test]
fn a_key_is_gone_once_its_time_has_passed() {
    let (mut twins, _) = start();
    agree(&mut twins, &["SET", "short", "a", "PX", "20"]);
    agree(&mut twins, &["SET", "long", "b", "PX", &HOUR.to_string()]);
    let expired = real_micros(&twins) + 22_000;
    eventually_blocking("the TTL passes", || real_micros(&twins) > expired);
    twins.simulated.set_clock(expired);
    let values = agree(&mut twins, &["MGET", "short", "long"]);
    assert_eq!(values, Value::Array(vec![Value::Nil, Value::BulkString("b".into())]));
}

#[test]
fn a_scan_in_small_pages_finds_the_same_keys() {
    let (mut twins, _) = start();
    for number in 0..60 {
        agree(&mut twins, &["SET", &format!("{}{number}", ["a*", "ab", "c"][number % 3]), ""]);
    }
    twins.simulated.limit_scans(7);
    for pattern in ["*", "a*", "a\\**", "c?"] {
        let (mut cursor, mut found) = (String::from("0"), Vec::new());
        loop {
            let reply = twins.ask_simulated(&["SCAN", &cursor, "MATCH", pattern, "COUNT", "400"]);
            let page: Vec<String>;
            (cursor, page) = redis::from_redis_value(reply).unwrap();
            found.extend(page);
            if cursor == "0" {
                break;
            }
        }
        found.sort();
        assert_eq!(found, twins.server.keys(pattern), "{pattern}");
    }
}

#[test]
fn a_subscriber_gets_the_same_pushes() {
    let (mut twins, _) = start();
    twins.real.set_read_timeout(Some(PATIENCE)).unwrap();
    let subscribe = ["SUBSCRIBE", "news", "sport", "news"];
    let Reply::Several(confirmations) = twins.simulated.execute(0, &subscribe.map(str::as_bytes))
    else {
        panic!("each channel is confirmed")
    };
    let mut real = vec![twins.ask_real(&subscribe)];
    real.extend([(); 2].map(|()| twins.real.recv_response().unwrap()));
    assert_eq!(confirmations.iter().map(parsed).collect::<Vec<_>>(), real);
    for channel in ["other", "news"] {
        let words = ["PUBLISH", channel, "hello"];
        assert_eq!(twins.ask_simulated(&words), twins.server.run::<Value>(&words));
    }
    let pushes = twins.simulated.take_messages();
    let pushes: Vec<_> = pushes.iter().map(|(_, push)| parsed(push)).collect();
    assert_eq!(pushes, [twins.real.recv_response().unwrap()]);
}

#[test]
fn random_patterns_match_the_same_keys() {
    let (mut twins, _) = start();
    let rng = &mut StdRng::seed_from_u64(1);
    let mut text = |letters: &[u8]| -> String {
        (0..rng.random_range(1..7)).map(|_| char::from(*letters.choose(rng).unwrap())).collect()
    };
    for _ in 0..60 {
        agree(&mut twins, &["SET", &text(br"aabbc-]^[\"), ""]);
    }
    let keys = |reply| {
        let (_, mut keys): (u64, Vec<String>) = redis::from_redis_value(reply).unwrap();
        keys.sort();
        keys
    };
    for _ in 0..2000 {
        let words = ["SCAN", "0", "COUNT", "1000", "MATCH", &text(br"abc***?[[]^-\")];
        assert_eq!(keys(twins.ask_simulated(&words)), keys(twins.ask_real(&words)), "{words:?}");
    }
}
