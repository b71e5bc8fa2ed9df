//! `status`.

use redlock::{KeyState, LeaseInfo, ResourceState, Status};
use serde_json::json;

use crate::args::{Client, Format};
use crate::exit::Outcome;
use crate::output::{brief, print_lines, table};
use crate::{prefixes, words};

pub async fn status(client: &Client, resource: &str, format: Format) -> Outcome {
    let redlock = client.observer()?;
    let status = redlock.status(resource).await?;
    let outcome =
        print_lines(if format.json { vec![status_json(&status)] } else { lines(&status) });
    let may_be_elsewhere = match status.state() {
        ResourceState::Free => prefixes::is_unused(&redlock.health().await),
        state => state == ResourceState::Foreign,
    };
    if may_be_elsewhere {
        prefixes::suggest(&redlock, client.prefix()).await;
    }
    outcome
}

fn lines(status: &Status) -> Vec<String> {
    let mut lines = vec![format!("{:?} {}", status.resource, words::state(status.state()))];
    lines.extend(status.leases.iter().map(holder));
    lines.extend(status.waiters.iter().map(|waiter| format!("  waiter  {waiter}")));
    if status.waiting_tasks > status.waiters.len() {
        lines.push(format!("  {} tasks wait in all", status.waiting_tasks));
    }
    lines.push(String::new());
    let rows = status.nodes.iter().map(|node| [node.address.clone(), view(&node.state)]);
    lines.extend(table(["NODE", "HAS"], rows));
    lines
}

fn holder(lease: &LeaseInfo) -> String {
    let held = lease.held_for.map(|span| format!("held for {}, ", brief(span))).unwrap_or_default();
    let (mode, left) = (words::mode(lease), brief(lease.time_left));
    format!("  holder  {}, {mode}, {held}{left} left", lease.holder)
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

/// The library's JSON, with each problem in the command's words.
pub fn status_json(status: &Status) -> String {
    if status.nodes.iter().all(|node| !matches!(node.state, KeyState::Unknown(_))) {
        // For a long list this is several times as fast as building a value.
        return serde_json::to_string(status).expect("a status has only plain data");
    }
    let mut json = json!(status);
    for (index, node) in status.nodes.iter().enumerate() {
        if let KeyState::Unknown(problem) = &node.state {
            json["nodes"][index]["problem"] = words::problem(problem).into();
        }
    }
    json.to_string()
}
