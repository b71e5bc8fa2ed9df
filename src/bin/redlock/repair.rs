//! `repair`: has every node vote again, under every prefix.

use std::time::Duration;

use indicatif::ProgressBar;
use redlock::{Access, Health, NodeProblem, PrefixHealth, RepairProgress};

use crate::args::{Client, Repair};
use crate::exit::{self, Failure, Outcome};
use crate::output::{brief, print_lines, progress_bar, style};
use crate::words;

pub async fn repair(client: &Client, options: &Repair) -> Outcome {
    let work = async {
        if options.only { own_prefix(client).await } else { every_prefix(client, options).await }
    };
    let limit = options.wait.unwrap_or(Duration::MAX);
    let (lines, all_vote) = tokio::time::timeout(limit, work).await.map_err(|_| {
        let message = format!("not done after {}; run it again to go on from there", brief(limit));
        Failure::new(exit::PROBLEM, message)
    })??;
    print_lines(lines)?;
    Ok(if all_vote { 0 } else { exit::PROBLEM }.into())
}

/// The report, and whether every node votes.
type Report = Result<(Vec<String>, bool), Failure>;

async fn own_prefix(client: &Client) -> Report {
    let _bar = spinner("repairing");
    let redlock = client.connect()?;
    let health = redlock.repair().await?;
    redlock.shutdown().await;
    Ok((votes(client.prefix(), &health), health.all_vote()))
}

async fn every_prefix(client: &Client, options: &Repair) -> Report {
    let bar = spinner("searching the nodes for prefixes");
    let show = |RepairProgress { done, total, .. }| {
        bar.set_style(style("{spinner} repairing {wide_bar} {pos}/{len} prefixes, {elapsed}"));
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    };
    let skip: Vec<&str> = options.skip.iter().map(String::as_str).collect();
    // Any other client would set the nodes up under its own prefix, which may be unused.
    let survey = client.observer()?.repair_all(&skip, show).await?;

    let mut lines: Vec<String> = survey.prefixes.iter().flat_map(account).collect();
    lines.extend(survey.unsearched.iter().map(|NodeProblem { address, problem, .. }| {
        format!("{address} was not searched: {}", words::problem(problem))
    }));
    if lines.is_empty() {
        lines.push("There is nothing to repair: no prefix was found.".into());
    }
    Ok((lines, survey.all_vote()))
}

fn account(found: &PrefixHealth) -> Vec<String> {
    let PrefixHealth { prefix, access, health, .. } = found;
    let remedy = match access {
        Access::Full => return votes(prefix, health),
        Access::Denied => "Repair it as a user that may",
        _ => "Repair it with that list, or move it to this one with --only --prefix",
    };
    let reason = words::access(*access);
    vec![format!("prefix {prefix:?} was left alone: {reason}. {remedy}; --skip leaves it out")]
}

fn votes(prefix: &str, health: &Health) -> Vec<String> {
    let (voting, nodes) = (health.voting(), health.nodes.len());
    let reasons = health.nodes.iter().filter_map(|node| {
        Some(format!("  {}: {}", node.address, words::problem(node.problem.as_ref()?)))
    });
    [format!("prefix {prefix:?}: {voting} of {nodes} nodes vote")]
        .into_iter()
        .chain(reasons)
        .collect()
}

fn spinner(message: &'static str) -> ProgressBar {
    progress_bar("{spinner} {msg}, {elapsed}").with_message(message)
}
