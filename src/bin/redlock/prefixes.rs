//! Pointing out a forgotten `--prefix`.

use redlock::{Health, Redlock};

use crate::output::{join, say};

/// How many prefixes a hint names.
const SHOWN: usize = 10;

/// Whether a majority answers, and no client has left its mark on any node that does.
pub fn is_unused(health: &Health) -> bool {
    let blank = health.nodes.iter().filter(|node| node.blank).count();
    let answering = health.nodes.iter().filter(|node| node.latency.is_some()).count();
    blank >= health.majority && blank == answering
}

/// The prefixes other than `own` that the nodes are used under. It scans them.
pub async fn others(observer: &Redlock, own: &str) -> Vec<String> {
    let found = observer.survey().await.map(|survey| survey.prefixes).unwrap_or_default();
    found.into_iter().map(|found| found.prefix).filter(|prefix| prefix != own).collect()
}

/// A sentence that names `others`, if there are any.
pub fn hint(own: &str, others: &[String]) -> Option<String> {
    let names = join(others.iter().take(SHOWN).map(|prefix| format!("{prefix:?}")));
    let more = if others.len() > SHOWN { " and more" } else { "" };
    (!others.is_empty()).then(|| {
        format!(
            "this is for the prefix {own:?}, and the nodes have {names}{more}; \
             choose one with --prefix or REDLOCK_PREFIX"
        )
    })
}

/// Names the other prefixes on standard error, after a look under `own` has found nothing.
pub async fn suggest(observer: &Redlock, own: &str) {
    hint(own, &others(observer, own).await).into_iter().for_each(say);
}
