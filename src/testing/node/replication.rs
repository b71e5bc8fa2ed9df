//! A server's place in replication: its role, and the ids that name the history of its data.

/// What `INFO replication` shows. Callers draw the new ids, because a node has no dice.
#[derive(Debug, Clone)]
pub struct Replication {
    /// `master_replid`.
    id: u128,
    /// `master_replid2`: the id before the last promotion, or zero.
    former_id: u128,
    is_replica: bool,
    replicas: usize,
    /// Whether a replica has stopped acknowledging, though it is still connected.
    has_silent_replica: bool,
    has_backlog: bool,
}

impl Replication {
    /// A master that has never had a replica.
    pub(super) fn new(id: u128) -> Self {
        Self {
            id,
            former_id: 0,
            is_replica: false,
            replicas: 0,
            has_silent_replica: false,
            has_backlog: false,
        }
    }

    /// Whether the server follows another, and so refuses writes.
    pub fn is_replica(&self) -> bool {
        self.is_replica
    }

    /// What `INFO` gives as `master_replid`.
    pub fn id(&self) -> String {
        format!("{:040x}", self.id)
    }

    /// A replica connects. If that takes a new backlog, the history starts afresh as `new_id`.
    pub fn attach_replica(&mut self, new_id: u128) {
        self.replicas += 1;
        if !self.has_backlog {
            (self.id, self.former_id, self.has_backlog) = (new_id, 0, true);
        }
    }

    /// A replica leaves. The backlog stays.
    pub fn detach_replica(&mut self) {
        self.replicas = self.replicas.saturating_sub(1);
    }

    /// A replica that is cut off has missed an acknowledgement.
    pub fn miss_replica(&mut self) {
        self.has_silent_replica = true;
    }

    /// `repl-backlog-ttl` runs out, which matters only to a master with no replica.
    pub fn free_backlog(&mut self, new_id: u128) {
        if self.has_backlog && self.replicas == 0 && !self.is_replica {
            (self.id, self.former_id, self.has_backlog) = (new_id, 0, false);
        }
    }

    /// `REPLICAOF host port`. The ids and the data stay until the resync.
    pub fn demote(&mut self) {
        self.is_replica = true;
    }

    /// `REPLICAOF NO ONE`.
    pub fn promote(&mut self, new_id: u128) {
        if self.is_replica {
            (self.id, self.former_id) = (new_id, self.id);
            (self.is_replica, self.replicas) = (false, 0);
        }
    }

    /// The state of a replica after a full resync from this server.
    pub(super) fn follower(&self) -> Self {
        Self { is_replica: true, has_backlog: true, ..Self::new(self.id) }
    }

    pub(super) fn info(&self) -> String {
        let silent = if self.has_silent_replica { "slave0:state=online,lag=2\r\n" } else { "" };
        format!(
            "role:{}\r\nconnected_slaves:{}\r\n{silent}master_replid:{:040x}\r\nmaster_replid2:{:040x}\r\n\
             repl_backlog_active:{}\r\n",
            if self.is_replica { "slave" } else { "master" },
            self.replicas,
            self.id,
            self.former_id,
            u8::from(self.has_backlog),
        )
    }
}
