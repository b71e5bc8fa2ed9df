//! `status` and `list`.

use redlock::{Holder, KeyState, LeaseInfo, Mode, NodeView, Redlock, Status};
use serde_json::{Value, json};

use crate::args::Format;
use crate::exit::Outcome;
use crate::output::{brief, join, print_json, print_lines, table};
use crate::words;

pub async fn status(redlock: &Redlock, resource: &str, format: Format) -> Outcome {
    let status = redlock.status(resource).await?;
    if format.json {
        return print_json(&status_json(&status));
    }
    let mut lines = vec![format!("{resource:?} {}", words::state(status.state()))];
    lines.extend(status.leases.iter().map(|lease| {
        format!("  holder  {}, {}, {} left", lease.holder, mode(lease), brief(lease.time_left))
    }));
    lines.extend(status.waiters.iter().map(|waiter| format!("  waiter  {waiter}")));
    lines.push(String::new());
    let rows = status.nodes.iter().map(|node| [node.address.clone(), view(&node.state)]);
    lines.extend(table(["NODE", "HAS"], rows));
    print_lines(lines)
}

pub async fn list(redlock: &Redlock, format: Format) -> Outcome {
    let all = redlock.list().await?;
    if format.json {
        return print_json(&all.iter().map(status_json).collect());
    }
    if all.is_empty() {
        return print_lines(["Nothing is locked.".into()]);
    }
    let row = |status: &Status, lease: &LeaseInfo| {
        [
            status.resource.clone(),
            lease.holder.to_string(),
            mode(lease),
            brief(lease.time_left),
            status.nodes.iter().map(|node| sign(node, &lease.holder)).collect(),
            join(&status.waiters),
        ]
    };
    let rows = all.iter().flat_map(|status| status.leases.iter().map(|lease| row(status, lease)));
    let mut lines = table(["RESOURCE", "HOLDER", "MODE", "LEFT", "NODES", "WAITERS"], rows);
    lines.push(String::new());
    lines.push("NODES, in the order listed: + has the lease, - lacks it, ? did not say".into());
    print_lines(lines)
}

fn mode(lease: &LeaseInfo) -> String {
    match lease.mode {
        Mode::Read => "shared".into(),
        Mode::Permit(permits) => format!("one of {permits} permits"),
        _ => "exclusive".into(),
    }
}

fn view(state: &KeyState) -> String {
    match state {
        KeyState::Locked { holders, time_left } => match &holders[..] {
            [holder] => format!("{holder}, {} left", brief(*time_left)),
            _ => format!("{} leases, {} left", holders.len(), brief(*time_left)),
        },
        KeyState::Foreign { time_left } => format!("a foreign value, {} left", brief(*time_left)),
        KeyState::Data => "data".into(),
        KeyState::Unknown(problem) => format!("? {}", words::problem(problem)),
        _ => "nothing".into(),
    }
}

fn sign(node: &NodeView, holder: &Holder) -> char {
    match &node.state {
        KeyState::Locked { holders, .. } if holders.contains(holder) => '+',
        KeyState::Unknown(_) => '?',
        _ => '-',
    }
}

/// The library's JSON, with each problem in the command's words.
fn status_json(status: &Status) -> Value {
    let mut json = json!(status);
    for (index, node) in status.nodes.iter().enumerate() {
        if let KeyState::Unknown(problem) = &node.state {
            json["nodes"][index]["problem"] = words::problem(problem).into();
        }
    }
    json
}
