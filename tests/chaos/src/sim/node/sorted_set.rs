//! The sorted-set commands.

use super::commands::{Outcome, index_range, integer, unmodelled, wrong_type};
use super::keyspace::{Keyspace, SortedSet, Value};
use super::resp::Reply;

/// Runs a command on the set at `key`, which exists only while it has members.
pub(super) fn run(keys: &mut Keyspace, name: &[u8], key: &[u8], arguments: &[&[u8]]) -> Outcome {
    let mut fresh = SortedSet::new();
    let set = match keys.get_mut(key).map(|entry| &mut entry.value) {
        None => &mut fresh,
        Some(Value::SortedSet(set)) => set,
        Some(Value::String(_)) => return Err(wrong_type()),
    };
    let outcome = apply(set, name, arguments);
    if set.is_empty() {
        keys.remove(key);
    } else if !fresh.is_empty() {
        keys.insert(key, Value::SortedSet(fresh), None);
    }
    outcome
}

fn apply(set: &mut SortedSet, name: &[u8], arguments: &[&[u8]]) -> Outcome {
    let before = set.len();
    Ok(match (name, arguments) {
        (b"ZADD", [b"XX", _, member]) if rank(set, member).is_none() => Reply::Integer(0),
        (b"ZADD", [score_text, member] | [b"XX", score_text, member]) => {
            let new = (score(score_text)?, member.to_vec());
            set.retain(|(_, name)| name != member);
            set.insert(set.partition_point(|old| *old < new), new);
            Reply::count(set.len() - before)
        }
        (b"ZREM", members @ [_, ..]) => {
            set.retain(|(_, name)| !members.contains(&&name[..]));
            Reply::count(before - set.len())
        }
        (b"ZREMRANGEBYSCORE", [min, max]) => {
            let range = bound(min, f64::next_up)?..=bound(max, f64::next_down)?;
            set.retain(|(score, _)| !range.contains(score));
            Reply::count(before - set.len())
        }
        (b"ZCARD", []) => Reply::count(before),
        (b"ZRANK", [member]) => rank(set, member).map_or(Reply::Null, Reply::count),
        (b"ZSCORE", [member]) => {
            rank(set, member).map_or(Reply::Null, |at| Reply::Double(set[at].0))
        }
        (b"ZRANGE", [start, end, options @ ..]) if matches!(options, [] | [b"WITHSCORES"]) => {
            let members = &set[index_range(integer(start)?, integer(end)?, before)];
            let items = members.iter().map(|(score, name)| match options {
                [] => Reply::bulk(&name[..]),
                _ => Reply::Array(vec![Reply::bulk(&name[..]), Reply::Double(*score)]),
            });
            Reply::Array(items.collect())
        }
        _ => unmodelled(&[&[name], arguments].concat()),
    })
}

fn rank(set: &SortedSet, member: &[u8]) -> Option<usize> {
    set.iter().position(|(_, name)| name == member)
}

fn score(word: &[u8]) -> Result<f64, Reply> {
    let number = str::from_utf8(word).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| Reply::error("ERR value is not a valid float"))
}

/// One end of a range of scores; `(` excludes the score itself.
fn bound(word: &[u8], inward: fn(f64) -> f64) -> Result<f64, Reply> {
    match word {
        [b'(', rest @ ..] => score(rest).map(inward),
        _ => score(word),
    }
}
