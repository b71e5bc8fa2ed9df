//! How health and status serialize. The command's `--json` is this too, so the names are an interface.

use std::time::Duration;

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::{
    Awaited, ClientId, Health, Holder, KeyState, LeaseInfo, Mode, NodeHealth, NodeState, NodeView,
    Problem, ResourceState, Status,
};

/// Serializes a struct of the given fields.
macro_rules! fields {
    ($serializer:ident, $type:literal, { $($name:ident: $value:expr,)+ }) => {{
        let mut fields = $serializer.serialize_struct($type, [$(stringify!($name)),+].len())?;
        $(fields.serialize_field(stringify!($name), &$value)?;)+
        fields.end()
    }};
}

fn millis(span: Duration) -> u64 {
    u64::try_from(span.as_millis()).unwrap_or(u64::MAX)
}

impl Serialize for Status {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        fields!(serializer, "Status", {
            resource: self.resource,
            state: self.state(),
            leases: self.leases,
            waiters: self.waiters,
            waiting_tasks: self.waiting_tasks,
            nodes: self.nodes,
        })
    }
}

impl Serialize for ResourceState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(match self {
            Self::Held => "held",
            Self::Free => "free",
            Self::Data => "data",
            Self::Foreign => "foreign",
        })
    }
}

impl Serialize for LeaseInfo {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mode, permits) = match self.mode {
            Mode::Exclusive => ("exclusive", None),
            Mode::Read => ("shared", None),
            Mode::Permit(permits) => ("permit", Some(permits)),
        };
        fields!(serializer, "LeaseInfo", {
            holder: self.holder,
            mode: mode,
            permits: permits,
            time_left_ms: millis(self.time_left),
            held_for_ms: self.held_for.map(millis),
            broken: self.broken,
            detached: self.detached,
            nodes: self.nodes,
        })
    }
}

impl Serialize for NodeView {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (state, holders, time_left, problem) = match &self.state {
            KeyState::Free => ("free", &[][..], None, None),
            KeyState::Locked { holders, time_left } => {
                ("held", &holders[..], Some(*time_left), None)
            }
            KeyState::Foreign { time_left } => ("foreign", &[][..], Some(*time_left), None),
            KeyState::Data => ("data", &[][..], None, None),
            KeyState::Unknown(problem) => ("unknown", &[][..], None, Some(problem)),
        };
        fields!(serializer, "NodeView", {
            address: self.address,
            state: state,
            holders: holders,
            time_left_ms: time_left.map(millis),
            problem: problem,
        })
    }
}

impl Serialize for Holder {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        fields!(serializer, "Holder", {
            host: self.host,
            pid: self.pid,
            label: self.label,
        })
    }
}

impl Serialize for Health {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        fields!(serializer, "Health", {
            voting: self.voting(),
            majority: self.majority,
            spare: self.spare(),
            awaited: self.awaited,
            nodes: self.nodes,
        })
    }
}

impl Serialize for NodeHealth {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        fields!(serializer, "NodeHealth", {
            address: self.address,
            server: self.server,
            state: self.state,
            problem: self.problem,
            latency_ms: self.latency.map(|latency| latency.as_micros() as f64 / 1000.0),
            clock_offset_ms: self.clock_offset_micros.map(|offset| offset as f64 / 1000.0),
            wakes_waiters: self.wakes_waiters,
            eviction_policy: self.eviction_policy,
            blank: self.blank,
        })
    }
}

impl Serialize for NodeState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(match self {
            Self::Voting => "voting",
            Self::Repairing => "repairing",
            Self::Down => "down",
            Self::Refused => "refused",
            Self::Spare => "spare",
        })
    }
}

impl Serialize for Awaited {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        fields!(serializer, "Awaited", {
            client: self.client,
            holder: self.holder,
            time_left_ms: millis(self.time_left),
        })
    }
}

/// As its digits.
impl Serialize for ClientId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// As its message.
impl Serialize for Problem {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
