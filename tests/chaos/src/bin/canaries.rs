//! `make canaries`: plants the bugs in a scratch copy of the source, and runs the simulation with
//! each in turn until it is caught.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use clap::Parser;
use redlock_chaos::sim::canary::{Canary, SWITCH, patched_files, repository};
use redlock_chaos::sim::{Premise, Simulation};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Shows that the simulation catches each bug in tests/canaries.
#[derive(Parser)]
struct Options {
    /// The bugs to plant; all of them if none is named.
    names: Vec<String>,
    /// How many seeds a bug may take.
    #[arg(long, default_value_t = 50_000)]
    seeds: u64,
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    let canaries = Canary::all()?;
    if let Some(name) = options.names.iter().find(|name| canaries.iter().all(|c| c.name != **name))
    {
        return Err(format!("tests/canaries has no {name}.patch").into());
    }
    let is_wanted =
        |canary: &&Canary| options.names.is_empty() || options.names.contains(&canary.name);
    let scratch = Scratch(repository().join("target/canaries"));
    scratch.copy_source(&patched_files(&canaries)?)?;
    let mut all_caught = true;
    println!("{:<34}{:<12}{:>8}", "planted bug", "caught by", "seeds");
    for canary in canaries.iter().filter(is_wanted) {
        let (name, rule) = (&canary.name, format!("{:?}", canary.breaks));
        match scratch.hunt(canary, &rule, options.seeds)? {
            Some(seed) => {
                confirm(seed, canary.premise)?;
                println!("{name:<34}{rule:<12}{:>8}", seed + 1);
            }
            None => {
                println!("{name:<34}NOT CAUGHT in {} seeds", options.seeds);
                all_caught = false;
            }
        }
    }
    Ok(if all_caught { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A seed shows a planted bug only if the library passes it without that bug.
fn confirm(seed: u64, premise: Premise) -> Result<()> {
    match Simulation::new(seed, premise).run().violations.first() {
        Some(broken) => {
            Err(format!("seed {seed} fails with no bug planted: {}", broken.message).into())
        }
        None => Ok(()),
    }
}

/// A copy of the source, which keeps its build from one time to the next.
struct Scratch(PathBuf);

impl Scratch {
    /// Copies the repository, with the `patched` files in place of their originals.
    fn copy_source(&self, patched: &BTreeMap<PathBuf, String>) -> Result<()> {
        let mut pending: Vec<PathBuf> = fs::read_dir(repository())?
            .map(|entry| Ok(entry?.file_name().into()))
            .collect::<Result<_>>()?;
        pending.retain(|path| path != Path::new("target") && path != Path::new(".git"));
        while let Some(path) = pending.pop() {
            let source = repository().join(&path);
            if source.is_dir() {
                for entry in fs::read_dir(source)? {
                    pending.push(path.join(entry?.file_name()));
                }
            } else if let Some(text) = patched.get(&path) {
                self.write(&path, text.as_bytes())?;
            } else {
                self.write(&path, &fs::read(source)?)?;
            }
        }
        Ok(())
    }

    /// The first seed in which `canary` breaks `rule`.
    fn hunt(&self, canary: &Canary, rule: &str, seeds: u64) -> Result<Option<u64>> {
        let output = Command::new(env!("CARGO"))
            .args(["run", "--quiet", "--profile=sim", "--package=redlock-chaos", "--bin=sim"])
            .args(["--target-dir=target", "--", "--rule", rule])
            .args(["--premise", &canary.premise.to_string()])
            .args(["--seeds", &seeds.to_string()])
            .args(canary.faults.iter().flat_map(|fault| ["--with", fault]))
            .env(SWITCH, &canary.name)
            .current_dir(&self.0)
            .output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        let seed = report.lines().find_map(|line| line.strip_prefix("FAILED: seed ")?.parse().ok());
        // With a fault asked for, a hunt may run too few seeds to count. It has then caught nothing.
        if seed.is_none() && !output.status.success() && !report.contains("FAILED: too few") {
            let errors = String::from_utf8_lossy(&output.stderr);
            return Err(format!("{} did not build or run:\n{report}{errors}", canary.name).into());
        }
        Ok(seed)
    }

    /// Leaves a file that is already right untouched, so that Cargo rebuilds only what changed.
    fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let path = self.0.join(path);
        if fs::read(&path).ok().as_deref() != Some(bytes) {
            fs::create_dir_all(path.parent().ok_or("a file has a directory")?)?;
            fs::write(path, bytes)?;
        }
        Ok(())
    }
}
