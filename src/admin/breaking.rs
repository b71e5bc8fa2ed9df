//! Breaking the leases on a resource.

use std::collections::BTreeSet;
use std::time::Duration;

use super::status::{KeyState, LeaseInfo, Reading, column};
use crate::error::{Error, Result, require};
use crate::keys::{Form, Key, Mode, key};
use crate::lease::{Leases, Origin, TokenId};
use crate::limits::MAX_PERMITS;
use crate::membership::{Answers, Copies, Found, Nodes, READ_PAGE, View, copies};
use crate::quorum::Verdict;
use crate::round::Round;
use crate::time::Moment;

/// How long a tombstone outlasts the lease that it breaks.
const TOMBSTONE_MARGIN: Duration = Duration::from_secs(60);

/// What breaking a lock did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Broken {
    /// The leases that were broken. There are none if the resource was free.
    pub leases: Vec<LeaseInfo>,
    /// By when the resource is free of them.
    pub free_in: Duration,
}

/// When breaking a lease frees its resource.
#[derive(PartialEq, Eq)]
pub(crate) enum Freeing {
    AtExpiry,
    Now,
}

/// A token that some node has.
struct Token {
    key: Key,
    text: String,
    id: String,
    left: Duration,
}

impl Token {
    /// Whether it is one of `tokens`, or one that detaching or resuming has made of them.
    fn descends_from(&self, tokens: &Lineage) -> bool {
        let passed = TokenId::parse(&self.id).filter(|id| id.origin != Origin::Acquired);
        tokens.ids.contains(&self.id) || passed.is_some_and(|id| tokens.starts.contains(&id.since))
    }
}

/// The ids of some tokens, and the times at which their leases began.
#[derive(Default)]
struct Lineage {
    ids: BTreeSet<String>,
    starts: BTreeSet<u64>,
}

impl Lineage {
    /// Says whether any of `tokens` is new.
    fn add(&mut self, tokens: &[Token]) -> bool {
        let known = self.ids.len();
        self.ids.extend(tokens.iter().map(|token| token.id.clone()));
        self.starts
            .extend(tokens.iter().filter_map(|token| Some(TokenId::parse(&token.id)?.since)));
        self.ids.len() > known
    }
}

fn tokens_in(nodes: &Nodes, keys: &[Key], answers: &Answers<Vec<Vec<Found>>>) -> Vec<Token> {
    let mut tokens = Vec::new();
    for (index, key) in keys.iter().enumerate() {
        for (text, Copies { left, .. }) in copies(column(answers, index)) {
            let entry = nodes.names.parse(text).filter(|entry| entry.form == Form::Token);
            tokens.extend(entry.map(|entry| Token {
                key: key.clone(),
                text: text.into(),
                id: entry.id.into(),
                left,
            }));
        }
    }
    tokens
}

async fn read_tokens(nodes: &Nodes, keys: &[Key]) -> Result<Vec<Token>> {
    let mut tokens = Vec::new();
    for page in keys.chunks(READ_PAGE) {
        tokens.extend(tokens_in(nodes, page, &nodes.read(page).await?));
    }
    Ok(tokens)
}

/// Puts a tombstone for each token of `resource` on a majority. Every renewal then meets one.
pub(crate) async fn break_leases(
    client: &Leases,
    resource: &str,
    freeing: Freeing,
) -> Result<Broken> {
    let (nodes, names) = (&client.nodes, &client.nodes.names);
    require!(!nodes.settings.read_only, "a read-only client cannot break locks");
    let keys = [key(&names.prefix, resource)?];
    let deadline = nodes.now() + nodes.settings.outage_timeout;
    nodes.majority(deadline).await?;
    let answers = nodes.read(&keys).await?;
    let status = Reading::without_tombstones(nodes).describe(&keys[0], &answers, 0);
    let mut leases = status.leases;
    if leases.is_empty()
        && status
            .nodes
            .iter()
            .any(|node| matches!(node.state, KeyState::Data | KeyState::Foreign { .. }))
    {
        return Err(Error::NotALock { resource: resource.to_owned() });
    }
    // A permit is a token on the semaphore's name and another on a slot, which goes first.
    let permits = leases.iter().filter_map(|lease| match lease.mode {
        Mode::Permit(permits) => Some(permits.min(MAX_PERMITS)),
        _ => None,
    });
    let slots: Vec<Key> =
        (0..permits.max().unwrap_or(0)).map(|slot| names.slot_key(resource, slot)).collect();
    let mut tokens = read_tokens(nodes, &slots).await?;
    tokens.extend(tokens_in(nodes, &keys, &answers));
    let keys = [&slots[..], &keys].concat();
    let longest =
        |tokens: &[Token]| tokens.iter().map(|token| token.left).max().unwrap_or_default();

    let (mut broken, mut covered) = (Lineage::default(), Duration::ZERO);
    // A holder may have lengthened, detached or resumed its lease just before the tombstone landed.
    while broken.add(&tokens) || longest(&tokens) > covered {
        covered = longest(&tokens) + TOMBSTONE_MARGIN;
        let ttl = nodes.settings.drift.ttl_for(covered);
        let tombstones: Vec<_> =
            broken.ids.iter().map(|id| (names.own_key("broken"), names.tombstone(id))).collect();
        insist(client, deadline, &tombstones, Change::Put(ttl)).await?;
        tokens = read_tokens(nodes, &keys).await?;
        tokens.retain(|token| token.descends_from(&broken));
    }
    let mut free_in = longest(&tokens);
    if freeing == Freeing::Now {
        let entries: Vec<_> =
            tokens.into_iter().map(|token| (token.key, token.text.into())).collect();
        insist(client, deadline, &entries, Change::Remove).await?;
        free_in = Duration::ZERO;
    }
    leases.iter_mut().for_each(|lease| lease.broken = true);
    Ok(Broken { leases, free_in })
}

#[derive(Clone, Copy)]
enum Change {
    Put(Duration),
    Remove,
}

impl Change {
    async fn send(self, client: &Leases, view: &View, (key, text): (Key, Box<str>)) -> Round {
        match self {
            Self::Put(ttl) => client.put_entry(view, key, text, ttl).await,
            Self::Remove => client.remove_entry(view, key, text).await,
        }
    }

    fn is_made(self, verdict: Verdict) -> bool {
        match self {
            Self::Put(_) => verdict == Verdict::Won,
            Self::Remove => verdict != Verdict::NoQuorum,
        }
    }
}

/// Tries until a majority has made `change` to each of `entries`.
async fn insist(
    client: &Leases,
    deadline: Moment,
    entries: &[(Key, Box<str>)],
    change: Change,
) -> Result<()> {
    let mut retry = client.nodes.retry(deadline);
    'tries: loop {
        let (view, mut rounds) = (client.nodes.majority(deadline).await?, Vec::new());
        for entry in entries {
            rounds.push(change.send(client, &view, entry.clone()).await);
        }
        for round in rounds {
            let outcome = round.outcome().await;
            if !change.is_made(outcome.verdict) {
                retry.after(client.nodes.no_quorum(&view, &outcome.votes.problems)).await?;
                continue 'tries;
            }
        }
        return Ok(());
    }
}
