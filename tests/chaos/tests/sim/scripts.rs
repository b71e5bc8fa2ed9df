//! The library's scripts do on the simulated node what they do on a real server.
//!
//! The commands that one node got during a run are put to both, at the run's own times.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use redlock_chaos::sim::node::digest;
use redlock_chaos::sim::{Exchange, Premise, Simulation};

use crate::twins::Twins;

const SLOW_TIME: &str = include_str!("slow_time.lua");

/// Takes ARGV[1] simulated milliseconds off every TTL.
const ADVANCE: &str = "
    for _, key in ipairs(real.call('KEYS', '*')) do
      local left = real.call('PTTL', key)
      if left >= 0 then real.call('PEXPIRE', key, string.format('%.0f', left - ARGV[1] * SCALE)) end
    end";

const START: Duration = Duration::from_secs(1_790_000_000);

/// How many commands of one run are replayed.
const COMMANDS: usize = 1_500;

/// A path, and the text there.
type LuaFile = (PathBuf, String);

/// Runs a script on the real server, at the simulated time `now`.
fn evaluate(twins: &mut Twins, source: &[u8], rest: &[Vec<u8>], now: Duration) -> redis::Value {
    let mut words = vec![b"EVAL".to_vec(), [SLOW_TIME.as_bytes(), source].concat()];
    words.extend_from_slice(rest);
    words.extend([now.as_secs(), now.subsec_micros().into()].map(|n| n.to_string().into_bytes()));
    twins.ask_real(&words)
}

/// Replays what a node was asked, around the first use of one of the `unseen` files if the run has
/// one. Returns the scripts that ran.
fn replay(seed: u64, unseen: &[LuaFile], twins: &mut Twins, now: &mut Duration) -> Vec<String> {
    let premise = if seed.is_multiple_of(3) { Premise::MajorityLoss } else { Premise::Kept };
    let transcript = Simulation { seed, premise, transcribe: true }.run().transcript;
    let loads = transcript.iter().filter(|exchange| exchange.words[0] == b"EVAL");
    let sources: BTreeMap<_, _> =
        loads.clone().map(|e| (digest(&e.words[1]), &e.words[1])).collect();
    let is_unseen = |exchange: &&Exchange| {
        let source = String::from_utf8_lossy(&exchange.words[1]);
        unseen.iter().any(|(_, text)| source.contains(text))
    };
    let Some(first) = loads.clone().find(is_unseen) else { return Vec::new() };
    let exchanges: Vec<_> = transcript.iter().filter(|e| e.node == first.node).collect();
    let from = exchanges.partition_point(|e| e.at < first.at).saturating_sub(COMMANDS / 2);
    let (began, mut ran) = (*now - exchanges[from].at, BTreeSet::new());
    for exchange @ Exchange { words, .. } in exchanges.iter().skip(from).take(COMMANDS) {
        let passed = began + exchange.at - *now;
        *now += passed;
        twins.simulated.set_clock(now.as_micros() as i64);
        if !passed.is_zero() {
            let arguments = ["0".into(), passed.as_millis().to_string().into()];
            evaluate(twins, ADVANCE.as_bytes(), &arguments, *now);
        }
        let (source, rest) = match &words[0][..] {
            b"EVAL" => (&words[1][..], words[2..].to_vec()),
            b"EVALSHA" => (&sources[str::from_utf8(&words[1]).unwrap()][..], words[2..].to_vec()),
            b"GET" | b"SET" => {
                (&b"return redis.call(unpack(ARGV))"[..], [&["0".into()], &words[..]].concat())
            }
            _ => continue,
        };
        // A cursor means nothing to another server. These twins both scan in one page.
        if str::from_utf8(source).unwrap().contains("call('SCAN'") && rest[3] != b"0" {
            continue;
        }
        let simulated =
            twins.ask_simulated(&[&[b"EVAL".to_vec(), source.to_vec()], &rest[..]].concat());
        assert_eq!(simulated, evaluate(twins, source, &rest, *now), "seed {seed}: {exchange}");
        ran.insert(source);
    }
    ran.into_iter().map(|source| String::from_utf8_lossy(source).into()).collect()
}

#[test]
fn the_real_scripts_give_the_same_replies_as_on_a_real_server() {
    let (mut twins, mut now) = (Twins::start(START.as_micros() as i64), START);
    let source = redlock_chaos::sim::canary::repository().join("src");
    let mut paths = crate::evidence::files(&source, "lua");
    // The workload has a store of its own, and calls neither `health` nor `survey`.
    paths.retain(|path| !path.starts_with(source.join("store")));
    paths.retain(|path| !path.starts_with(source.join("testing")));
    paths.retain(|path| !path.ends_with("check.lua") && !path.ends_with("own_keys.lua"));
    let read = |path: PathBuf| (path.clone(), std::fs::read_to_string(path).unwrap());
    let mut unseen: Vec<LuaFile> = paths.into_iter().map(read).collect();
    for seed in 0.. {
        let Some((path, _)) = unseen.first() else { break };
        assert!(seed < 100, "{path:?} never ran");
        twins.simulated.flush();
        twins.server.flush();
        let ran = replay(seed, &unseen, &mut twins, &mut now);
        unseen.retain(|(_, text)| !ran.iter().any(|source| source.contains(text)));
    }
}
