//! The client processes of a run, as the run sees them.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};

use redlock_harness::{PATIENCE, Process};

use super::client::{BRIEF, Brief};
use super::faults::Kind;
use super::log::Log;
use crate::history::What;

/// The client processes in a run.
pub const CLIENTS: usize = 4;
/// The tasks in each.
pub const WORKERS: usize = 3;

pub struct Client {
    brief: Brief,
    log: Log,
    running: Option<(Process, JoinHandle<()>)>,
}

impl Client {
    pub fn start(brief: Brief, log: Log) -> Self {
        let running = None;
        let mut client = Self { brief, log, running };
        client.spawn();
        client
    }

    pub fn strike(&mut self, kind: Kind) {
        match (kind, &mut self.running) {
            (Kind::FreezeClient, Some((process, _))) => process.freeze(),
            _ => self.kill(),
        }
    }

    pub fn heal(&mut self) {
        match &mut self.running {
            Some((process, _)) => process.thaw(),
            None => self.spawn(),
        }
    }

    /// Asks the client to finish the requests that it has begun.
    pub fn stop(&mut self) {
        if let Some((process, _)) = &mut self.running {
            drop(process.child().stdin.take());
        }
    }

    /// Waits for a stopped client to exit, and for its last report.
    pub fn join(mut self) {
        if !self.log.clone().wait(PATIENCE, || self.has_exited()) {
            self.complain("did not finish its requests and shut down");
        }
        self.kill();
    }

    fn spawn(&mut self) {
        let brief = serde_json::to_string(&self.brief).expect("a brief has only plain data");
        let used = self.brief.workers.end;
        self.brief.workers = used..used + WORKERS;
        let mut command = Command::new(std::env::current_exe().expect("no path to this program"));
        command.env(BRIEF, brief);
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let output = process.child().stdout.take().expect("it is piped");
        let log = self.log.clone();
        let reader = thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                log.add(serde_json::from_str(&line).expect("a bad report"));
            }
        });
        self.running = Some((process, reader));
    }

    fn has_exited(&mut self) -> bool {
        let mut running = self.running.iter_mut();
        running.all(|(process, _)| matches!(process.child().try_wait(), Ok(Some(_))))
    }

    fn kill(&mut self) {
        let Some((mut process, reader)) = self.running.take() else {
            return;
        };
        if let Ok(Some(status)) = process.child().try_wait()
            && !status.success()
        {
            self.complain(&format!("crashed with {status}"));
        }
        drop(process);
        reader.join().expect("its reports were unreadable");
    }

    fn complain(&self, what: &str) {
        let what = format!("client {} {what}", self.brief.client);
        self.log.note(What::Unexpected(what));
    }
}
