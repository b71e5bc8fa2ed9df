//! The command on a terminal, which `script` provides.

use super::*;
use crate::support::copies;

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

/// An interactive shell with job control, in which `$R` is the command. It does not echo.
fn shell(nodes: &Nodes) -> Running {
    let bash = "stty -echo; echo started; exec bash --norc --noediting -i";
    let mut command = with_nodes(&nodes.urls(), "script");
    command.args(["-qec", bash, "/dev/null"]).env("R", REDLOCK).env("HISTFILE", "/dev/null");
    let mut shell = Running::start(&mut command);
    shell.expect("started");
    shell
}

#[test]
fn it_shows_whom_it_waits_for_and_then_hands_over_the_terminal() {
    let nodes = Nodes::start(1);
    let first = holder(&nodes, "--label first\x1b[2J a");
    let mut shell = shell(&nodes);
    shell.send("$R run a -- sh -c 'echo asking; read word </dev/tty; echo got $word' | cat\n");
    assert!(shell.expect("waiting for \"a\"").ends_with(r#"("first\u{1b}[2J")"#));
    first.finish();
    shell.expect("asking");
    shell.send("hello\n");
    assert_eq!(shell.expect("got "), "hello");
}

#[test]
fn ctrl_c_reaches_the_command_once() {
    let nodes = Nodes::start(1);
    let mut shell = shell(&nodes);
    let traps = "trap \"n=\\$((n+1)); echo interrupted\" INT; trap \"echo count \\$n; exit\" TERM";
    let job = format!("{traps}; echo pid $PPID; while :; do read line; done");
    shell.send(&format!("$R run a -- sh -c '{job}'\n"));
    let warden = shell.expect_pid();
    let holder = json(&nodes, "status a")["leases"][0]["holder"]["pid"].as_i64().unwrap();
    let holder = Pid::from_raw(holder as i32);
    // Two signals that arrive together count as one, so a second is held back until later.
    signal(warden, Signal::SIGSTOP);
    shell.send(CTRL_C);
    shell.expect("interrupted");
    signal(warden, Signal::SIGCONT);
    signal(holder, Signal::SIGTERM);
    assert_eq!(shell.expect("count "), "1");
}

#[test]
fn ctrl_c_ends_a_loop_and_reaches_a_command_that_left_the_process_group() {
    let nodes = Nodes::start(1);
    let mut shell = shell(&nodes);
    shell.send("for i in 1 2; do $R run a -- setsid sh -c 'echo ready; exec sleep 60'; done\n");
    shell.expect("ready");
    shell.send(CTRL_C);
    eventually_blocking("it releases", || copies(&nodes, "a") == 0);
    shell.send("echo status $?\n");
    assert_eq!(shell.expect("status "), "130");
}

#[test]
fn a_suspended_job_goes_on_if_resumed_in_time_and_is_ended_if_not() {
    let nodes = Nodes::start(1);
    let mut shell = shell(&nodes);
    shell.send("$R run a -- sh -c 'echo ready; read word; exit $word'\n");
    shell.expect("ready");
    shell.send(CTRL_Z);
    shell.expect("Stopped");
    shell.send("fg; echo status $?\n7\n");
    assert_eq!(shell.expect("status "), "7");

    shell.send("$R run --ttl 3 a -- sh -c 'trap \"\" TERM; echo pid $$; exec sleep 60'\n");
    let command = shell.expect_pid();
    shell.send(CTRL_Z);
    shell.expect("Stopped");
    eventually_blocking("the lock expires", || copies(&nodes, "a") == 0);
    assert!(!is_alive(command));
    shell.send("fg; echo status $?\n");
    assert_eq!(shell.expect("status "), "70");
}

#[test]
fn reset_asks_first() {
    let nodes = Nodes::start(3);
    redlock(&nodes, "run a -- true").finish().is(0, "");
    let mut shell = shell(&nodes);
    for (answer, status) in [("no", "1"), ("yes", "0")] {
        let one = format!("--nodes {}", nodes[0].url());
        shell.send(&format!("$R reset {one}; echo reset: $?; $R doctor {one}; echo doctor: $?\n"));
        shell.expect("type yes");
        shell.send(&format!("{answer}\n"));
        assert_eq!(shell.expect("reset: "), status);
        assert_eq!(shell.expect("doctor: "), status);
    }
}

#[test]
fn repair_shows_its_progress() {
    let nodes = Nodes::start(1);
    script(&nodes, "a", "true").finish().is(0, "");
    nodes[0].restart_from(&nodes[0].snapshot());
    let mut shell = shell(&nodes);
    shell.send("TERM=xterm $R repair\n");
    shell.expect("1 of 1 nodes vote");
    assert!(shell.out.text().contains("0/1 prefixes"));
}

#[test]
fn a_watched_list_redraws_the_screen_and_fits_it() {
    let nodes = Nodes::start(1);
    let _holder = holder(&nodes, "a b c d e f g h");
    let mut shell = shell(&nodes);
    shell.send("stty rows 6 cols 70; $R list --watch\n");
    for _ in 0..2 {
        assert!(shell.expect("\x1b[H\x1b[J").starts_with("RESOURCE"));
        shell.expect("7 more lines");
    }
    shell.send(CTRL_C);
}
