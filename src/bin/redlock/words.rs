//! The library's values in the command's words. Where the library's own message would name one of
//! its methods, the one here names the flag.

use redlock::{Access, Error, LeaseInfo, Loss, Mode, NodeProblem, Problem, ResourceState};

use crate::output::join;

/// Why a node does not vote.
pub fn problem(problem: &Problem) -> String {
    match problem {
        Problem::NoInfo => "refuses INFO, which hides restarts and eviction; \
             grant +info, or risk two holders with --allow-missing-info"
            .into(),
        Problem::MissingInfo(field) => format!(
            "has no {field} in its INFO, which hides a loss of data; \
             use Redis or Valkey, or risk two holders with --allow-missing-info"
        ),
        Problem::RestartDelay => "is new or may have lost data, and --restart-delay lasts".into(),
        _ => problem.to_string(),
    }
}

/// Why a prefix is left alone.
pub fn access(access: Access) -> &'static str {
    match access {
        Access::Denied => "this ACL user may not use its keys",
        _ => "it is used with another list of nodes",
    }
}

/// Why a call failed.
pub fn error(error: &Error) -> String {
    match error {
        Error::NoQuorum { needed, nodes, problems, .. } => {
            let alike = problems.chunk_by(|a, b| a.problem == b.problem);
            let reasons: String = alike.map(reason).collect();
            format!("no quorum: {needed} of {nodes} nodes must vote{reasons}")
        }
        Error::Lost { resource, reason: Loss::HeldTooLong, .. } => {
            format!("the lock on {resource:?} is lost: --hold-at-most is reached")
        }
        Error::WouldStrand { holders, .. } => format!(
            "this would strand {}; stop them and let their locks expire first, or give --force",
            join(holders)
        ),
        _ => error.to_string(),
    }
}

fn reason(alike: &[NodeProblem]) -> String {
    format!("; {}: {}", join(alike.iter().map(|node| &node.address)), problem(&alike[0].problem))
}

/// What follows a resource's name in a sentence.
pub fn state(state: ResourceState) -> &'static str {
    match state {
        ResourceState::Held => "is held",
        ResourceState::Free => "is free",
        ResourceState::Data => "is a key with data in it, not a lock",
        ResourceState::Foreign => "is held by another library, or is some other key with a TTL",
    }
}

/// How a lease shares its resource, and what else there is to say of it.
pub fn mode(lease: &LeaseInfo) -> String {
    let mode = match lease.mode {
        Mode::Read => "shared".into(),
        Mode::Permit(permits) => format!("one of {permits} permits"),
        _ => "exclusive".to_owned(),
    };
    mode + standing(lease)
}

/// Whose a lease is, in words that do not change while it lasts.
pub fn holder(lease: &LeaseInfo) -> String {
    lease.holder.to_string() + standing(lease)
}

fn standing(lease: &LeaseInfo) -> &'static str {
    match (lease.detached, lease.broken) {
        (true, true) => ", detached, broken",
        (true, false) => ", detached",
        (false, true) => ", broken",
        (false, false) => "",
    }
}
