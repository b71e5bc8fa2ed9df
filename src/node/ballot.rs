//! One request put to several nodes, and the votes that come back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;

use super::Ticket;
use crate::error::Problem;
use crate::quorum::{NodeSet, Tally, Verdict};
use crate::token::Key;

/// One attempt's token for one key, and where it has been put.
pub(crate) struct Claim {
    pub key: Key,
    pub token: Box<str>,
    /// Set once the claim is given up. From then on no node is sent the token to keep.
    ended: AtomicBool,
    /// The nodes that may have the token.
    touched: AtomicU64,
    /// The nodes whose last answer was that they have it.
    holding: AtomicU64,
    /// The nodes that lagged so far that the claim ended before they were asked.
    skipped: AtomicU64,
}

impl Claim {
    pub fn new(key: Key, token: Box<str>) -> Arc<Self> {
        let [touched, holding, skipped] = Default::default();
        Arc::new(Self { key, token, ended: AtomicBool::new(false), touched, holding, skipped })
    }

    pub fn holding(&self) -> NodeSet {
        NodeSet(self.holding.load(Ordering::Relaxed))
    }

    pub fn end(&self) {
        self.ended.store(true, Ordering::SeqCst);
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended.load(Ordering::SeqCst)
    }

    pub(super) fn touched(&self, node: usize) -> bool {
        NodeSet(self.touched.load(Ordering::Relaxed)).contains(node)
    }

    pub(super) fn set_touched(&self, node: usize, on: bool) {
        switch(&self.touched, node, on);
    }

    /// Returns what was set before.
    pub(super) fn set_skipped(&self, node: usize, on: bool) -> bool {
        switch(&self.skipped, node, on)
    }
}

/// Puts `node` in or out of `set`, and says whether it was in.
fn switch(set: &AtomicU64, node: usize, on: bool) -> bool {
    let bit = NodeSet::only(node).0;
    let before = if on {
        set.fetch_or(bit, Ordering::Relaxed)
    } else {
        set.fetch_and(!bit, Ordering::Relaxed)
    };
    before & bit != 0
}

/// What a ballot asks. Each variant but `Set` has a script of the same name.
pub(crate) enum Request {
    Wait(Arc<Ticket>),
    Leave(Arc<Ticket>),
    /// A claim that was never `granted` is released only on the nodes that may have it.
    Release {
        claim: Arc<Claim>,
        granted: bool,
    },
    Linger {
        claim: Arc<Claim>,
        until: Duration,
    },
    /// Plain `SET NX PX`.
    Set {
        claim: Arc<Claim>,
        ttl: Duration,
    },
    Acquire {
        claim: Arc<Claim>,
        ttl: Duration,
        arrival: u64,
        ticket: Option<Arc<Ticket>>,
    },
    Fill {
        claim: Arc<Claim>,
        ttl: Duration,
    },
    Renew {
        claim: Arc<Claim>,
        ttl: Duration,
    },
    /// Stores `number`, or draws one.
    Fence {
        claim: Arc<Claim>,
        number: Option<u64>,
    },
}

impl Request {
    /// The claim that this request puts or keeps on a node.
    pub(super) fn kept(&self) -> Option<&Claim> {
        match self {
            Self::Set { claim, .. }
            | Self::Acquire { claim, .. }
            | Self::Fill { claim, .. }
            | Self::Renew { claim, .. }
            | Self::Fence { claim, .. } => Some(claim),
            _ => None,
        }
    }

    /// The claim that this request gives up.
    pub(super) fn released(&self) -> Option<&Claim> {
        match self {
            Self::Release { claim, .. } | Self::Linger { claim, .. } => Some(claim),
            _ => None,
        }
    }
}

/// What stood in the way on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Blocker {
    /// The newest entry on the key, or another library's value, and when the first entry expires.
    /// Nodes with the same few entries give the same `checksum`.
    Entry { value: String, left: Duration, checksum: i64 },
    /// Something that is nobody's lock.
    Data,
    /// A tombstone for the caller's token.
    Broken,
}

pub(super) enum Vote {
    /// Carries a fencing number, or zero.
    Yes(u64),
    No(Option<Blocker>),
    Failed(Problem),
}

/// For each node that may vote, its seat and the stamp under which its vote counts.
pub(crate) struct Stamps {
    pub voters: NodeSet,
    pub seats: Vec<usize>,
    pub stamps: Vec<u64>,
}

/// A round's verdict and the votes that led to it.
pub(crate) struct Outcome {
    pub verdict: Verdict,
    pub votes: Votes,
}

#[derive(Default)]
pub(crate) struct Votes {
    pub tally: Tally,
    /// The highest number among the yes votes.
    pub number: u64,
    pub blockers: Vec<Blocker>,
    pub problems: Vec<(usize, Problem)>,
}

struct Count {
    votes: Votes,
    waker: Option<Waker>,
}

/// One request put to several nodes.
pub(crate) struct Ballot {
    pub(super) request: Request,
    pub(super) stamps: Arc<Stamps>,
    count: Mutex<Count>,
}

impl Ballot {
    /// A ballot that counts the votes of `asked`.
    pub fn new(request: Request, stamps: Arc<Stamps>, asked: NodeSet) -> Arc<Self> {
        let tally = Tally { nodes: stamps.stamps.len(), pending: asked, ..Tally::default() };
        let count = Count { votes: Votes { tally, ..Votes::default() }, waker: None };
        Arc::new(Self { request, stamps, count: Mutex::new(count) })
    }

    /// Records a vote. Only a node's first counts, and none after the verdict.
    pub(super) fn cast(&self, node: usize, vote: Vote) {
        match (&self.request, &vote) {
            (_, Vote::Failed(_)) => {}
            (Request::Wait(ticket), _) => ticket.set_reserved(node, matches!(vote, Vote::Yes(_))),
            (Request::Set { claim, .. } | Request::Acquire { claim, .. }, Vote::No(_)) => {
                claim.set_touched(node, false);
            }
            (request, _) => {
                if let Some(claim) = request.kept() {
                    switch(&claim.holding, node, matches!(vote, Vote::Yes(_)));
                }
            }
        }
        let mut count = self.count.lock();
        let (votes, voter) = (&mut count.votes, NodeSet::only(node));
        if !votes.tally.pending.contains(node) || votes.tally.verdict().is_some() {
            return;
        }
        votes.tally.pending = votes.tally.pending - voter;
        match vote {
            Vote::Yes(number) => {
                votes.tally.yes = votes.tally.yes | voter;
                votes.number = votes.number.max(number);
            }
            Vote::No(blocker) => {
                votes.tally.no = votes.tally.no | voter;
                votes.blockers.extend(blocker);
            }
            Vote::Failed(problem) => votes.problems.push((node, problem)),
        }
        if votes.tally.verdict().is_some() {
            let waker = count.waker.take();
            drop(count);
            waker.into_iter().for_each(Waker::wake);
        }
    }

    /// Resolves at the verdict. The votes are handed over once.
    pub fn poll_outcome(&self, cx: &Context<'_>) -> Poll<Outcome> {
        let mut count = self.count.lock();
        let tally = count.votes.tally;
        let Some(verdict) = tally.verdict() else {
            count.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let votes = std::mem::replace(&mut count.votes, Votes { tally, ..Votes::default() });
        Poll::Ready(Outcome { verdict, votes })
    }
}
