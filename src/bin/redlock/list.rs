//! `list`, once or as a live table.

use std::process::ExitCode;
use std::time::Duration;

use console::Term;
use indicatif::ProgressBar;
use redlock::{Error, Holder, KeyState, LeaseInfo, ListProgress, NodeView, Redlock, Status};
use tokio::time::{Instant, sleep};

use crate::args::{Client, List};
use crate::exit::Outcome;
use crate::inspect::status_json;
use crate::output::{brief, join, print_lines, progress_bar, say, table, to_text, write};
use crate::{prefixes, words};

const REFRESH: Duration = Duration::from_secs(1);
/// A scan that is quicker than this shows no progress.
const LONG_SCAN: Duration = Duration::from_millis(300);
/// How many waiting clients a row names.
const WAITERS_SHOWN: usize = 3;

impl List {
    /// An empty one, as an unset variable gives, is none.
    fn pattern(&self) -> Option<&str> {
        self.pattern.as_deref().filter(|pattern| !pattern.is_empty())
    }
}

pub async fn list(client: &Client, options: &List) -> Outcome {
    let redlock = client.observer()?;
    let mut all = scan(&redlock, options, true).await?;
    if all.is_empty() {
        explain_nothing(client, &redlock, options.pattern()).await;
    }
    filter(&mut all, options);
    if options.watch {
        return watch(&redlock, options, all).await;
    }
    print_lines(render(&all, options))
}

/// Points out the usual mistakes behind an empty list.
async fn explain_nothing(client: &Client, redlock: &Redlock, pattern: Option<&str>) {
    if pattern.is_none() || prefixes::is_unused(&redlock.health().await) {
        prefixes::suggest(redlock, client.prefix()).await;
    } else if let Some(name) = pattern.filter(|text| !text.contains(['*', '?', '['])) {
        say(format!("a pattern must match the whole name; try '*{name}*'"));
    }
}

async fn scan(redlock: &Redlock, options: &List, shows: bool) -> Result<Vec<Status>, Error> {
    let (began, mut bar) = (Instant::now(), None::<ProgressBar>);
    let show = |ListProgress { fraction, found, .. }| {
        if shows && began.elapsed() >= LONG_SCAN {
            let bar =
                bar.get_or_insert_with(|| progress_bar("scanning {wide_bar} {msg}, {elapsed}"));
            bar.set_length(1000);
            bar.set_position((fraction * 1000.0) as u64);
            bar.set_message(format!("{found} locks"));
        }
    };
    redlock.list_matching(options.pattern().unwrap_or("*"), show).await
}

fn filter(all: &mut Vec<Status>, options: &List) {
    all.retain_mut(|status| {
        if let Some(age) = options.older_than {
            status.leases.retain(|lease| lease.held_for.is_some_and(|held| held >= age));
        }
        !status.leases.is_empty() && (!options.contended || !status.waiters.is_empty())
    });
}

/// Shows the list again and again, until its reader is gone or the user ends it.
async fn watch(redlock: &Redlock, options: &List, first: Vec<Status>) -> Outcome {
    let (screen, mut latest) = (Term::stdout(), Ok(first));
    let is_live = screen.is_term() && !options.format.json;
    loop {
        let text = match &latest {
            Ok(all) if is_live => frame(&screen, render(all, options)),
            Ok(all) => to_text(render(all, options)) + if options.format.json { "" } else { "\n" },
            Err(error) if is_live => frame(&screen, vec![words::error(error)]),
            Err(error) => {
                say(words::error(error));
                String::new()
            }
        };
        if !write(&text)? {
            return Ok(ExitCode::SUCCESS);
        }
        sleep(REFRESH).await;
        let began = Instant::now();
        latest = scan(redlock, options, false).await;
        latest.iter_mut().for_each(|all| filter(all, options));
        // The nodes spend at most half of their time on this.
        sleep(began.elapsed().saturating_sub(REFRESH)).await;
    }
}

/// What replaces the screen with as much of `lines` as fits.
fn frame(screen: &Term, mut lines: Vec<String>) -> String {
    const HOME_AND_CLEAR: &str = "\x1b[H\x1b[J";
    let (rows, columns) = screen.size();
    let room = usize::from(rows).saturating_sub(1).max(2);
    if lines.len() > room {
        let hidden = lines.len() - room + 1;
        lines.truncate(room - 1);
        lines.push(format!("{hidden} more lines; narrow the list with a pattern or a filter"));
    }
    let text = to_text(lines);
    let cut = text.lines().map(|line| console::truncate_str(line, columns.into(), "…") + "\n");
    cut.fold(HOME_AND_CLEAR.to_owned(), |frame, line| frame + &line)
}

fn render(all: &[Status], options: &List) -> Vec<String> {
    if options.format.json {
        return vec![format!("[{}]", Vec::from_iter(all.iter().map(status_json)).join(","))];
    }
    if all.is_empty() {
        let narrowed =
            options.pattern().is_some() || options.contended || options.older_than.is_some();
        return vec![if narrowed { "No lock matches." } else { "Nothing is locked." }.into()];
    }
    let rows = all.iter().flat_map(|status| status.leases.iter().map(|lease| row(status, lease)));
    let header = ["RESOURCE", "HOLDER", "MODE", "HELD", "LEFT", "NODES", "WAITERS"];
    let mut lines = table(header, rows);
    lines.push(String::new());
    lines.push("NODES, in the order listed: + has the lease, - lacks it, ? did not say".into());
    lines
}

fn row(status: &Status, lease: &LeaseInfo) -> [String; 7] {
    [
        status.resource.clone(),
        lease.holder.to_string(),
        words::mode(lease),
        lease.held_for.map_or("?".into(), brief),
        brief(lease.time_left),
        status.nodes.iter().map(|node| sign(node, &lease.holder)).collect(),
        waiters(status),
    ]
}

fn waiters(status: &Status) -> String {
    let first = join(status.waiters.iter().take(WAITERS_SHOWN));
    match status.waiters.len() {
        0 => String::new(),
        clients => {
            let more = if clients > WAITERS_SHOWN { ", …" } else { "" };
            format!("{}: {first}{more}", status.waiting_tasks)
        }
    }
}

fn sign(node: &NodeView, holder: &Holder) -> char {
    match &node.state {
        KeyState::Locked { holders, .. } if holders.contains(holder) => '+',
        KeyState::Unknown(_) => '?',
        _ => '-',
    }
}
