//! The command line, and the client that it describes.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ContextValue;
use clap::{CommandFactory, Parser, Subcommand, ValueHint};
use clap_complete::Shell;
use redlock::config::parse_duration as duration;
use redlock::limits::MAX_TTL;
use redlock::{Builder, ClientId, Config, Redlock};

use crate::exit::{self, Failure};

/// The library's default.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(5);
const DURATIONS: &str = "Durations read like 30s, 500ms or '1m 30s'. A bare number is seconds.";

/// Locks across machines, on a majority of independent Redis masters
#[derive(Parser)]
#[command(name = "redlock", version, after_help = DURATIONS)]
pub struct Args {
    #[command(subcommand)]
    pub action: Action,
    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a command under a lock: flock, across machines
    #[command(after_help = format!("{DURATIONS}

The exit status is the command's, or: 75 held or timed out, 69 no quorum, 70 lock lost, 2 usage,
126 cannot run, 127 not found. The command gets its fencing token in REDLOCK_FENCING_TOKEN."))]
    Run(Job),
    /// Take a lock that outlasts this process, and print its handle for release
    #[command(after_help = format!("{DURATIONS}

Nothing renews the lock. The exit status is 0, or: 75 held or timed out, 69 no quorum, 2 usage."))]
    Acquire(Detached),
    /// Free the lock behind a handle; exit with 70 if it had expired, or was broken or released
    Release {
        /// What acquire printed, or - to read it from standard input
        handle: String,
    },
    /// Show who holds a resource, who waits for it, and what each node has
    Status {
        /// The resource's name
        #[arg(value_parser = resource)]
        resource: String,
        #[command(flatten)]
        format: Format,
    },
    /// Show the resources that are locked
    List(List),
    /// Check every node and say how to fix what is wrong; exit with 1 on a problem
    Doctor {
        /// Check only --prefix, and so scan no node
        #[arg(long)]
        only: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Have every node vote again, under every prefix; exit with 1 unless they all do
    Repair(Repair),
    /// End a recovery's wait for a dead client. If it still runs, there can be two holders
    Forget {
        /// The id that doctor or the error gives
        #[arg(id = "CLIENT", value_parser = client_id)]
        client: ClientId,
    },
    /// Make the listed nodes the whole deployment, with no lease lost
    Resize,
    /// End a stuck holder's lease; the resource is free once its validity has run out
    Break {
        /// The resource's name
        #[arg(value_parser = resource)]
        resource: String,
        /// Free it at once. A holder that still runs then overlaps with the next
        #[arg(long)]
        now: bool,
    },
    /// Make the listed nodes a new deployment, after losing too many for good
    Reset {
        /// Do not ask for confirmation
        #[arg(short, long)]
        yes: bool,
        /// Go on even if that strands clients of the old list, which can give two holders
        #[arg(long)]
        force: bool,
    },
    /// Print a completion script for a shell
    Completions { shell: Shell },
}

/// Which lock to take, and how long to wait for it.
#[derive(clap::Args)]
pub struct Wanted {
    /// Fail rather than wait for a holder
    #[arg(short, long, aliases = ["nb", "nonblocking"])]
    pub nonblock: bool,
    /// Fail after waiting this long for a holder
    #[arg(short, long, alias = "timeout", value_name = "D", value_parser = duration)]
    pub wait: Option<Duration>,
    /// The exit status when -n or -w gives up
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = exit::HELD)]
    pub conflict_exit_code: u8,
    /// Share the lock with other -s callers
    #[arg(short, long, overrides_with = "exclusive")]
    pub shared: bool,
    /// Share it with nobody, which is the default
    #[arg(short = 'x', long, short_alias = 'e')]
    exclusive: bool,
    /// Do not say whom it waits for, or who holds the lock when it gives up
    #[arg(short, long)]
    pub quiet: bool,
    /// What to lock: all of them or none
    #[arg(value_name = "RESOURCE", required = true, value_parser = resource)]
    pub resources: Vec<String>,
}

#[derive(clap::Args)]
pub struct Job {
    /// How long the lock lasts if this process dies, unless --hold-at-least keeps it longer; it is
    /// renewed meanwhile
    #[arg(long, value_name = "D", default_value = "30s", value_parser = duration)]
    pub ttl: Duration,
    #[command(flatten)]
    pub wanted: Wanted,
    /// Keep others out this long from the start, even if the command fails or this process is killed;
    /// `break --now` ends that sooner
    #[arg(long, value_name = "D", value_parser = duration)]
    pub hold_at_least: Option<Duration>,
    /// Keep others out this long after the command ends, but only if it succeeded
    #[arg(long, value_name = "D", value_parser = duration)]
    pub cooldown: Option<Duration>,
    /// End the command, and the lock, within this long
    #[arg(long, value_name = "D", value_parser = duration)]
    pub hold_at_most: Option<Duration>,
    /// The program and its arguments. No shell is involved
    #[arg(last = true, required = true, value_hint = ValueHint::CommandName)]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Detached {
    /// How long the lock lasts unless it is released
    #[arg(long, value_name = "D", default_value = "1h", value_parser = duration)]
    pub ttl: Duration,
    #[command(flatten)]
    pub wanted: Wanted,
    #[command(flatten)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct List {
    /// Only the names that match it, with *, ? and [a-z] as in a shell; put it in quotes
    #[arg(value_parser = resource)]
    pub pattern: Option<String>,
    /// Only the resources that someone waits for
    #[arg(long)]
    pub contended: bool,
    /// Only the leases that have been held this long
    #[arg(long, value_name = "D", value_parser = duration)]
    pub older_than: Option<Duration>,
    /// Show it anew every second, until interrupted
    #[arg(long)]
    pub watch: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct Repair {
    /// Repair only --prefix, and take the listed nodes for its own
    #[arg(long)]
    pub only: bool,
    /// Leave this prefix out; may be repeated
    #[arg(long, value_name = "PREFIX", conflicts_with = "only")]
    pub skip: Vec<String>,
    /// Give up after this long
    #[arg(short, long, value_name = "D", value_parser = duration)]
    pub wait: Option<Duration>,
}

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// The library reads these values, and the variables that stand in for them.
#[derive(clap::Args)]
#[command(
    next_help_heading = "Nodes (each is also a variable, like REDLOCK_NODES or REDLOCK_TLS_CA)"
)]
pub struct Flags {
    /// URLs (redis://, redis+sentinel://, redis+cluster://) or host:port, separated by commas, spaces or newlines
    #[arg(long, global = true)]
    nodes: Option<OsString>,
    /// Goes before every key
    #[arg(long, global = true)]
    prefix: Option<OsString>,
    /// Shown to whoever asks who holds the lock
    #[arg(long, global = true)]
    label: Option<OsString>,
    /// File with the nodes' password or token, which is read for every connection
    #[arg(long, global = true, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// How long a node may be silent before it counts as down [default: 500ms]
    #[arg(long, global = true, value_name = "D")]
    node_timeout: Option<OsString>,
    /// How long a node's name may take to resolve [default: 5s]
    #[arg(long, global = true, value_name = "D")]
    connect_timeout: Option<OsString>,
    /// How long to wait for a majority of nodes, while waiting for a holder [default: 5s, or -w if longer]
    #[arg(long, global = true, value_name = "D")]
    outage_timeout: Option<OsString>,
    /// PEM file of the CAs, or the nodes' own certificates, to trust in place of the system's
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The name that the nodes' certificates must have, in place of their hosts
    #[arg(long, global = true, value_name = "NAME")]
    tls_server_name: Option<OsString>,
    /// PEM file of a client certificate
    #[arg(long, global = true, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// PEM file of its key, unless that is in the certificate's file
    #[arg(long, global = true, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Grant nothing for this long after a majority has lost its data
    #[arg(long, global = true, value_name = "D")]
    restart_delay: Option<OsString>,
    /// Skip the 2 s pause before the first lock on empty nodes. Only for tests: after a real loss of
    /// data it can give two holders
    #[arg(long, global = true)]
    assume_new: bool,
    /// Let nodes vote even while they keep evicting keys, which can give two holders
    #[arg(long, global = true)]
    allow_eviction: bool,
    /// Let nodes vote that refuse INFO, which can give two holders
    #[arg(long, global = true)]
    allow_missing_info: bool,
}

/// The settings from the flags and the environment.
pub struct Client(Config);

impl Args {
    /// Parses the process's arguments, or exits with help or a usage error.
    pub fn read() -> Self {
        Self::try_parse().unwrap_or_else(|mut error| {
            // A list of nodes that was not quoted spills into other arguments, which clap repeats.
            let secret = error.context().filter_map(|(kind, value)| {
                let text = value.to_string();
                (text.contains("://") || text.contains('@')).then_some(kind)
            });
            for kind in secret.collect::<Vec<_>>() {
                error.insert(kind, ContextValue::String("<a URL>".into()));
            }
            error.exit()
        })
    }

    pub fn completions(shell: Shell) -> String {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::command(), "redlock", &mut script);
        String::from_utf8_lossy(&script).into_owned()
    }
}

impl Flags {
    /// A flag wins over its variable.
    pub fn resolve(self) -> Result<Client, Failure> {
        let on = |given: bool| given.then(|| "true".into());
        let flags = [
            ("--nodes", self.nodes),
            ("--prefix", self.prefix),
            ("--label", self.label),
            ("--password-file", self.password_file.map(OsString::from)),
            ("--node-timeout", self.node_timeout),
            ("--connect-timeout", self.connect_timeout),
            ("--outage-timeout", self.outage_timeout),
            ("--tls-ca", self.tls_ca.map(OsString::from)),
            ("--tls-server-name", self.tls_server_name),
            ("--tls-cert", self.tls_cert.map(OsString::from)),
            ("--tls-key", self.tls_key.map(OsString::from)),
            ("--restart-delay", self.restart_delay),
            ("--assume-new", on(self.assume_new)),
            ("--allow-eviction", on(self.allow_eviction)),
            ("--allow-missing-info", on(self.allow_missing_info)),
        ];
        let mut config = Config::default();
        for (flag, value) in flags {
            value.into_iter().try_for_each(|value| config.set(flag, value))?;
        }
        Ok(Client(config.or_env()?))
    }
}

impl Wanted {
    /// How long to wait for a holder, if there is a limit.
    pub fn patience(&self) -> Option<Duration> {
        if self.nonblock { Some(Duration::ZERO) } else { self.wait }
    }
}

impl Client {
    /// Gives `flag` this value, unless the user has given it one.
    pub fn or(self, flag: &str, value: &str) -> Result<Self, Failure> {
        Ok(Self(self.0.or(flag, value)?))
    }

    /// Has a long `-w` cover the nodes being away, too.
    pub fn waiting_for(self, wanted: &Wanted) -> Result<Self, Failure> {
        match wanted.patience().filter(|&limit| limit > OUTAGE_TIMEOUT) {
            Some(limit) => {
                self.or("--outage-timeout", &limit.min(MAX_TTL).as_secs_f64().to_string())
            }
            None => Ok(self),
        }
    }

    pub fn prefix(&self) -> &str {
        self.0.prefix()
    }

    /// A client that locks and repairs.
    pub fn connect(&self) -> Result<Redlock, Failure> {
        self.build(self.0.builder()?)
    }

    /// A client that changes nothing on any node.
    pub fn observer(&self) -> Result<Redlock, Failure> {
        self.build(self.0.builder()?.read_only())
    }

    fn build(&self, builder: Builder) -> Result<Redlock, Failure> {
        let hint =
            "no nodes are given; give --nodes or REDLOCK_NODES, such as a:6379,b:6379,c:6379";
        Ok(builder.build(self.0.nodes().map_err(|_| Failure::usage(hint))?)?)
    }
}

/// Takes the id with the comma that follows it in messages, too.
fn client_id(text: &str) -> Result<ClientId, &'static str> {
    let id = text.trim().trim_end_matches(',').parse();
    id.map_err(|_| "expected the 16 hexadecimal digits that follow \"client\" in redlock doctor")
}

/// Refuses what is surely the rest of a list of nodes, before its password can become a key.
fn resource(text: &str) -> Result<String, &'static str> {
    match text.split_once("://").and_then(|(scheme, _)| scheme.split('+').next()) {
        Some("redis" | "rediss" | "valkey" | "valkeys" | "unix") => {
            Err("this is a node; put the whole of --nodes in quotes, or use commas")
        }
        _ => Ok(text.into()),
    }
}
