//! The `redlock` command, over the library's public API. `docs/command.md` is its manual.
#![forbid(unsafe_code)]

mod args;
mod doctor;
mod exit;
mod handle;
mod inspect;
mod list;
mod operate;
mod output;
mod prefixes;
mod repair;
#[cfg(unix)]
mod run;
mod waiting;
mod words;

use std::process::ExitCode;

use args::{Action, Args};
use exit::{Failure, Outcome};

fn main() -> ExitCode {
    #[cfg(unix)]
    let outcome = run::inner_process().unwrap_or_else(|| block_on(act(Args::read())));
    #[cfg(not(unix))]
    let outcome = block_on(act(Args::read()));
    outcome.unwrap_or_else(Failure::report)
}

async fn act(Args { flags, action }: Args) -> Outcome {
    let client = flags.resolve()?;
    match action {
        #[cfg(unix)]
        Action::Run(job) => run::run(client, &job).await,
        #[cfg(not(unix))]
        Action::Run(_) => Err(Failure::usage("run needs a Unix system")),
        Action::Acquire(options) => handle::acquire(client, &options).await,
        Action::Release { handle } => handle::release(client, &handle).await,
        Action::Status { resource, format } => inspect::status(&client, &resource, format).await,
        Action::List(options) => list::list(&client, &options).await,
        Action::Doctor { only, format } => doctor::doctor(&client, only, format).await,
        Action::Repair(options) => repair::repair(&client, &options).await,
        Action::Forget { client: dead } => operate::forget(&client.connect()?, dead).await,
        Action::Resize => operate::resize(&client.connect()?).await,
        Action::Break { resource, now } => operate::break_lock(&client, &resource, now).await,
        Action::Reset { yes, force } => operate::reset(&client, yes, force).await,
        Action::Completions { shell } => output::print(&Args::completions(shell)),
    }
}

fn block_on(work: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A name lookup that hangs must not delay the exit.
    runtime.shutdown_background();
    outcome
}
