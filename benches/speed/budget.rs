//! Where the processor time of an uncontended cycle goes. It is also what to run under callgrind.

use redlock_harness::Nodes;

use crate::measure::{RUNS, client, cycles, node_time, on_runtime, spread, table};
use crate::scale::cpu_time;

pub fn run() {
    on_runtime(async {
        let nodes = Nodes::start(5);
        let redlock = client(nodes.urls()).await;
        let (mut own, mut theirs, mut all) = (Vec::new(), Vec::new(), 0.0);
        for _ in 0..RUNS {
            let (began, before) = (std::time::Instant::now(), (cpu_time(), node_time(&nodes)));
            let count = cycles(&redlock, 256).await.rate * began.elapsed().as_secs_f64();
            own.push((cpu_time() - before.0).as_secs_f64() * 1e6 / count);
            theirs.push((node_time(&nodes) - before.1).as_secs_f64() * 1e6 / count);
            all += count;
        }
        table("cycles | processor time for each: the client | the five nodes");
        println!("| {all:.0} | {} | {} |", spread(own, 1, " µs"), spread(theirs, 1, " µs"));
    });
}
