//! The flags for reaching the nodes.

use redlock_harness::{Authority, Server, TlsNode, self_signed};

use super::*;
use crate::support::connections;

#[test]
fn the_password_file_is_read_for_every_connection() {
    let nodes = Nodes::start(1);
    let file = nodes[0].dir().join("password");
    let set_password = |password: &str| {
        let rules = ["resetpass", "on", &format!(">{password}"), "~*", "&*", "+@all"];
        nodes[0].run::<()>(&[&["ACL", "SETUSER", "app"], &rules[..]].concat());
        std::fs::write(&file, format!("{password}\r\n")).unwrap();
    };
    let url = nodes[0].url().replace("//", "//app@");
    let flags = format!("--nodes {url} --password-file {}", file.display());
    redlock(&nodes, &format!("list {flags}")).finish().is(2, "cannot read the --password-file");

    set_password(" first ");
    let holder = holder(&nodes, &format!("{flags} r"));
    set_password("second");
    nodes[0].run::<()>(&["CLIENT", "KILL", "USER", "app"]);
    eventually_blocking("it has logged in again", || !connections(&nodes[0]).is_empty());
    holder.finish().is(0, "");
    assert!(nodes[0].keys("r").is_empty());
}

#[test]
fn a_password_from_a_pipe_serves_a_command_that_connects_twice() {
    let nodes = Nodes::start(1);
    nodes[0].run::<()>(&["ACL", "SETUSER", "app", "on", ">sesame", "~*", "&*", "+@all"]);
    let url = nodes[0].url().replace("//", "//app@");
    redlock(&nodes, "acquire r").finish().is(0, "");
    let line =
        format!("echo sesame | \"$0\" break --now r --nodes {url} --password-file /dev/stdin");
    let mut shell = std::process::Command::new("sh");
    let output = shell.args(["-c", &line, env!("CARGO_BIN_EXE_redlock")]).output().unwrap();
    assert!(output.status.success() && nodes[0].keys("r").is_empty(), "{output:?}");
}

#[test]
fn tls_takes_a_nodes_own_certificate_or_a_server_name() {
    let (authority, own) = (Authority::generate(), self_signed(true, 3000));
    for (identity, trusted, more) in [
        (own.clone(), own.0, ""),
        (authority.issue("redis.test"), authority.pem(), " --tls-server-name redis.test"),
    ] {
        let node = TlsNode::presenting(identity, trusted.clone(), &["--tls-auth-clients", "no"]);
        let file = node.server.dir().join("trusted.pem");
        std::fs::write(&file, trusted).unwrap();
        let words = format!("run --tls-ca {}{more} r -- true", file.display());
        Running::start(with_nodes(&[node.url()], REDLOCK).args(words.split(' ')))
            .finish()
            .is(0, "");
    }
}

#[test]
fn the_timeouts_are_flags() {
    let server = Server::start();
    let link = server.proxy();
    link.delay(std::time::Duration::from_millis(60));
    let run = |flags: &str| {
        let words = format!("run {flags} -n r -- true");
        Running::start(with_nodes(&[link.url()], REDLOCK).args(words.split(' '))).finish()
    };
    run("--node-timeout 20ms").is(69, "node timeout");
    run("--node-timeout 2s --connect-timeout 9s --outage-timeout 1m").is(0, "");
    for flag in ["--node-timeout", "--connect-timeout"] {
        run(&format!("{flag} 0")).is(2, flag);
    }
}

#[test]
fn an_empty_variable_is_unset_and_a_flag_wins_over_a_variable() {
    let nodes = Nodes::start(1);
    let run = |words: &str, variables: &[(&str, &str)]| {
        let mut command = with_nodes(&nodes.urls(), REDLOCK);
        Running::start(command.envs(variables.iter().copied()).args(words.split(' '))).finish()
    };
    let empty = ["REDLOCK_NODE_TIMEOUT", "REDLOCK_TLS_CA", "REDLOCK_ALLOW_EVICTION"];
    run("run r -- true", &empty.map(|name| (name, ""))).is(0, "");
    run("list", &[("REDLOCK_NODES", "")]).is(2, "give --nodes or REDLOCK_NODES");
    let set = [("REDLOCK_NODE_TIMEOUT", "soon"), ("REDLOCK_PREFIX", "app:")];
    run("list", &set).is(2, "REDLOCK_NODE_TIMEOUT must be");
    run("run --node-timeout 2s --prefix= --hold-at-least 1h r -- true", &set).is(0, "");
    assert_eq!(nodes[0].keys("r"), ["r"]);
}
