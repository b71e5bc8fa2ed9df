//! Settings from files and the environment, and health and status as JSON.

use std::process::Command;

use redlock::{Config, Error, Redlock};
use redlock_harness::Nodes;
use serde_json::{Value, json};

use crate::support::*;

fn config(json: Value) -> Result<Config, String> {
    serde_json::from_str(&json.to_string()).map_err(|error| error.to_string())
}

/// Runs the calling test again in a process that has `variables`.
fn again_with(variables: &[(&str, &str)]) {
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap()]);
    let output = again.env(CHILD, "1").envs(variables.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains(" 1 passed"), "{text}");
}

const CHILD: &str = "REDLOCK_TEST_HAS_VARIABLES";

#[tokio::test]
async fn a_client_comes_from_a_file() {
    let nodes = Nodes::start(3);
    let settings = json!({
        "nodes": nodes.urls(), "prefix": "app:", "label": "checkout", "assume_new": true,
        "drift_factor": 0.25, "drift_fixed": "10m", "tls_ca": "", "password_file": null,
    });
    let redlock = config(settings).unwrap().build().unwrap();
    let guard = ok(redlock.lock("r", HOUR)).await;
    assert!((34 * 60..35 * 60).contains(&guard.validity().as_secs()));
    until_everywhere(&nodes, "app:r").await;
    assert_eq!(ok(redlock.status("r")).await.leases[0].holder.label.as_deref(), Some("checkout"));
}

#[test]
fn settings_are_read_as_people_write_them() {
    for settings in [
        json!({ "nodes": "a:1, b:2", "node_timeout": "1s 500ms", "allow_eviction": true }),
        json!({ "nodes": ["a:1", "b:2"], "node-timeout": 1.5, "allowEviction": " Yes\r" }),
        json!({ "NODES": "a:1\r\nb:2\r\n", "NODE_TIMEOUT": "1500 MS", "allow_eviction": 1 }),
    ] {
        let config = config(settings).unwrap();
        let shown = "Config { nodes: .., node_timeout: 1.5s, allow_eviction: true }";
        assert_eq!(format!("{config:?}"), shown);
        assert_mentions(&format!("{:?}", config.build().unwrap()), &[r#"["a:1", "b:2"]"#]);
    }
    assert_eq!(config(json!("a:1")).unwrap().nodes().unwrap(), ["a:1"]);
}

#[test]
fn a_bad_setting_is_named_and_no_password_is_shown() {
    let url = "redis://:sesame@a";
    for (settings, cause) in [
        (json!({ "node_timout": "1s" }), "\"node_timout\" is not a setting; they are nodes, "),
        (json!({ url: true }), "a URL is not a setting"),
        (json!({ "node_timeout": url }), "node_timeout must be a duration"),
        (json!({ "node_timeout": [url] }), "node_timeout must be a single value"),
        (json!({ "node_timeout": "1ms" }), "node_timeout must be from 2ms"),
        (json!({ "node_timeout": 1, "nodeTimeout": 2 }), "is given twice"),
        (json!({ "assume_new": url }), "assume_new must be true or false"),
        (json!({ "drift_factor": url }), "drift_factor must be a number"),
        (json!({ "drift_factor": 2, "nodes": url }), "drift factor must be from"),
        (json!({ "prefix": 7 }), "put it in quotes"),
        (json!({ "nodes": { "a": url } }), "nodes must be text, or a list"),
        (json!({ "nodes": [url, ""] }), "node 2"),
        (json!({ "nodes": [] }), "no nodes are given"),
        (json!({ "nodes": url, "password_file": "sesame" }), "cannot read the password_file"),
        (json!({ "nodes": url, "tls_key": "sesame" }), "tls_key needs"),
        (json!([url]), "a table of settings"),
    ] {
        let message = config(settings).map_or_else(
            |message| message,
            |config| format!("{config:?}: {}", config.build().unwrap_err()),
        );
        assert!(message.contains(cause) && !message.contains("sesame"), "{cause}: {message}");
    }
}

#[test]
fn a_client_comes_from_the_environment_where_an_empty_variable_is_unset() {
    if std::env::var_os(CHILD).is_some() {
        let redlock = redlock::blocking::Redlock::from_env().unwrap();
        return drop(redlock.lock("r", HOUR).hold_at_least(HOUR).wait().unwrap());
    }
    let nodes = Nodes::start(1);
    again_with(&[
        ("REDLOCK_NODES", &nodes[0].url()),
        ("REDLOCK_PREFIX", "app:"),
        ("REDLOCK_ASSUME_NEW", "1"),
        ("REDLOCK_NODE_TIMEOUT", ""),
        ("REDLOCK_PASSWORD_FILE", ""),
        ("REDLOCK_TLS_SERVER_NAME", ""),
        ("REDLOCK_ALLOW_EVICTION", " "),
    ]);
    assert_eq!(copies(&nodes, "app:r"), 1);
}

#[test]
fn a_bad_variable_is_named_unless_the_setting_is_given_already() {
    if std::env::var_os(CHILD).is_none() {
        return again_with(&[("REDLOCK_NODES", ""), ("REDLOCK_NODE_TIMEOUT", "soon")]);
    }
    let message = assert_error!(Redlock::from_env(), Error::Invalid(_));
    assert_mentions(&message, &["REDLOCK_NODE_TIMEOUT must be a duration"]);
    let config = config(json!({ "node_timeout": 1 })).unwrap().or_env().unwrap();
    assert_mentions(&assert_error!(config.build(), Error::Invalid(_)), &["set REDLOCK_NODES"]);
}

#[tokio::test]
async fn health_and_status_serialize() {
    let (nodes, redlock) = deployment(3).await;
    nodes[2].kill();
    until_voting(&redlock, 2).await;
    let _permit = ok(redlock.semaphore("r", 2).acquire(HOUR)).await;

    let health = json!(redlock.health().await);
    assert_eq!(json!([health["voting"], health["majority"], health["spare"]]), json!([2, 2, 0]));
    let [up, down] = [0, 2].map(|node| &health["nodes"][node]);
    assert_eq!(json!([up["state"], up["problem"], down["state"]]), json!(["voting", null, "down"]));
    assert!(up["latency_ms"].is_f64() && down["problem"].is_string());

    let status = json!(ok(redlock.status("r")).await);
    let lease = &status["leases"][0];
    assert_eq!(
        json!([status["state"], lease["mode"], lease["permits"]]),
        json!(["held", "permit", 2])
    );
    assert_eq!(lease["holder"]["pid"], std::process::id());
    assert!(lease["time_left_ms"].as_u64().unwrap() > 3_000_000);
    assert_eq!([0, 2].map(|node| &status["nodes"][node]["state"]), ["held", "unknown"]);
}
