//! Features at large sizes, and deployments of other shapes.

use std::sync::Arc;

use redlock::{Acquire, Error, Redlock, Tls};
use redlock_harness::{Authority, Nodes, TlsNode};

use crate::measure::{
    Runs, SHORT_RUN, TTL, client, cycles_for, on_runtime, repeat_for, table, until_voting,
};

const COLUMNS: &str = "work | tasks | per second | p50 | p99 | beside plain locks on five nodes";

/// Prints a row for `tasks` tasks that repeat `step`, in turns with as many that cycle on `plain`.
async fn row<F>(
    what: &str,
    tasks: usize,
    plain: &Redlock,
    step: impl Fn(Redlock, String) -> F + Clone + Send + 'static,
) where
    F: Future<Output = ()> + Send,
{
    let ([mut ours, mut usual], redlock) = (<[Runs; 2]>::default(), plain.clone());
    let step = move |name| step(redlock.clone(), name);
    for _ in 0..3 {
        ours.0.push(repeat_for(SHORT_RUN, tasks, step.clone()).await);
        usual.0.push(cycles_for(SHORT_RUN, plain, tasks).await);
    }
    println!("| {what} | {tasks} | {ours} | {} |", ours.beside(&usual));
}

async fn cycle(request: Acquire) {
    request.await.unwrap().release().await.unwrap();
}

pub fn features() {
    on_runtime(async {
        let nodes = Nodes::start(5);
        let redlock = &client(nodes.urls()).await;
        table(COLUMNS);
        let guard = Arc::new(redlock.lock("held", TTL).await.unwrap());
        for tasks in [1, 256] {
            let refused = async |redlock: Redlock, _| {
                assert!(matches!(redlock.try_lock("held", TTL).await, Err(Error::Held { .. })))
            };
            row("`try_lock` on a held resource", tasks, redlock, refused).await;
            let guard = guard.clone();
            let extend = move |_, _| {
                let guard = guard.clone();
                async move { guard.extend(TTL).await.unwrap() }
            };
            row("`extend`", tasks, redlock, extend).await;
            let fence = async |redlock: Redlock, name| {
                let guard = redlock.lock(name, TTL).await.unwrap();
                guard.fencing_token().await.unwrap();
                guard.release().await.unwrap();
            };
            row("lock, `fencing_token`, release", tasks, redlock, fence).await;
        }
        let owner = redlock.owner();
        let _outer = owner.lock("again", TTL).await.unwrap();
        row("re-entry", 1, redlock, move |_, _| cycle(owner.lock("again", TTL))).await;
        for names in [100, 1_000, 10_000] {
            let all = move |redlock: Redlock, name| {
                cycle(redlock.lock_all((0..names).map(|i| format!("{name}:{i}")), TTL))
            };
            let mut runs = Runs::default();
            for _ in 0..3 {
                let redlock = redlock.clone();
                runs.0.push(repeat_for(SHORT_RUN, 1, move |name| all(redlock.clone(), name)).await);
            }
            println!("| `lock_all` of {names} | 1 | {runs} | |");
        }
        let read = |redlock: Redlock, name| cycle(redlock.read(name, TTL));
        row("readers, each of its own resource", 256, redlock, read).await;
        for tasks in [256, 2_560] {
            let read = move |redlock, _| read(redlock, "shared".into());
            row("readers of one resource", tasks, redlock, read).await;
            let permit = async |redlock: Redlock, _| {
                let permit = redlock.semaphore("pool", 10_000).acquire(TTL).await.unwrap();
                permit.release().await.unwrap();
            };
            row("permits of 10,000", tasks, redlock, permit).await;
        }
    });
}

pub fn shapes() {
    on_runtime(async move {
        let nodes = Nodes::start(5);
        let (urls, redlock) = (nodes.urls(), &client(nodes.urls()).await);
        let rows = async |what: &str, other: Redlock| {
            for tasks in [1, 256] {
                let other = other.clone();
                row(what, tasks, redlock, move |_, name| cycle(other.lock(name, TTL))).await;
            }
        };
        table(COLUMNS);
        let first = move |_, name| cycle(Redlock::new(&urls).unwrap().lock(name, TTL));
        row("a new client's first lock", 1, redlock, first).await;
        for bytes in [1_000, 10_000] {
            let long = move |redlock: Redlock, name: String| {
                cycle(redlock.lock(name + &"x".repeat(bytes), TTL))
            };
            row(&format!("names of {bytes} bytes"), 256, redlock, long).await;
        }
        for count in [1, 3, 9] {
            let nodes = Nodes::start(count);
            rows(&format!("N = {count}"), client(nodes.urls()).await).await;
        }
        let authority = Authority::generate();
        let start = |_| TlsNode::start(&authority, "127.0.0.1", &["--tls-auth-clients", "no"]);
        let secure: Vec<TlsNode> = (0..5).map(start).collect();
        let builder = Redlock::builder().tls(Tls::default().ca(authority.pem()));
        let other = builder.build(secure.iter().map(TlsNode::url)).unwrap();
        until_voting(&other, 5).await;
        rows("TLS", other).await;
        for tasks in [10_000, 100_000] {
            let mut runs = Runs::default();
            for _ in 0..3 {
                runs.0.push(cycles_for(SHORT_RUN, redlock, tasks).await);
            }
            println!("| plain locks | {tasks} | {runs} | |");
        }
    });
}
