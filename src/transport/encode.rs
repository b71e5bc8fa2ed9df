//! Writes commands for one connection.

use std::io;

use redis::{RedisWrite, ToRedisArgs};

use super::link::Setup;
use super::script::Script;

/// What a command runs. Its keys come next, and then its arguments.
#[derive(Clone, Copy)]
pub(crate) enum Verb {
    Plain(&'static str),
    Script(&'static Script),
}

impl Verb {
    /// Whether both run the same script.
    pub fn is_same_script(self, other: Self) -> bool {
        matches!((self, other), (Self::Script(a), Self::Script(b)) if std::ptr::eq(a, b))
    }
}

/// The arguments of the command that is being written. They go straight into the connection's buffer,
/// which spares building a `redis::Cmd` for each node.
pub(crate) struct Args<'a> {
    out: &'a mut Vec<u8>,
    count: usize,
    joined: &'a mut Vec<u8>,
}

impl Args<'_> {
    #[inline]
    pub fn arg(&mut self, arg: impl ToRedisArgs) -> &mut Self {
        arg.write_redis_args(self);
        self
    }

    /// Adds text. Unlike [`Self::arg`] it is inlined, so a constant costs only a store.
    #[inline(always)]
    pub fn word(&mut self, word: &str) -> &mut Self {
        self.concat([word.as_bytes()]);
        self
    }

    /// Adds one argument, made of `parts`.
    #[inline(always)]
    fn concat<const N: usize>(&mut self, parts: [&[u8]; N]) {
        self.count += 1;
        write_length(self.out, b'$', parts.iter().map(|part| part.len()).sum());
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            self.out.extend_from_slice(part);
        }
        self.out.extend_from_slice(b"\r\n");
    }

    /// Adds text to one last argument, whose parts are separated by the byte 255, which is never in
    /// UTF-8. A script compares that much faster than many arguments.
    pub fn join(&mut self, text: &str) -> &mut Self {
        self.joined.extend_from_slice(text.as_bytes());
        self.joined.push(0xff);
        self
    }
}

impl RedisWrite for Args<'_> {
    #[inline(always)]
    fn write_arg(&mut self, arg: &[u8]) {
        self.concat([arg]);
    }

    fn writer_for_next_arg(&mut self) -> impl io::Write + '_ {
        PendingArg(scopeguard::guard(Vec::new(), |bytes| self.write_arg(&bytes)))
    }
}

/// An argument that is added when this is dropped.
struct PendingArg<B>(B);

impl<B: std::ops::DerefMut<Target = Vec<u8>>> io::Write for PendingArg<B> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes the line that announces an array or a string.
#[inline(always)]
fn write_length(out: &mut Vec<u8>, marker: u8, length: usize) {
    let digit = |number: usize| b'0' + number as u8;
    match length {
        0..10 => out.extend_from_slice(&[marker, digit(length), b'\r', b'\n']),
        10..100 => {
            out.extend_from_slice(&[marker, digit(length / 10), digit(length % 10), b'\r', b'\n']);
        }
        _ => write_long_length(out, marker, length),
    }
}

fn write_long_length(out: &mut Vec<u8>, marker: u8, length: usize) {
    out.push(marker);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

/// The bytes that a connection has yet to send.
pub(crate) struct Encoder {
    pub(super) out: Vec<u8>,
    /// What every script gets before its own arguments.
    script_args: [String; 2],
    /// What goes before every key.
    hash_tag: &'static str,
    /// The key that a Cluster is given for a script that has none, so that it knows the slot.
    absent: String,
    /// The hashes of the scripts that were sent in full. `EVAL` caches a script, so the first call
    /// needs no `SCRIPT LOAD`, no extra round trip and no extra permission.
    loaded: Vec<&'static str>,
    /// Room for [`Args::join`].
    joined: Vec<u8>,
}

impl Encoder {
    pub(super) fn new(setup: &Setup) -> Self {
        Self {
            out: Vec::new(),
            script_args: setup.script_args.clone(),
            hash_tag: setup.hash_tag,
            absent: setup.absent.clone(),
            loaded: Vec::new(),
            joined: Vec::new(),
        }
    }

    /// Writes one command. Every key that is sent to a node passes through here.
    pub fn command<'k>(
        &mut self,
        verb: Verb,
        keys: impl Iterator<Item = &'k str> + Clone,
        write_args: impl FnOnce(&mut Args),
    ) {
        let start = self.out.len();
        // Most commands have fewer than ten words, so one digit is kept for their number.
        write_length(&mut self.out, b'*', 0);
        let args = &mut Args { out: &mut self.out, count: 0, joined: &mut self.joined };
        let tag = self.hash_tag.as_bytes();
        match verb {
            Verb::Plain(name) => args.write_arg(name.as_bytes()),
            Verb::Script(script) => {
                if self.loaded.contains(&script.hash()) {
                    args.arg("EVALSHA").arg(script.hash());
                } else {
                    self.loaded.push(script.hash());
                    args.arg("EVAL").arg(script.source);
                }
                match keys.clone().count() {
                    0 if !tag.is_empty() => args.arg(1).concat([tag, self.absent.as_bytes()]),
                    count => drop(args.arg(count)),
                }
            }
        }
        for key in keys {
            args.concat([tag, key.as_bytes()]);
        }
        if matches!(verb, Verb::Script(_)) {
            args.arg(&self.script_args);
        }
        write_args(args);
        let mut joined = std::mem::take(args.joined);
        if joined.pop().is_some() {
            args.write_arg(&joined);
            joined.clear();
        }
        let words = args.count;
        self.joined = joined;
        if words < 10 {
            self.out[start + 1] += words as u8;
        } else {
            self.out.splice(start + 1..start + 2, itoa::Buffer::new().format(words).bytes());
        }
    }

    /// Writes a plain command that names no key.
    pub(super) fn keyless(&mut self, name: &'static str, rest: impl ToRedisArgs) {
        self.command(Verb::Plain(name), std::iter::empty(), |args| {
            args.arg(rest);
        });
    }

    /// The node has dropped its scripts, so each must be sent in full again.
    pub(super) fn forget_scripts(&mut self) {
        self.loaded.clear();
    }
}

#[test]
fn commands_of_any_size_are_written_as_the_redis_crate_writes_them() {
    static SCRIPT: Script = Script::new("return 1");
    let mut encoder = Encoder {
        out: Vec::new(),
        script_args: ["own".into(), "tag".into()],
        hash_tag: "{1}",
        absent: "none".into(),
        loaded: vec![SCRIPT.hash()],
        joined: Vec::new(),
    };
    let mut expected = redis::pipe();
    for size in (0..12).chain([99, 100, 1_000]) {
        let text = "x".repeat(size);
        encoder.command(Verb::Script(&SCRIPT), std::iter::repeat_n("k", size), |args| {
            args.arg(&text).arg(size).join("a").join("b");
        });
        let keys = if size == 0 { vec!["{1}none"] } else { vec!["{1}k"; size] };
        expected.cmd("EVALSHA").arg((SCRIPT.hash(), keys.len(), &keys, "own", "tag", &text, size));
        expected.arg(b"a\xffb");
    }
    assert_eq!(encoder.out, expected.get_packed_pipeline());
}
