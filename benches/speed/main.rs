//! The benchmarks. With no arguments it runs every section; otherwise the named ones.
//!
//! Each section has its own process and its own servers, and prints a Markdown table.

mod budget;
mod chart;
mod contended;
mod cycles;
mod floor;
mod guarded;
mod interfaces;
mod load;
mod measure;
mod queues;
mod recovery;
mod repair;
mod sale;
mod scale;
mod topology;
mod wide;

use std::process::{Command, ExitCode};

const SECTIONS: [(&str, fn()); 28] = [
    ("cycles", cycles::healthy),
    ("budget", budget::run),
    ("faults", cycles::faulty),
    ("guarded", guarded::run),
    ("slow", load::slow),
    ("names", load::names),
    ("idle", load::idle),
    ("contended", contended::run),
    ("hot", contended::hot),
    ("sale", sale::run),
    ("queues", queues::clients),
    ("waits", queues::waits),
    ("overlaps", queues::overlaps),
    ("permits", queues::permits),
    ("last-permit", queues::last_permit),
    ("distance", scale::distance),
    ("holding", scale::holding),
    ("repair", repair::run),
    ("repair-far", repair::far),
    ("recover-clients", recovery::clients),
    ("recover-leases", recovery::leases),
    ("recover-keys", recovery::keys),
    ("sentinel", topology::sentinel),
    ("cluster", topology::cluster),
    ("features", wide::features),
    ("shapes", wide::shapes),
    ("interfaces", interfaces::run),
    ("chart", chart::draw),
];

fn main() -> ExitCode {
    let mut names: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if names.first().is_some_and(|word| word == sale::SELLER) {
        sale::seller(&names[1..]);
        return ExitCode::SUCCESS;
    }
    if let [name] = &names[..] {
        let Some((_, section)) = SECTIONS.iter().find(|(known, _)| known == name) else {
            eprintln!("no section {name:?}; there are {:?}", SECTIONS.map(|(name, _)| name));
            return ExitCode::FAILURE;
        };
        println!("\n## {name}\n");
        section();
        return ExitCode::SUCCESS;
    }
    if names.is_empty() {
        names.extend(SECTIONS.map(|(name, _)| name.to_owned()));
    }
    let run =
        |name| Command::new(std::env::current_exe().unwrap()).arg(name).status().unwrap().success();
    if names.iter().all(run) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
