//! Reads RESP3 replies, within bounds.
//!
//! The `redis` crate's reader buffers whatever a server sends or announces. This one charges each
//! length against an allowance as soon as it is announced, so a broken node costs little memory.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use redis::{PushKind, Value};
use tokio::io::{AsyncRead, ReadBuf};

use crate::error::Problem;
use crate::limits::MAX_REPLY_BYTES;

/// The longest status, error or number.
const LONGEST_LINE: usize = 64 * 1024;
/// How deeply arrays and maps may nest.
const DEEPEST: usize = 8;
/// The size of the buffer, except while it holds a longer string.
const BUFFER: usize = 16 * 1024;

const OK: &[u8] = b"+OK\r\n";

/// An array, map or push whose items are still coming.
struct Open {
    marker: u8,
    length: usize,
    items: Vec<Value>,
}

impl Open {
    fn close(self) -> Value {
        let mut items = self.items.into_iter();
        match self.marker {
            b'%' => Value::Map(std::iter::from_fn(|| items.next().zip(items.next())).collect()),
            b'>' => {
                let kind = match items.next() {
                    Some(Value::BulkString(name)) if name == b"message" => PushKind::Message,
                    _ => PushKind::Other(String::new()),
                };
                Value::Push { kind, data: items.collect() }
            }
            _ => Value::Array(items.collect()),
        }
    }
}

enum Element {
    Whole(Value),
    Opens(Open),
}

#[derive(Default)]
pub(super) struct Decoder {
    buffer: Vec<u8>,
    /// The part of `buffer` that has been received and not yet decoded.
    start: usize,
    end: usize,
    open: Vec<Open>,
    /// The memory that the replies since [`Self::renew_allowance`] take.
    spent: usize,
}

impl Decoder {
    /// Says that the replies so far are no longer kept.
    pub fn renew_allowance(&mut self) {
        self.spent = 0;
    }

    /// Receives more bytes. The end of the stream is an error.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Poll<io::Result<()>> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.buffer.len() {
            self.buffer.resize(BUFFER.max(2 * self.end), 0);
        } else if self.end == 0 && self.buffer.len() > BUFFER {
            self.buffer = vec![0; BUFFER];
        }
        let mut room = ReadBuf::new(&mut self.buffer[self.end..]);
        ready!(Pin::new(stream).poll_read(cx, &mut room))?;
        self.end += room.filled().len();
        Poll::Ready(match room.filled() {
            [] => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        })
    }

    /// The next reply or push, if all of it has been received.
    #[inline]
    pub fn next(&mut self) -> Result<Option<Value>, Problem> {
        // Most replies under load are this one.
        if self.open.is_empty() && self.buffer[self.start..self.end].starts_with(OK) {
            self.start += OK.len();
            return Ok(Some(Value::Okay));
        }
        self.assemble()
    }

    fn assemble(&mut self) -> Result<Option<Value>, Problem> {
        'elements: while let Some(element) = self.element()? {
            let mut value = match element {
                Element::Whole(value) => value,
                Element::Opens(open) if open.length == 0 => open.close(),
                Element::Opens(_) if self.open.len() == DEEPEST => return Err(malformed()),
                Element::Opens(open) => {
                    self.open.push(open);
                    continue;
                }
            };
            while let Some(mut parent) = self.open.pop() {
                parent.items.push(value);
                if parent.items.len() < parent.length {
                    self.open.push(parent);
                    continue 'elements;
                }
                value = parent.close();
            }
            return Ok(Some(value));
        }
        Ok(None)
    }

    /// Takes a line, and the string that it announces.
    fn element(&mut self) -> Result<Option<Element>, Problem> {
        let unread = &self.buffer[self.start..self.end];
        if unread.first().is_some_and(|marker| !b"+-:,#_$=*~%>".contains(marker)) {
            return Err(malformed());
        }
        let Some(last) = unread.iter().take(LONGEST_LINE).position(|&byte| byte == b'\n') else {
            return if unread.len() < LONGEST_LINE { Ok(None) } else { Err(Problem::Oversized) };
        };
        let (line, rest) = unread.split_at(last + 1);
        let [marker, text @ .., b'\r', b'\n'] = line else { return Err(malformed()) };
        let allowance = MAX_REPLY_BYTES.saturating_sub(self.spent);
        let (mut taken, mut memory) = (line.len(), line.len());
        let element = match (marker, text) {
            (b'+', b"OK") => Element::Whole(Value::Okay),
            (b'+', _) => Element::Whole(Value::SimpleString(String::from_utf8_lossy(text).into())),
            (b'-', _) => {
                let line = String::from_utf8_lossy(line);
                Element::Whole(redis::parse_redis_value(line.as_bytes()).map_err(|_| malformed())?)
            }
            (b':', _) => Element::Whole(Value::Int(parse(text)?)),
            (b',', _) => Element::Whole(Value::Double(parse(text)?)),
            (b'#', _) => Element::Whole(Value::Boolean(text == b"t")),
            (b'_', _) | (b'$' | b'*', b"-1") => Element::Whole(Value::Nil),
            (b'$' | b'=', _) => {
                let length: usize = parse(text)?;
                if length > allowance {
                    return Err(Problem::Oversized);
                }
                let Some(string) = rest.get(..length + 2) else { return Ok(None) };
                let string = string.strip_suffix(b"\r\n").ok_or_else(malformed)?;
                // A verbatim string starts with its format, such as "txt:".
                let string = string.get(if *marker == b'=' { 4 } else { 0 }..);
                (taken, memory) = (taken + length + 2, memory + length);
                Element::Whole(Value::BulkString(string.ok_or_else(malformed)?.to_vec()))
            }
            _ => {
                let each = if *marker == b'%' { 2 } else { 1 };
                let length = parse::<usize>(text)?.saturating_mul(each);
                memory = length.saturating_mul(size_of::<Value>());
                let items = Vec::with_capacity(length.min(1024));
                Element::Opens(Open { marker: *marker, length, items })
            }
        };
        self.spent +=
            Some(memory).filter(|&memory| memory <= allowance).ok_or(Problem::Oversized)?;
        self.start += taken;
        Ok(Some(element))
    }
}

fn parse<T: std::str::FromStr>(text: &[u8]) -> Result<T, Problem> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(malformed)
}

fn malformed() -> Problem {
    Problem::Reply("something that is not the Redis protocol".into())
}

/// The problem that an error reply, or a reply of the wrong shape, stands for.
pub(crate) fn unexpected(reply: &Value) -> Problem {
    let Value::ServerError(error) = reply else {
        return Problem::Reply("something unexpected".into());
    };
    let details = error.details().unwrap_or_default();
    match error.code() {
        "WRONGPASS" | "NOAUTH" => Problem::Authentication,
        "NOPERM" => Problem::Permission(format!("something it needs ({details:?})")),
        "LOADING" => Problem::Loading,
        "BUSY" => Problem::Busy,
        "READONLY" => Problem::Replica,
        "MOVED" => Problem::Moved,
        "ASK" | "TRYAGAIN" => Problem::Migrating,
        // This is how those two reach a script, for a key that it did not declare.
        "ERR" if details.contains("non local key") || details.contains("during rehashing") => {
            Problem::Migrating
        }
        "CLUSTERDOWN" => Problem::Unconfirmed(format!("the Cluster answers {details:?}")),
        "RUBBISH" => Problem::Rubbish(details.to_owned()),
        // The command comes first, in quotes or backticks.
        "ERR" if details.starts_with("unknown command") => {
            Problem::Disabled(details.split(['\'', '`']).nth(1).unwrap_or_default().to_uppercase())
        }
        code => Problem::Reply(format!("{code} {details}")),
    }
}

/// The reply, unless it is an error.
pub(super) fn accepted(reply: Value) -> Result<Value, Problem> {
    if matches!(reply, Value::ServerError(_)) { Err(unexpected(&reply)) } else { Ok(reply) }
}

/// Converts a reply, unless it is an error.
pub(crate) fn convert<T: redis::FromRedisValue>(reply: Value) -> Result<T, Problem> {
    T::from_redis_value(accepted(reply)?).map_err(|_| unexpected(&Value::Nil))
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    /// Decodes `bytes` as they arrive in pieces of `piece`.
    fn decode(bytes: &[u8], piece: usize) -> Result<Vec<Value>, Problem> {
        let (mut decoder, mut values) = (Decoder::default(), Vec::new());
        for mut piece in bytes.chunks(piece) {
            while !piece.is_empty() {
                let _ = decoder.poll_fill(&mut Context::from_waker(Waker::noop()), &mut piece);
                while let Some(value) = decoder.next()? {
                    values.push(value);
                }
            }
        }
        Ok(values)
    }

    fn random_reply(rng: &mut StdRng, depth: usize, out: &mut Vec<u8>) {
        let length = rng.random_range(0..4);
        match rng.random_range(0..if depth < 4 { 8 } else { 6 }) {
            0 => out.extend(b"+OK\r\n"),
            1 => out.extend(b"_\r\n"),
            2 => out.extend(format!(":{}\r\n", rng.random::<i64>()).bytes()),
            3 => out.extend(b"-NOSCRIPT No matching script\r\n"),
            4 => out.extend(b",1.5\r\n"),
            5 => {
                let string = b"\r\n\xff".repeat(length * rng.random_range(1..3000));
                out.extend(format!("${}\r\n", string.len()).bytes().chain(string).chain(*b"\r\n"));
            }
            kind => {
                let (marker, each) = if kind == 6 { ('*', 1) } else { ('%', 2) };
                out.extend(format!("{marker}{length}\r\n").bytes());
                (0..length * each).for_each(|_| random_reply(rng, depth + 1, out));
            }
        }
    }

    #[test]
    fn replies_read_as_the_redis_crate_reads_them_however_they_are_cut() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..300 {
            let mut bytes = Vec::new();
            random_reply(&mut rng, 0, &mut bytes);
            let expected = vec![redis::parse_redis_value(&bytes).unwrap(); 2];
            let piece = 1 << rng.random_range(0..16);
            assert_eq!(decode(&bytes.repeat(2), piece), Ok(expected));
            // Damage gives an error or other values, and never a panic.
            let at = rng.random_range(0..bytes.len().min(40));
            bytes[at] = rng.random();
            let _ = decode(&bytes, piece);
        }
    }

    #[test]
    fn what_is_too_large_is_refused_as_soon_as_it_is_announced() {
        let endless = [b"+", &[b'x'; LONGEST_LINE][..]].concat();
        let huge = [&b"$4000000000\r\n"[..], b"*4000000000\r\n", b"%9223372036854775807\r\n"];
        for bytes in huge.into_iter().chain([&endless[..]]) {
            assert_eq!(decode(bytes, 4096), Err(Problem::Oversized));
        }
        assert_eq!(decode(&b"*1\r\n".repeat(DEEPEST + 1), 3), Err(malformed()));
    }
}
