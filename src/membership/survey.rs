//! Reading keys across nodes, whatever their standing, and changing nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::Value;
use tokio::time::timeout;

use super::calls::{Found, found_on, read_keys};
use super::nodes::Nodes;
use super::scan::{Glance, Scan};
use super::view::View;
use crate::error::{Problem, Result};
use crate::keys::Key;
use crate::quorum::{NodeSet, Verdict};
use crate::round::{Call, Check, Voters};

/// Where an entry is, and the longest time that it has left on any node.
#[derive(Clone, Copy, Default)]
pub(crate) struct Copies {
    pub on: NodeSet,
    pub left: Duration,
    /// The node on which it has that time.
    pub longest: usize,
}

/// Gathers what several nodes have on one key, by entry.
pub(crate) fn copies<'a>(
    nodes: impl Iterator<Item = (usize, &'a [Found])>,
) -> BTreeMap<&'a str, Copies> {
    let mut all = BTreeMap::<&str, Copies>::new();
    for (node, found) in nodes {
        for found in found {
            if let Found::Entry(entry, left) = found {
                let copies = all.entry(entry).or_default();
                if copies.on.is_empty() || *left > copies.left {
                    (copies.left, copies.longest) = (*left, node);
                }
                copies.on = copies.on | NodeSet::only(node);
            }
        }
    }
    all
}

/// Each node's answer, or the reason that it gave none. A majority has answered.
pub(crate) type Answers<T> = Vec<Result<T, Problem>>;

impl Nodes {
    /// Puts `call` to the nodes that answer in `view`, and has `read` convert their answers. Once a
    /// majority has replied, the rest get `grace`.
    pub async fn gather<T>(
        &self,
        view: &View,
        call: Call,
        grace: Duration,
        read: impl Fn(Value) -> Result<T, Problem>,
    ) -> Result<Answers<T>> {
        let mut asked = Voters::none(view.voters.size, self.nodes.len());
        view.answering().iter().for_each(|node| asked.add(node, 0, view.nodes[node].stamp()));
        let round = self.nodes.send(call, &asked.into(), view.answering(), None);
        if round.verdict().await == Verdict::Won && !grace.is_zero() {
            let _ = timeout(grace, round.last_vote()).await;
        }
        let votes = round.outcome().await.votes;
        let answers = votes.answers.into_iter().map(|(node, answer)| (node, read(answer)));
        let failures = votes.problems.into_iter().map(|(node, problem)| (node, Err(problem)));
        self.require_majority(view, answers.chain(failures))
    }

    /// Lists what each node replied, or why it did not. It is an error unless a majority answered.
    fn require_majority<T>(
        &self,
        view: &View,
        replies: impl IntoIterator<Item = (usize, Result<T, Problem>)>,
    ) -> Result<Answers<T>> {
        let absent = |node| view.problem(node, false).filter(|_| !view.answering().contains(node));
        let silent = |node| match view.members.contains(node) {
            true => Err(absent(node).unwrap_or(Problem::Timeout)),
            false => Err(Problem::Spare),
        };
        let mut answers: Answers<T> = (0..self.nodes.len()).map(silent).collect();
        replies.into_iter().for_each(|(node, reply)| answers[node] = reply);
        if answers.iter().flatten().count() >= view.majority() {
            return Ok(answers);
        }
        let problems = answers.into_iter().enumerate();
        let problems = problems.filter_map(|(node, answer)| Some((node, answer.err()?)));
        Err(self.no_quorum(view, &problems.collect::<Vec<_>>()))
    }

    /// Waits until a majority answers, and runs `ask` under the present view. A change of mark in
    /// between spoils an answer, so it tries a few times.
    async fn survey<T, F: Future<Output = Result<T>>>(
        &self,
        ask: impl Fn(Arc<View>) -> F,
    ) -> Result<T> {
        self.settled().await;
        for _ in 0..3 {
            let view = self.view();
            let answers = ask(view.clone()).await;
            if self.view().version == view.version {
                return answers;
            }
        }
        ask(self.view()).await
    }

    /// What each node has on each of `keys`, waiters included.
    pub async fn read(&self, keys: &[Key]) -> Result<Answers<Vec<Vec<Found>>>> {
        let read = |view: Arc<View>| async move {
            let call = read_keys(keys, true).check(Check::Unchanged);
            self.gather(&view, call, self.settings.node_timeout, |each| found_on(keys, each)).await
        };
        self.survey(read).await
    }

    /// Every key that has a lock of this prefix on some node.
    pub async fn keys(&self) -> Result<BTreeSet<Key>> {
        let keys = Mutex::new(BTreeSet::new());
        let on_step =
            |_, _, page: Vec<Glance>| keys.lock().extend(page.into_iter().map(|lock| lock.key));
        self.glance("*", &on_step).await?;
        Ok(keys.into_inner())
    }

    /// Scans for the locks on the resources that match the glob `names`, and says which nodes were gone
    /// through. After each step, `on_step` gets the node, the fraction of it that is done, and the locks
    /// found. It may get a lock more than once.
    pub async fn glance(
        &self,
        names: &str,
        on_step: &impl Fn(usize, f64, Vec<Glance>),
    ) -> Result<Answers<()>> {
        self.survey(|view| async move { self.scan_all(&view, names, on_step).await }).await
    }

    /// Scans each node at its own pace. Once a majority is done, the rest get the node timeout.
    async fn scan_all(
        &self,
        view: &View,
        names: &str,
        on_step: &impl Fn(usize, f64, Vec<Glance>),
    ) -> Result<Answers<()>> {
        let scan = |node: usize| async move {
            (node, self.scan(node, view.nodes[node].stamp(), names, on_step).await)
        };
        let mut running: FuturesUnordered<_> = view.answering().iter().map(scan).collect();
        let mut done = Vec::new();
        while done.iter().filter(|(_, scan): &&(_, Result<_, _>)| scan.is_ok()).count()
            < view.majority()
            && let Some(scan) = running.next().await
        {
            done.push(scan);
        }
        let grace = tokio::time::sleep(self.settings.node_timeout);
        done.extend(running.take_until(grace).collect::<Vec<_>>().await);
        self.require_majority(view, done)
    }

    async fn scan(
        &self,
        node: usize,
        stamp: u64,
        names: &str,
        on_step: &impl Fn(usize, f64, Vec<Glance>),
    ) -> Result<(), Problem> {
        let mut scan = Scan::new(&self.nodes[node], 0);
        while !scan.is_done() {
            let page = scan.glance(&self.names.prefix, names, stamp).await?;
            on_step(node, scan.fraction(), page);
        }
        Ok(())
    }
}
