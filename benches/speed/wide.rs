//! Every feature, and deployments of other shapes, each at a usual size and at a large one.

use std::sync::Arc;
use std::time::Instant;

use futures::future::join_all;
use redlock::{Acquire, Error, Redlock, Tls};
use redlock_harness::{Authority, Nodes, TlsNode};

use crate::measure::{RUN, Sample, TTL, client, cycles, on_runtime, repeat, table, until_voting};

/// Prints a row for `tasks` tasks that repeat `step`.
async fn row<F>(
    what: &str,
    tasks: usize,
    redlock: &Redlock,
    step: impl Fn(Redlock, String) -> F + Clone + Send + 'static,
) where
    F: Future<Output = ()> + Send,
{
    let redlock = redlock.clone();
    println!(
        "| {what} | {tasks} | {} |",
        repeat(tasks, move |name| step(redlock.clone(), name)).await
    );
}

async fn cycle(request: Acquire) {
    request.await.unwrap().release().await.unwrap();
}

pub fn features() {
    on_runtime(async {
        let nodes = Nodes::start(5);
        let redlock = &client(nodes.urls()).await;
        table("work | tasks | per second | p50 | p99");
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
        for names in [2, 100, 1_000, 10_000] {
            let all = move |redlock: Redlock, name| {
                cycle(redlock.lock_all((0..names).map(|i| format!("{name}:{i}")), TTL))
            };
            row(&format!("`lock_all` of {names}"), 1, redlock, all).await;
        }
        for tasks in [1, 1_000, 10_000] {
            row("readers of one resource", tasks, redlock, |redlock, _| {
                cycle(redlock.read("shared", TTL))
            })
            .await;
        }
        for tasks in [16, 10_000] {
            row("writers of one resource", tasks, redlock, |redlock, _| {
                cycle(redlock.lock("hot", TTL))
            })
            .await;
        }
        for (permits, taken, tasks) in [
            (2, 0, 1),
            (2, 0, 16),
            (1_000, 0, 1),
            (1_000, 999, 1),
            (1_000, 0, 1_000),
            (10_000, 9_999, 1),
        ] {
            let semaphore = redlock.semaphore(format!("pool:{permits}"), permits);
            let others = join_all((0..taken).map(|_| semaphore.acquire(TTL).into_future())).await;
            assert!(others.iter().all(Result::is_ok));
            let permit = move |_, _| {
                let request = semaphore.acquire(TTL);
                async { request.await.unwrap().release().await.unwrap() }
            };
            row(&format!("semaphore of {permits}, {taken} taken"), tasks, redlock, permit).await;
        }
    });
}

fn blocking(urls: Vec<String>, threads: usize) -> Sample {
    let redlock = redlock::blocking::Redlock::new(urls).unwrap();
    redlock.ready().unwrap();
    let began = Instant::now();
    let work = |thread: usize| {
        let cycle = |_| {
            let from = Instant::now();
            (from < began + RUN).then(|| {
                redlock.lock(format!("thread:{thread}"), TTL).wait().unwrap().release().unwrap();
                from.elapsed()
            })
        };
        (0..).map_while(cycle).collect::<Vec<_>>()
    };
    let times = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    Sample::new(times, began.elapsed())
}

pub fn shapes() {
    table("lock and release | tasks | per second | p50 | p99");
    let nodes = Nodes::start(5);
    for threads in [1, 64] {
        println!("| blocking API | {threads} | {} |", blocking(nodes.urls(), threads));
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let redlock = client(nodes.urls()).await;
        for tasks in [1, 256] {
            println!("| current-thread runtime | {tasks} | {} |", cycles(&redlock, tasks).await);
        }
    });
    on_runtime(async move {
        let (urls, redlock) = (nodes.urls(), &client(nodes.urls()).await);
        let first = move |_, name| cycle(Redlock::new(&urls).unwrap().lock(name, TTL));
        row("a new client's first lock", 1, redlock, first).await;
        for tasks in [256, 10_000, 100_000] {
            println!("| 5 nodes | {tasks} | {} |", cycles(redlock, tasks).await);
        }
        for bytes in [1_000, 10_000] {
            let long = move |redlock: Redlock, name: String| {
                cycle(redlock.lock(name + &"x".repeat(bytes), TTL))
            };
            row(&format!("names of {bytes} bytes"), 256, redlock, long).await;
        }
        for count in [1, 3, 7, 9] {
            let nodes = Nodes::start(count);
            let redlock = client(nodes.urls()).await;
            for tasks in [1, 256] {
                println!("| N = {count} | {tasks} | {} |", cycles(&redlock, tasks).await);
            }
        }
        let authority = Authority::generate();
        let start = |_| TlsNode::start(&authority, "127.0.0.1", &["--tls-auth-clients", "no"]);
        let nodes: Vec<TlsNode> = (0..5).map(start).collect();
        let builder = Redlock::builder().tls(Tls::default().ca(authority.pem()));
        let redlock = builder.build(nodes.iter().map(TlsNode::url)).unwrap();
        until_voting(&redlock, 5).await;
        for tasks in [1, 256] {
            println!("| TLS | {tasks} | {} |", cycles(&redlock, tasks).await);
        }
    });
}
