//! What the simulation knows of the library's own keys, as docs/keys.md describes them.

use serde::Deserialize;

use super::node::Node;

/// What the name of each starts with.
pub(super) const OWN: &str = "__redlock:";
const MARK: &[u8] = b"__redlock:mark";
const ANNEX: &[u8] = b"__redlock:annex";
const REGISTER: &[u8] = b"__redlock:register";

#[derive(Debug, Deserialize)]
pub(super) struct Mark {
    /// The size of its deployment.
    pub nodes: usize,
    pub nonce: u64,
    run: String,
    #[serde(rename = "in")]
    roster: Option<Roster>,
    out: Option<Out>,
    /// Whether it was written on this run of the server, in this history of its data.
    #[serde(skip)]
    pub is_current: bool,
}

#[derive(Debug, Deserialize)]
struct Roster {
    deployment: u64,
    /// The generation, nonce and address of each occupant.
    seats: Vec<(u64, u64, String)>,
}

#[derive(Debug, Deserialize)]
struct Out {
    cause: Cause,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Cause {
    Empty,
    Restarted,
    Displaced,
    Reset,
}

impl Mark {
    pub fn read(node: &Node) -> Option<Self> {
        let mark: Self = serde_json::from_slice(node.string(MARK)?).ok()?;
        let annex = node.string(ANNEX).map(String::from_utf8_lossy);
        let is_current = mark.run == node.run_id()
            && !node.replication.is_replica()
            && annex.is_none_or(|annex| annex.contains(&node.replication.id()));
        Some(Self { is_current, ..mark })
    }

    /// The deployment that it is in, unless it is out.
    pub fn deployment(&self) -> Option<u64> {
        self.roster.as_ref().map(|roster| roster.deployment)
    }

    /// Whether it says that the node is out, and may lack leases.
    pub fn admits_a_loss(&self) -> bool {
        self.out.as_ref().is_some_and(|out| out.cause != Cause::Displaced)
    }

    /// Whether its roster gives a seat to the node with `nonce`.
    pub fn seats(&self, nonce: u64) -> bool {
        self.roster.iter().flat_map(|roster| &roster.seats).any(|seat| seat.1 == nonce)
    }
}

/// The exclusive tokens that `node` has on resources.
pub(super) fn tokens(node: &Node) -> Vec<Vec<u8>> {
    let resources = node.keys().filter(|(key, _)| !key.starts_with(OWN.as_bytes()));
    let values = resources.filter_map(|(key, _)| node.string(key));
    values.filter(|value| value.starts_with(b"rlk1:0:x:")).map(<[u8]>::to_vec).collect()
}

/// The labels of the processes of which `node` has an enrolment or an exclusive token.
pub(super) fn holders_on_record(node: &Node) -> Vec<String> {
    let tokens = tokens(node);
    let records = tokens.iter().map(Vec::as_slice).chain(node.unexpired(REGISTER));
    let label = |record| Some(str::from_utf8(record).ok()?.rsplit_once('/')?.1.to_owned());
    records.filter_map(label).collect()
}
