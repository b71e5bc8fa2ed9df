//! `doctor`: what is wrong with each node, and what to do about it.

use std::time::Duration;

use redlock::{Access, Health, NodeHealth, NodeState, PrefixHealth, Problem, Survey};
use serde_json::{Value, json};

use crate::args::{Client, Format};
use crate::exit::{self, Outcome};
use crate::output::{brief, print_json, print_lines, table};
use crate::prefixes::{self, is_unused};
use crate::words;

/// Half of the time after which a silent node counts as down.
const SLOW: Duration = Duration::from_millis(250);
/// A clock this far off is not being kept right, and will be stepped one day.
const WRONG_CLOCK: Duration = Duration::from_secs(1);

/// One node, examined.
struct Checkup<'a> {
    node: &'a NodeHealth,
    /// It does not vote only because no lock has been taken yet.
    new: bool,
    problems: Vec<String>,
    warnings: Vec<String>,
}

impl<'a> Checkup<'a> {
    fn new(node: &'a NodeHealth, unused: bool) -> Self {
        let new = unused && node.state == NodeState::Repairing;
        let mut problems = Vec::new();
        if !new && node.state != NodeState::Spare {
            problems.extend(node.problem.iter().map(remedy));
        }
        let mut warnings = Vec::new();
        if let Some((offset, latency)) = node.clock_offset_micros.zip(node.latency) {
            let offset = Duration::from_micros(offset.unsigned_abs());
            if offset > WRONG_CLOCK + latency {
                problems.push(format!(
                    "its clock is {} off this machine's, and a step forward ends leases early; \
                     have NTP slew both clocks",
                    brief(offset)
                ));
            }
            if latency > SLOW {
                warnings.push("is slow enough to time out; check its load and the network".into());
            }
            if !node.wakes_waiters {
                warnings.push(
                    "cannot wake waiters, so they poll; \
                     grant +publish +subscribe &<prefix>__redlock:wake:*"
                        .into(),
                );
            }
        }
        warnings.extend(node.eviction_policy.iter().map(|policy| {
            format!(
                "can evict under {policy}, and stays out while it does; \
                 keep it below maxmemory, or set maxmemory-policy to noeviction"
            )
        }));
        Self { node, new, problems, warnings }
    }

    fn is_recovering(&self) -> bool {
        matches!(self.node.problem, Some(Problem::Recovering | Problem::Awaiting(_)))
    }

    fn state(&self) -> &'static str {
        match self.node.state {
            _ if self.new => "new",
            NodeState::Voting => "voting",
            NodeState::Repairing if self.is_recovering() => "recovering",
            NodeState::Repairing => "repairing",
            NodeState::Spare => "spare",
            NodeState::Down => "down",
            _ => "refused",
        }
    }

    fn row(&self) -> [String; 4] {
        let clock = self.node.clock_offset_micros.map(|offset| {
            let sign = if offset < 0 { '-' } else { '+' };
            format!("{sign}{}", brief(Duration::from_micros(offset.unsigned_abs())))
        });
        let [latency, clock] =
            [self.node.latency.map(brief), clock].map(|cell| cell.unwrap_or("-".into()));
        let NodeHealth { address, server, .. } = self.node;
        let name =
            server.as_ref().map_or(address.clone(), |server| format!("{address} at {server}"));
        [name, self.state().into(), latency, clock]
    }

    fn findings(&self) -> impl Iterator<Item = String> {
        let problems = self.problems.iter().map(|text| ("problem", text));
        let all = problems.chain(self.warnings.iter().map(|text| ("warning", text)));
        all.map(|(kind, text)| format!("{kind}: {}: {text}", self.node.address))
    }

    fn json(&self) -> Value {
        let mut json = json!(self.node);
        json["state"] = self.state().into();
        json["problem"] = json!(self.node.problem.as_ref().map(words::problem));
        json["problems"] = json!(self.problems);
        json["warnings"] = json!(self.warnings);
        json
    }
}

/// The nodes under one prefix, examined.
struct Report<'a> {
    health: &'a Health,
    unused: bool,
    checkups: Vec<Checkup<'a>>,
}

impl<'a> Report<'a> {
    fn new(health: &'a Health) -> Self {
        let unused = is_unused(health);
        let checkups = health.nodes.iter().map(|node| Checkup::new(node, unused)).collect();
        Self { health, unused, checkups }
    }

    /// Adds the keys with rubbish that the nodes' standing does not already show.
    fn add_rubbish(&mut self, survey: &Survey) {
        for Checkup { node, problems, .. } in &mut self.checkups {
            let own = survey.rubbish.iter().filter(|key| key.address == node.address);
            let further = own.filter(|key| node.problem.as_ref() != Some(&key.problem));
            problems.extend(further.map(|key| remedy(&key.problem)));
        }
    }

    fn voting(&self) -> usize {
        self.health.voting() + self.checkups.iter().filter(|checkup| checkup.new).count()
    }

    /// How many more servers can fail.
    fn margin(&self) -> Option<usize> {
        let new = |node: &NodeHealth| self.unused && node.state == NodeState::Repairing;
        self.health.spare_among(|node| node.state == NodeState::Voting || new(node))
    }

    fn is_healthy(&self) -> bool {
        self.margin().is_some() && self.checkups.iter().all(|checkup| checkup.problems.is_empty())
    }

    fn findings(&self) -> Vec<String> {
        let awaited = self.health.awaited.iter().map(|awaited| {
            format!(
                "awaited: {awaited}. It may hold locks; only if it is surely dead: redlock forget {}",
                awaited.client
            )
        });
        self.checkups
            .iter()
            .flat_map(Checkup::findings)
            .chain(self.shared())
            .chain(awaited)
            .collect()
    }

    /// Warns of a Cluster's primary that has a majority of the slots that vote.
    fn shared(&self) -> Option<String> {
        let Health { nodes, majority, .. } = self.health;
        nodes.iter().filter_map(|node| node.server.as_ref()).find_map(|server| {
            let on_it = nodes.iter().filter(|node| node.server.as_ref() == Some(server));
            let names: Vec<&str> = on_it.map(|node| &*node.address).collect();
            (names.len() >= (*majority).max(2)).then(|| {
                format!(
                    "warning: {server} has {}, so locking stops while that shard is down and pauses \
                     for 2 s after its failover; put the slots on three shards",
                    names.join(" and ")
                )
            })
        })
    }

    fn summary(&self) -> String {
        let Health { nodes, majority, awaited, .. } = self.health;
        let outlook = match self.margin() {
            None if !awaited.is_empty() => "Locking resumes when no client is awaited.".into(),
            None if self.checkups.iter().any(Checkup::is_recovering) => {
                "Locking resumes within seconds, if any client is running.".into()
            }
            None if nodes.iter().any(|node| node.problem == Some(Problem::Repairing)) => {
                "The next lock repairs nodes first.".into()
            }
            None => "No lock can be taken.".into(),
            Some(0) => "One more failure stops locking.".into(),
            Some(margin) => format!("Locking survives the failure of {margin} more."),
        };
        let spares = nodes.iter().filter(|node| node.state == NodeState::Spare).count();
        let (voting, seats) = (self.voting(), nodes.len() - spares);
        let spares = if spares > 0 { " Spares vote after redlock resize." } else { "" };
        format!("{voting} of {seats} nodes can vote and {majority} must. {outlook}{spares}")
    }

    fn json(&self) -> Value {
        // New nodes count as voting here, since the first lock sets them up.
        let mut json = json!(self.health);
        json["voting"] = self.voting().into();
        json["spare"] = self.margin().into();
        json["healthy"] = self.is_healthy().into();
        json["recovering"] = self.checkups.iter().any(Checkup::is_recovering).into();
        json["nodes"] = self.checkups.iter().map(Checkup::json).collect();
        json
    }
}

pub async fn doctor(client: &Client, only: bool, format: Format) -> Outcome {
    let redlock = client.observer()?;
    let survey = if only { None } else { Some(redlock.survey().await?) };
    let health = redlock.health().await;
    let mut own = Report::new(&health);
    survey.iter().for_each(|survey| own.add_rubbish(survey));
    let mut others: Vec<_> = survey.iter().flat_map(|survey| &survey.prefixes).collect();
    others.retain(|other| other.prefix != client.prefix());

    let mut checked = others.iter().filter(|other| other.access == Access::Full);
    let healthy = own.is_healthy() && checked.all(|other| Report::new(&other.health).is_healthy());
    if format.json {
        let mut json = own.json();
        json["healthy"] = healthy.into();
        json["other_prefixes"] = others.into_iter().map(other_json).collect();
        print_json(&json)?;
    } else {
        let rows = own.checkups.iter().map(Checkup::row);
        let mut lines = table(["NODE", "STATE", "LATENCY", "CLOCK"], rows);
        lines.push(String::new());
        let findings = own.findings();
        lines.extend(findings.iter().cloned());
        if own.unused {
            let scope = format!("under the prefix {:?}", client.prefix());
            lines.push(format!("These nodes are new {scope}. The first lock sets them up."));
            let in_use = prefixes::others(&redlock, client.prefix()).await;
            lines.extend(
                prefixes::hint(client.prefix(), &in_use).map(|hint| format!("note: {hint}")),
            );
        }
        lines.push(own.summary());
        lines.extend(others.iter().flat_map(|other| other_lines(other, &findings)));
        print_lines(lines)?;
    }
    Ok(if healthy { 0 } else { exit::PROBLEM }.into())
}

/// The account of another prefix, without the findings that are `known` already.
fn other_lines(other: &PrefixHealth, known: &[String]) -> Vec<String> {
    let PrefixHealth { prefix, access, health, .. } = other;
    if *access != Access::Full {
        return vec![format!("prefix {prefix:?} was not checked: {}", words::access(*access))];
    }
    let report = Report::new(health);
    let findings = report.findings().into_iter().filter(|finding| !known.contains(finding));
    let head = format!("prefix {prefix:?}: {}", report.summary());
    [head].into_iter().chain(findings.map(|finding| format!("  {finding}"))).collect()
}

fn other_json(other: &PrefixHealth) -> Value {
    let (access, mut json) = match other.access {
        Access::Full => ("full", Report::new(&other.health).json()),
        Access::Denied => ("denied", json!({})),
        _ => ("other_list", json!({})),
    };
    (json["prefix"], json["access"]) = (other.prefix.as_str().into(), access.into());
    json
}

/// The library's message, with a remedy where it has none.
fn remedy(problem: &Problem) -> String {
    match problem {
        Problem::Connecting | Problem::Timeout | Problem::Unreachable(_) => {
            format!("{problem}; check that it is running, its address, and the network")
        }
        Problem::Repairing => "is new or may have lost data; run redlock repair".into(),
        Problem::Recovering => {
            "is new or has lost data along with a majority; run redlock repair".into()
        }
        // The report names the clients once, and not for each node.
        Problem::Awaiting(_) => "has lost data along with a majority, and waits for clients".into(),
        _ if problem.is_out_of_memory() => {
            format!("{problem}; raise maxmemory or move other data off it")
        }
        Problem::Reply(_) => format!("{problem}; see the server's log"),
        _ => words::problem(problem),
    }
}
