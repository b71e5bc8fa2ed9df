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
        (b"ZADD", _) => add(set, arguments)?,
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
        (b"ZRANGE", [start, end, options @ ..]) => range(set, start, end, options)?,
        _ => return Err(unmodelled(&[&[name], arguments].concat())),
    })
}

fn add(set: &mut SortedSet, arguments: &[&[u8]]) -> Outcome {
    let is_flag = |word: &[u8]| matches!(word, b"NX" | b"XX" | b"GT");
    let (flags, pairs) =
        arguments.split_at(arguments.iter().take_while(|word| is_flag(word)).count());
    let has = |flag: &[u8]| flags.contains(&flag);
    let before = set.len();
    for pair in pairs.chunks(2) {
        let [score_text, member] = pair else { return Err(unmodelled(arguments)) };
        let new = (score(score_text)?, member.to_vec());
        match rank(set, member) {
            None if has(b"XX") => continue,
            None => {}
            Some(at) if has(b"NX") || has(b"GT") && new.0 <= set[at].0 => continue,
            Some(at) => drop(set.remove(at)),
        }
        set.insert(set.partition_point(|old| *old < new), new);
    }
    Ok(Reply::count(set.len() - before))
}

fn range(set: &SortedSet, start: &[u8], end: &[u8], options: &[&[u8]]) -> Outcome {
    let (options, with_scores) = match options {
        [rest @ .., b"WITHSCORES"] => (rest, true),
        _ => (options, false),
    };
    let members = match options {
        [] => &set[index_range(integer(start)?, integer(end)?, set.len())],
        [b"BYSCORE"] => by_score(set, start, end)?,
        [b"BYSCORE", b"LIMIT", offset, count] => {
            let all = by_score(set, start, end)?;
            // A negative offset gives nothing, and a negative count everything.
            let [offset, count] = [integer(offset)?, integer(count)?]
                .map(|number| usize::try_from(number).unwrap_or(usize::MAX));
            let rest = all.get(offset..).unwrap_or_default();
            &rest[..count.min(rest.len())]
        }
        _ => return Err(unmodelled(options)),
    };
    let items = members.iter().map(|(score, name)| match with_scores {
        false => Reply::bulk(&name[..]),
        true => Reply::Array(vec![Reply::bulk(&name[..]), Reply::Double(*score)]),
    });
    Ok(Reply::Array(items.collect()))
}

fn by_score<'a>(set: &'a SortedSet, min: &[u8], max: &[u8]) -> Result<&'a [(f64, Vec<u8>)], Reply> {
    let (min, max) = (bound(min, f64::next_up)?, bound(max, f64::next_down)?);
    let from_min = &set[set.partition_point(|(score, _)| *score < min)..];
    Ok(&from_min[..from_min.partition_point(|(score, _)| *score <= max)])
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
