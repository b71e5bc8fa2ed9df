//! The `redlock` command, as real processes.

mod connect;
mod everyday;
mod handles;
mod lifetime;
mod operate;
mod recover;
mod run;
mod terminal;
mod topology;
mod trips;
mod upgrade;

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use redlock_harness::{Nodes, Process, eventually_blocking};

const REDLOCK: &str = env!("CARGO_BIN_EXE_redlock");

/// `program`, with `nodes` as its only setting, and with no signal ignored.
fn with_nodes(nodes: &[String], program: &str) -> Command {
    let mut command = Command::new("env");
    command.args(["--default-signal", program]).env_clear();
    command.env("PATH", std::env::var_os("PATH").unwrap()).env("REDLOCK_NODES", nodes.join(","));
    command.env("REDLOCK_ASSUME_NEW", "1");
    command
}

/// Starts `redlock` with `words`, split at spaces.
fn redlock(nodes: &Nodes, words: &str) -> Running {
    Running::start(with_nodes(&nodes.urls(), REDLOCK).args(words.split(' ')))
}

/// Starts `redlock run` with `words`, on a shell script.
fn script(nodes: &Nodes, words: &str, script: &str) -> Running {
    script_of(REDLOCK, nodes, words, script)
}

/// Like [`script`], with `program` as the command.
fn script_of(program: &str, nodes: &Nodes, words: &str, script: &str) -> Running {
    let mut command = with_nodes(&nodes.urls(), program);
    Running::start(command.arg("run").args(words.split(' ')).args(["--", "sh", "-c", script]))
}

/// Starts a holder that lasts until its standard input is closed.
fn holder(nodes: &Nodes, words: &str) -> Running {
    let mut holder = script(nodes, words, "echo holding; cat");
    holder.expect("holding");
    holder
}

fn json(nodes: &Nodes, words: &str) -> serde_json::Value {
    serde_json::from_str(&redlock(nodes, &format!("{words} --json")).finish().out).unwrap()
}

/// What a pipe has carried so far.
struct Stream(Arc<Mutex<Vec<u8>>>, JoinHandle<()>);

impl Stream {
    fn new(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let (shared, mut buffer) = (bytes.clone(), [0; 4096]);
        let reader = std::thread::spawn(move || {
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                shared.lock().extend(&buffer[..count]);
            }
        });
        Self(bytes, reader)
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock()).into_owned()
    }
}

struct Running {
    process: Process,
    out: Stream,
    err: Stream,
    /// How much of `out` has been expected.
    seen: usize,
}

#[derive(Debug)]
struct Finished {
    /// The exit status, or minus the signal that it died of.
    status: i32,
    out: String,
    err: String,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Process::spawn(command);
        let out = Stream::new(process.child().stdout.take().unwrap());
        let err = Stream::new(process.child().stderr.take().unwrap());
        Self { process, out, err, seen: 0 }
    }

    fn send(&mut self, text: &str) {
        self.process.child().stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn signal(&mut self, signal: Signal) {
        assert!(self.process.signal(signal as i32));
    }

    /// Waits for a further line of output with `text` in it, and gives the rest of that line.
    fn expect(&mut self, text: &str) -> String {
        let mut rest = None;
        eventually_blocking(&format!("it prints {text:?}"), || {
            let out = self.out.text();
            let line =
                out[self.seen..].split_once(text).and_then(|(_, rest)| rest.split_once('\n'));
            if let Some((line, after)) = line {
                (rest, self.seen) = (Some(line.trim().to_owned()), out.len() - after.len());
            }
            rest.is_some()
        });
        rest.unwrap()
    }

    /// Waits for a line such as `pid 42`.
    fn expect_pid(&mut self) -> Pid {
        Pid::from_raw(self.expect("pid ").parse().unwrap())
    }

    /// Closes its input, and waits for the end.
    fn finish(mut self) -> Finished {
        drop(self.process.child().stdin.take());
        self.expect_end()
    }

    /// Waits until it has ended and nothing has its output open.
    fn expect_end(mut self) -> Finished {
        eventually_blocking("it ends", || {
            let ended = self.process.child().try_wait().unwrap().is_some();
            ended && self.out.1.is_finished() && self.err.1.is_finished()
        });
        let status = self.process.child().wait().unwrap();
        let status = status.code().or(status.signal().map(|signal| -signal)).unwrap();
        Finished { status, out: self.out.text(), err: self.err.text() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("output: {}\nerrors: {}", self.out.text(), self.err.text());
        }
    }
}

impl Finished {
    /// Asserts the status, and that one of the outputs has `text`.
    #[track_caller]
    fn is(self, status: i32, text: &str) -> Self {
        let has_text = self.out.contains(text) || self.err.contains(text);
        assert!(self.status == status && has_text, "expected {status} and {text:?}, got {self:?}");
        self
    }
}

fn is_alive(pid: Pid) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z"))
}

fn signal(pid: Pid, signal: Signal) {
    kill(pid, signal).unwrap();
}
