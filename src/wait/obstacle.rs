//! What the refusals of a round say about who is in the way.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::holder::Holder;
use crate::keys::Mode;
use crate::lease::Request;
use crate::membership::Nodes;
use crate::quorum::majority;
use crate::round::{Blocker, Outcome};

/// Who stands in the way of one key.
pub(super) struct Obstacle {
    /// The key's position in the request.
    pub position: usize,
    /// The value that the most nodes reported.
    pub value: String,
    /// Whether a majority reported it, in the same company, so that it is no mere split vote.
    pub certain: bool,
    /// Whether it is another library's, whose release wakes nobody.
    pub foreign: bool,
    pub holder: Option<Holder>,
    /// When the first of the reported entries expires.
    pub expires_in: Duration,
}

impl Obstacle {
    /// The weightiest obstacle among blocked rounds, if they name any.
    ///
    /// # Errors
    /// If waiting would be pointless: the key holds data, or a semaphore of another size.
    pub fn find(
        nodes: &Nodes,
        request: &Request,
        blocked: &[(usize, Outcome)],
    ) -> Result<Option<Self>> {
        let names = &nodes.names;
        let mut found: Option<Self> = None;
        for (position, Outcome { votes, .. }) in blocked {
            let resource = || names.resource(&request.keys[*position]);
            let entries = || {
                votes.blockers.iter().filter_map(|blocker| match blocker {
                    Blocker::Entry { value, left, checksum } => Some(((value, *checksum), *left)),
                    _ => None,
                })
            };
            let count = |seen| entries().filter(|(other, _)| *other == seen).count();
            let Some((seen @ (value, _), _)) = entries().max_by_key(|(seen, _)| count(*seen))
            else {
                if votes.blockers.contains(&Blocker::Data) && votes.problems.is_empty() {
                    return Err(Error::NotALock { resource: resource() });
                }
                continue;
            };
            let entry = names.parse(value);
            if let (Mode::Permit(ours), Some(Mode::Permit(theirs))) =
                (request.mode, entry.as_ref().map(|entry| entry.mode))
                && ours != theirs
            {
                return Err(Error::PermitsMismatch { name: resource(), ours, theirs });
            }
            let obstacle = Self {
                position: *position,
                value: value.clone(),
                certain: count(seen) >= majority(votes.tally.nodes),
                foreign: entry.is_none(),
                holder: entry.and_then(|entry| entry.holder()),
                expires_in: entries().map(|(_, left)| left).min().unwrap_or_default(),
            };
            if found.as_ref().is_none_or(|found| obstacle.certain && !found.certain) {
                found = Some(obstacle);
            }
        }
        Ok(found)
    }
}

/// The positions of the keys whose rounds were blocked, in rising order.
pub(super) fn positions(blocked: &[(usize, Outcome)]) -> Vec<usize> {
    blocked.iter().map(|(position, _)| *position).collect()
}

/// The error for a key that someone else has.
pub(super) fn held(
    nodes: &Nodes,
    request: &Request,
    position: usize,
    holder: Option<Holder>,
) -> Error {
    Error::Held { resource: nodes.names.resource(&request.keys[position]), holder }
}
