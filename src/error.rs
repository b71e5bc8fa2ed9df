//! What can go wrong, for a call and for a node.

use std::fmt;
use std::time::Duration;

use crate::holder::{Awaited, Holder};

/// The result of a call to this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Someone else has the resource.
    #[error("{resource:?} is held{}", by(holder))]
    #[non_exhaustive]
    Held {
        /// The resource's name.
        resource: String,
        /// Who has it or is next in line, if that is a client of this library.
        holder: Option<Holder>,
    },
    /// Too few nodes could vote.
    #[error("no quorum: {needed} of {nodes} nodes must vote{}", list(problems))]
    #[non_exhaustive]
    NoQuorum {
        /// The size of a majority.
        needed: usize,
        /// How many nodes are listed.
        nodes: usize,
        /// The reason for each node that did not vote.
        problems: Vec<NodeProblem>,
    },
    /// The lease has ended. It does not come back.
    #[error("the lock on {resource:?} is lost: {reason}")]
    #[non_exhaustive]
    Lost {
        /// The resource's name; the first one, for a guard over several.
        resource: String,
        /// What ended the lease.
        reason: Loss,
    },
    /// The nodes agreed, but so late that no validity was left.
    #[error(
        "locking {resource:?} took {elapsed:?}, which leaves nothing of a TTL of {ttl:?}; use a longer TTL"
    )]
    #[non_exhaustive]
    TooSlow {
        /// The resource's name.
        resource: String,
        /// The TTL that was asked for.
        ttl: Duration,
        /// How long the last attempt took.
        elapsed: Duration,
    },
    /// The resource's key holds something else. It was left untouched.
    #[error(
        "the key for {resource:?} holds data that is not a lock of this library; use another name or a key prefix"
    )]
    #[non_exhaustive]
    NotALock {
        /// The resource's name.
        resource: String,
    },
    /// Callers disagree about the size of a semaphore.
    #[error(
        "semaphore {name:?} is in use with {theirs} permits, not {ours}; all callers must give the same number"
    )]
    #[non_exhaustive]
    PermitsMismatch {
        /// The semaphore's name.
        name: String,
        /// The number that this caller gave.
        ours: usize,
        /// The number that the present holders gave.
        theirs: usize,
    },
    /// A [`store`](crate::store) helper was given the key of a lock, or a value that would make a
    /// key with a TTL pass for one. Nothing was changed.
    #[error(
        "the key {key:?} is a lock or would pass for one, so a value there would vanish; give locks and data different names, or the locks a prefix"
    )]
    #[non_exhaustive]
    IsALock {
        /// The key in the store.
        key: String,
    },
    /// A [`store`](crate::store) helper has seen a higher fencing token.
    #[error("fencing token {token} is stale: the store has seen {newest}")]
    #[non_exhaustive]
    Stale {
        /// The token that was refused.
        token: u64,
        /// The highest token that the store has seen for the key.
        newest: u64,
    },
    /// The connection given to a [`store`](crate::store) helper failed.
    #[error("the store failed: {0}")]
    Store(#[from] redis::RedisError),
    /// [`reset`](crate::Redlock::reset) or [`resize`](crate::Redlock::resize) would leave clients
    /// without a deployment.
    #[error(
        "this would strand {}; give them the new list, or stop them and let their locks expire",
        names(holders)
    )]
    #[non_exhaustive]
    WouldStrand {
        /// The processes that hold locks on the nodes, or are connected to them.
        holders: Vec<Holder>,
    },
    /// An argument or a setting is wrong. The message gives the limit.
    #[error("{0}")]
    Invalid(String),
    /// The client has [too many](crate::limits::MAX_PENDING) acquisitions under way, or holds as
    /// many leases as it can renew in time. The leases that it holds are not affected.
    #[error(
        "this client is overloaded: it has {} acquisitions under way, or as many leases as it can renew; release some, or use longer TTLs",
        crate::limits::MAX_PENDING
    )]
    Overloaded,
    /// An async method was polled outside Tokio.
    #[error("this call needs a Tokio runtime; programs without one can use redlock::blocking")]
    NoRuntime,
    /// The client's background thread could not start.
    #[error("cannot start the background thread: {0}")]
    Thread(std::sync::Arc<std::io::Error>),
}

fn by(holder: &Option<Holder>) -> String {
    holder.iter().map(|holder| format!(" by {holder}")).collect()
}

/// The first few of `holders`, and how many more there are.
fn names(holders: &[impl ToString]) -> String {
    const SHOWN: usize = 5;
    let mut names: Vec<String> = holders.iter().take(SHOWN).map(ToString::to_string).collect();
    names.extend((holders.len() > SHOWN).then(|| format!("and {} more", holders.len() - SHOWN)));
    names.join("; ")
}

fn list(problems: &[NodeProblem]) -> String {
    problems.chunk_by(|a, b| a.problem == b.problem).fold(String::new(), |text, same| {
        let addresses: Vec<&str> = same.iter().map(|node| node.address.as_str()).collect();
        format!("{text}; {}: {}", addresses.join(", "), same[0].problem)
    })
}

/// Returns [`Error::Invalid`] with the given message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// What ended a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Loss {
    /// Its validity ran out.
    #[error("its validity ran out")]
    Expired,
    /// It reached the limit set with `hold_at_most`.
    #[error("it reached its hold_at_most limit")]
    HeldTooLong,
    /// The nodes no longer have its key.
    #[error("the nodes no longer have it")]
    Gone,
    /// An operator broke it.
    #[error("an operator broke it")]
    Broken,
    /// The guard was inherited through `fork`. The lease stays the parent process's.
    #[error("it belongs to the process from which this one was forked")]
    Forked,
    /// The [`Handle`](crate::Handle) has already been resumed.
    #[error("its handle has already been used")]
    Resumed,
}

/// A node that did not vote, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeProblem {
    /// The node's address, without credentials.
    pub address: String,
    /// What is wrong with it.
    pub problem: Problem,
}

impl fmt::Display for NodeProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.address, self.problem)
    }
}

/// Why a node does not vote. Each message says what to do, where there is something to do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// The first connection is not up yet, or the one that replaces it.
    #[error("no answer yet")]
    Connecting,
    /// The connection could not be made, or broke.
    #[error("unreachable ({0})")]
    Unreachable(String),
    /// The node's name could not be resolved.
    #[error("its name does not resolve ({0})")]
    Unresolved(String),
    /// The node answers, but a round trip takes this long.
    #[error(
        "a round trip takes {0:.0?}, which is longer than the node timeout; raise that timeout"
    )]
    Distant(Duration),
    /// The node is reading its data from disk, or from its primary.
    #[error("is loading its data")]
    Loading,
    /// The node is running a long script or function of another client's.
    #[error("is busy with another client's script; wait, or end that with SCRIPT KILL")]
    Busy,
    /// Something speaks the Redis protocol there, but not RESP3.
    #[error(
        "does not take HELLO 3, so it is older than Redis 6 or is a proxy such as Twemproxy; list the servers themselves"
    )]
    NoHello,
    /// The server has this version, which lacks commands that the library needs.
    #[error("runs Redis {0}, and 6.2 or later is needed")]
    Outdated(String),
    /// The [provider](crate::Builder::credentials) gave no credentials.
    #[error("cannot get credentials: {0}")]
    Credentials(String),
    /// The node is not answering.
    #[error("no answer within the node timeout")]
    Timeout,
    /// Something accepted the connection, but did not greet as Redis does.
    #[error(
        "no Redis greeting ({0}); check the port, and that the URL has rediss:// if the port uses TLS and redis:// if not"
    )]
    Handshake(String),
    /// The node's certificate was refused, or it refused ours.
    #[error("TLS failed: {0}")]
    Tls(String),
    /// The node refused the user name or password.
    #[error("authentication failed; check the user name and password")]
    Authentication,
    /// The ACL user lacks a permission.
    #[error("the ACL user has no permission for {0}; grant it with ACL SETUSER")]
    Permission(String),
    /// The server lacks these commands.
    #[error("has no {0} command; remove the rename-command line from its configuration")]
    Disabled(String),
    /// This key of the library's own holds something that the library did not write.
    #[error("has rubbish in the library's own key {0:?}; delete that key")]
    Rubbish(String),
    /// The node refuses `INFO`.
    #[error(
        "refuses INFO, so restarts and eviction cannot be seen; grant the permission +info, or opt out with allow_missing_info"
    )]
    NoInfo,
    /// The node's `INFO` lacks this field.
    #[error(
        "has no {0} in its INFO, so a loss of data cannot be seen; use Redis or Valkey, or opt out with allow_missing_info"
    )]
    MissingInfo(String),
    /// The node keeps evicting keys, under this policy. It votes again once it has stopped.
    #[error(
        "keeps evicting keys (maxmemory-policy is {0}); raise maxmemory, move other data off it, or set maxmemory-policy to noeviction"
    )]
    Evicts(String),
    /// The node is a replica.
    #[error("is a replica; list independent masters")]
    Replica,
    /// The node is a Sentinel, for which this is the URL.
    #[error("is a Sentinel; use the URL {0}")]
    Sentinel(String),
    /// The node is part of a Redis Cluster, for which this is the URL.
    #[error("is a Cluster node; use the one URL {0}")]
    ClusterNode(String),
    /// A Sentinel or Cluster URL does not fit the servers that it names.
    #[error("cannot be found, because {0}; check the URL")]
    Misdirected(String),
    /// Too few Sentinels, or primaries of the Cluster, have lately said which server is the node's.
    #[error("has no confirmed primary: {0}")]
    Unconfirmed(String),
    /// The node's server has become a replica, or has lost its slot or its address to another.
    #[error("is changing servers: the last one is no longer its primary")]
    Moved,
    /// The node is a slot of a Cluster, and is being migrated.
    #[error("is being migrated; if that has stopped halfway, run redis-cli --cluster fix")]
    Migrating,
    /// The node is listed under another name too.
    #[error("is the same server as {0} and counts once; list independent masters")]
    Duplicate(String),
    /// The node's mark was written by a later release.
    #[error("has a mark in format {0}, newer than this release reads; upgrade this client")]
    NewerFormat(u32),
    /// The key for the node's mark holds something else.
    #[error(
        "its key <prefix>__redlock:mark holds something that is not a mark; delete that key or use another prefix"
    )]
    BadMark,
    /// The nodes were set up for a list of another length.
    #[error(
        "the nodes are set up as {theirs}, but this client lists {ours}; give it the list that the other clients have"
    )]
    OtherSize {
        /// How many nodes this client lists.
        ours: usize,
        /// How many the marks say.
        theirs: usize,
    },
    /// The list mixes nodes that were set up apart.
    #[error(
        "the list mixes nodes of two deployments; give this client the list that the others have"
    )]
    MixedDeployments,
    /// Other clients have replaced nodes of this list, and too few of its nodes are left.
    #[error(
        "belongs to a deployment that has moved to nodes outside this list; give this client the list that the others have"
    )]
    Superseded,
    /// The node may have lost data, and live leases are being copied to it.
    #[error("is new or may have lost data, and is being repaired")]
    Repairing,
    /// A majority is new or has lost data, and holders are being given time to put their locks back.
    #[error("is new or has lost data along with a majority; locking resumes within seconds")]
    Recovering,
    /// A majority has lost data, and these clients have not put their locks back.
    #[error(
        "has lost data along with a majority, and waits for {}, which may hold locks. Only if a client is surely dead, end that wait with: redlock forget CLIENT",
        names(.0)
    )]
    Awaiting(Vec<Awaited>),
    /// The node is listed beyond the deployment's number of nodes.
    #[error("is a spare; run resize once every client lists it, or take it off the list")]
    Spare,
    /// The node needs repair, but too few others answer.
    #[error(
        "is new or may have lost data, and too few other nodes answer to repair it; bring them back. Only if they are gone for good, force a reset"
    )]
    AwaitingPeers,
    /// A majority lost data, and `restart_delay` has not passed.
    #[error("is new or may have lost data, and is waiting out restart_delay")]
    RestartDelay,
    /// Clients with another list have given this node's place to another node.
    #[error(
        "has been replaced by a node on other clients' lists; give all clients the same list, and run resize if this node is on it"
    )]
    Displaced,
    /// The node's standing changed during the round.
    #[error("its standing changed during the round")]
    Changed,
    /// The node has fallen too far behind the others.
    #[error("is too far behind with its requests")]
    Backlog,
    /// The node's reply was [too large](crate::limits::MAX_REPLY_BYTES) to read.
    #[error("sent a reply of over 64 MiB, or a line of over 64 KiB")]
    Oversized,
    /// The node answered with an error, such as full memory.
    #[error("answered {0:?}")]
    Reply(String),
}

impl Problem {
    /// Whether the node refused a write because its memory is full.
    pub fn is_out_of_memory(&self) -> bool {
        // Some servers wrap the code of an error in a script in a message of their own.
        matches!(self, Self::Reply(reply) if reply.contains("OOM command not allowed"))
    }

    /// Whether waiting cannot help, because someone must change a setting.
    pub(crate) fn needs_operator(&self) -> bool {
        use Problem::*;
        matches!(
            self,
            Tls(_)
                | Authentication
                | Permission(_)
                | Disabled(_)
                | Rubbish(_)
                | Superseded
                | NoHello
                | Outdated(_)
                | NoInfo
                | MissingInfo(_)
                | Evicts(_)
                | Replica
                | Sentinel(_)
                | ClusterNode(_)
                | Misdirected(_)
                | Duplicate(_)
                | NewerFormat(_)
                | BadMark
                | OtherSize { .. }
                | MixedDeployments
        )
    }
}
