//! The wire format: commands in, RESP3 replies out.

use std::io::Write;

/// A server's answer, or a message that it pushes.
#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    /// No value.
    Null,
    /// A simple string such as `OK`.
    Status(String),
    /// An error; the first word is its code.
    Error(String),
    /// A whole number.
    Integer(i64),
    /// A sorted set's score.
    Double(f64),
    /// Any bytes.
    Bulk(Vec<u8>),
    /// A list.
    Array(Vec<Reply>),
    /// Named fields.
    Map(Vec<(&'static str, Reply)>),
    /// A message that answers no command.
    Push(Vec<Reply>),
    /// Replies one after another, as `SUBSCRIBE` gives for several channels.
    Several(Vec<Reply>),
}

impl Reply {
    pub(super) fn ok() -> Self {
        Self::Status("OK".into())
    }

    pub(super) fn bulk(bytes: impl Into<Vec<u8>>) -> Self {
        Self::Bulk(bytes.into())
    }

    pub(super) fn error(message: impl Into<String>) -> Self {
        Self::Error(message.into())
    }

    pub(super) fn count(count: usize) -> Self {
        Self::Integer(count as i64)
    }

    /// Appends the RESP3 form to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Null => line(out, b'_', ""),
            Self::Status(text) => line(out, b'+', text),
            Self::Error(text) => line(out, b'-', &text.replace(['\r', '\n'], " ")),
            Self::Integer(number) => header(out, b':', *number),
            Self::Double(number) => write!(out, ",{number}\r\n").expect("a Vec takes every write"),
            Self::Bulk(bytes) => {
                header(out, b'$', bytes.len() as i64);
                out.extend_from_slice(bytes);
                out.extend_from_slice(b"\r\n");
            }
            Self::Array(items) | Self::Push(items) => {
                let kind = if matches!(self, Self::Push(_)) { b'>' } else { b'*' };
                header(out, kind, items.len() as i64);
                items.iter().for_each(|item| item.encode(out));
            }
            Self::Several(replies) => replies.iter().for_each(|reply| reply.encode(out)),
            Self::Map(fields) => {
                header(out, b'%', fields.len() as i64);
                for (name, value) in fields {
                    Self::bulk(*name).encode(out);
                    value.encode(out);
                }
            }
        }
    }
}

fn line(out: &mut Vec<u8>, kind: u8, text: &str) {
    out.push(kind);
    out.extend_from_slice(text.as_bytes());
    out.extend_from_slice(b"\r\n");
}

fn header(out: &mut Vec<u8>, kind: u8, number: i64) {
    line(out, kind, itoa::Buffer::new().format(number));
}

/// Takes one command off the front of `input`, or nothing if it has not arrived in full.
///
/// # Panics
/// If the bytes are not an array of bulk strings: the client under test would be broken.
pub fn take_command<'a>(input: &mut &'a [u8]) -> Option<Vec<&'a [u8]>> {
    let mut rest = *input;
    let count = take_length(&mut rest, b'*')?;
    let mut words = Vec::with_capacity(count);
    for _ in 0..count {
        let length = take_length(&mut rest, b'$')?;
        let (word, tail) = rest.split_at_checked(length + 2)?;
        words.push(&word[..length]);
        rest = tail;
    }
    *input = rest;
    Some(words)
}

fn take_length(input: &mut &[u8], kind: u8) -> Option<usize> {
    let end = input.iter().position(|&byte| byte == b'\n')?;
    assert_eq!(input[0], kind, "the client sent a malformed command");
    let digits = input[1..end - 1].iter();
    let length = digits.fold(0, |sum, digit| sum * 10 + usize::from(digit - b'0'));
    *input = &input[end + 1..];
    Some(length)
}

impl std::fmt::Display for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Null => write!(f, "nil"),
            Self::Status(text) | Self::Error(text) => write!(f, "{text}"),
            Self::Integer(number) => write!(f, "{number}"),
            Self::Double(number) => write!(f, "{number}"),
            Self::Bulk(bytes) => write!(f, "\"{}\"", bytes.escape_ascii()),
            Self::Array(items) | Self::Push(items) | Self::Several(items) => {
                let items: Vec<_> = items.iter().map(Self::to_string).collect();
                write!(f, "[{}]", items.join(", "))
            }
            Self::Map(fields) => write!(f, "({} fields)", fields.len()),
        }
    }
}
