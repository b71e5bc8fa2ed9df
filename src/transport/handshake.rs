//! Opening a connection, and the checks that decide whether the server behind it may vote.

use std::collections::HashMap;
use std::future::poll_fn;
use std::iter::empty;

use redis::{ConnectionAddr, PushKind, RedisConnectionInfo, Value, from_redis_value_ref};
use tokio::time::timeout;

use super::connection::{Connection, Watched, read_watched};
use super::decode::{accepted, unexpected};
use super::dial::open_secure;
use super::encode::Verb;
use super::facts::Server;
use super::finding::{authority, group_name};
use super::link::{Endpoint, Transport};
use super::login::Login;
use super::target::{Target, unreachable};
use crate::error::Problem;
use crate::time::Moment;

/// A connection that has passed the checks, and what they showed.
pub(super) struct Greeted {
    pub connection: Connection,
    pub server: Server,
    pub watched: Watched,
    pub sent: Moment,
    /// When it must log in anew.
    pub renew_at: Moment,
}

/// What kind of server answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Primary,
    Replica,
    Sentinel,
    Cluster,
}

/// Connects to the node's server and greets, in one round trip after the stream is open.
///
/// A greeting is dear, and a server works through it even if the client has given up. So one that
/// `was_slow` must first answer a `PING` in time, or a crowd that reconnects at once could keep it too
/// slow for ever with greetings alone.
pub(super) async fn connect(
    endpoint: &Endpoint,
    at: &ConnectionAddr,
    was_slow: bool,
) -> Result<Greeted, Problem> {
    let Endpoint { transport, target, setup, .. } = endpoint;
    let mut connection = Connection::new(open_secure(transport, target, at).await?, setup);
    // One slow answer may be the end of a freeze.
    if was_slow && let Err(problem) = ping(endpoint, &mut connection).await {
        if !matches!(problem, Problem::Distant(_)) {
            return Err(problem);
        }
        ping(endpoint, &mut connection).await?;
    }
    let greeting = |login| greet(endpoint, at, connection, login);
    let mut greeted = with_login(transport, target, at, None, greeting).await?;
    if transport.settings.now().since(greeted.sent) > transport.settings.node_timeout {
        ping(endpoint, &mut greeted.connection).await?;
    }
    Ok(greeted)
}

/// Fails unless the server answers within the node timeout. An error will do for an answer, unless
/// the server closes the connection after it.
async fn ping(endpoint: &Endpoint, connection: &mut Connection) -> Result<(), Problem> {
    let settings = &endpoint.transport.settings;
    let (limit, sent) = (settings.node_timeout, settings.now());
    connection.encoder.keyless("PING", None::<u8>);
    let answer = async {
        connection.flush().await.map_err(unreachable)?;
        reply(connection).await
    };
    let answer = timeout(2 * limit, answer).await.map_err(|_| Problem::Timeout)??;
    if turns_away(&answer) {
        return Err(unexpected(&answer));
    }
    let round_trip = settings.now().since(sent);
    if round_trip > limit { Err(Problem::Distant(round_trip)) } else { Ok(()) }
}

/// Connects to a server only to ask it questions, with `target`'s login unless it has its `own`.
pub(super) async fn log_in(
    transport: &Transport,
    target: &Target,
    at: &ConnectionAddr,
    own: Option<&RedisConnectionInfo>,
) -> Result<(Connection, Mode), Problem> {
    let stream = open_secure(transport, target, at).await?;
    let mut connection = Connection::new(stream, &transport.setup);
    let greeting = |login: Option<Login>| async move {
        say_hello(&mut connection, login.as_ref());
        connection.flush().await.map_err(unreachable)?;
        let mode = check_hello(&reply(&mut connection).await?)?;
        Ok((connection, mode))
    };
    with_login(transport, target, at, own, greeting).await
}

/// Deletes the mark of a slot that is being migrated, which still takes commands on keys that it has.
/// If the migration is aborted, every client then sees that locks may have left.
pub(super) async fn disown(endpoint: &Endpoint, at: &ConnectionAddr) -> Result<(), Problem> {
    let Endpoint { transport, target, setup, .. } = endpoint;
    let (mut connection, _) = log_in(transport, target, at, None).await?;
    let mark = [setup.hash_tag, &setup.watched[0]].concat();
    let deletion = async { connection.query([("DEL", &[&mark])]).await };
    timeout(transport.settings.node_timeout, deletion)
        .await
        .map_err(|_| Problem::Timeout)?
        .map(drop)
}

/// Runs `greet` with a login, and explains its failure. The stream is opened before this, so that the
/// provider of credentials is not asked over and over for a node that is down.
async fn with_login<T, F: Future<Output = Result<T, Problem>>>(
    transport: &Transport,
    target: &Target,
    at: &ConnectionAddr,
    own: Option<&RedisConnectionInfo>,
    greet: impl FnOnce(Option<Login>) -> F,
) -> Result<T, Problem> {
    let (settings, patience) = (&*transport.settings, 2 * transport.settings.node_timeout);
    let (login, failure) = match own {
        Some(own) => (Login::of(own), None),
        None => target.log_in_as(settings).await?,
    };
    match (timeout(patience, greet(login)).await, failure) {
        (Ok(Err(Problem::Authentication)), Some(failure)) => {
            target.forget_login();
            Err(failure)
        }
        (Ok(Err(problem @ Problem::Handshake(_))), _) => {
            let probe = timeout(patience, hangs_up_on_hello(transport, target, at)).await;
            Err(if probe == Ok(Ok(true)) { Problem::NoHello } else { problem })
        }
        (outcome, _) => outcome.unwrap_or(Err(Problem::Timeout)),
    }
}

/// Tells a proxy that closes the connection at a command which it lacks from a port that is not
/// for Redis at all.
async fn hangs_up_on_hello(
    transport: &Transport,
    target: &Target,
    at: &ConnectionAddr,
) -> Result<bool, Problem> {
    let stream = open_secure(transport, target, at).await?;
    let mut connection = Connection::new(stream, &transport.setup);
    let [pong] = connection.query([("PING", &[])]).await?;
    let is_redis = matches!(pong, Value::SimpleString(_) | Value::ServerError(_));
    Ok(is_redis && connection.query([("HELLO", &["3"])]).await.is_err())
}

fn say_hello(connection: &mut Connection, login: Option<&Login>) {
    let auth = login.map(|login| ("AUTH", &login.user, &login.password));
    connection.encoder.keyless("HELLO", (3, auth));
}

async fn greet(
    endpoint: &Endpoint,
    at: &ConnectionAddr,
    mut connection: Connection,
    login: Option<Login>,
) -> Result<Greeted, Problem> {
    let (settings, setup) = (&endpoint.transport.settings, &endpoint.setup);
    let (database, in_cluster) = (endpoint.target.login.db(), endpoint.target.slot().is_some());
    say_hello(&mut connection, login.as_ref());
    let encoder = &mut connection.encoder;
    if database != 0 {
        encoder.keyless("SELECT", database);
    }
    encoder.keyless("TIME", None::<u8>);
    encoder.keyless("SUBSCRIBE", &setup.own_channel);
    encoder.keyless("SUBSCRIBE", &setup.change_channel);
    // EVAL and EVALSHA are separate permissions. The first call does nothing but load the probe.
    encoder.command(Verb::Script(setup.probe), empty(), |args| {
        args.arg("load");
    });
    encoder.command(Verb::Script(setup.probe), empty(), |_| ());
    // Unlike MGET, this tells a mark key of the wrong type from none.
    encoder.command(Verb::Plain("GET"), [&*setup.watched[0]].into_iter(), |_| ());
    connection.ask_watched(setup);
    connection.encoder.keyless("INFO", None::<u8>);
    if in_cluster {
        connection.encoder.keyless("CLUSTER", "INFO");
    }
    let sent = settings.now();
    connection.flush().await.map_err(unreachable)?;

    let from = &mut connection;
    check_mode(endpoint, at, check_hello(&reply(from).await?)?).await?;
    if database != 0 {
        accepted(reply(from).await?)?;
    }
    let time = reply(from).await?;
    let subscribed = accepted(reply(from).await?).and(accepted(reply(from).await?)).is_ok();
    accepted(reply(from).await?)?;
    let probed = accepted(reply(from).await?)?;
    check_mark_key(&reply(from).await?, &setup.script_args[0])?;
    let publishes = check_commands(&probed)?;
    let watched = read_watched(&reply(from).await?, &Watched::default())?.unwrap_or_default();
    let mut server = Server::new(endpoint.evictions.clone());
    server.facts.notifies = subscribed && publishes;
    server.read_all(&reply(from).await?, settings)?;
    if in_cluster {
        server.read_section(&accepted(reply(from).await?)?, settings)?;
    }
    endpoint.observe(sent, &time)?;
    connection.decoder.renew_allowance();
    let renew_at = login.map_or(Moment::NEVER, |login| login.renew_at);
    Ok(Greeted { connection, server, watched, sent, renew_at })
}

/// The next reply. A message that comes before the mark is read tells nothing new.
async fn reply(connection: &mut Connection) -> Result<Value, Problem> {
    loop {
        match connection.decoder.next() {
            Ok(Some(Value::Push { kind: PushKind::Message, .. })) => {}
            Ok(Some(reply)) => return Ok(reply),
            Ok(None) => poll_fn(|cx| connection.poll_fill(cx)).await.map_err(no_greeting)?,
            Err(Problem::Reply(what)) => return Err(Problem::Handshake(what)),
            Err(problem) => return Err(problem),
        }
    }
}

fn no_greeting(error: std::io::Error) -> Problem {
    // With TLS 1.3 a refused client certificate shows only on the first read.
    let text = error.to_string();
    if text.contains("alert") {
        Problem::Tls(format!("{text}; check the client certificate"))
    } else {
        Problem::Handshake(text)
    }
}

/// Checks that the server is what the URL says, and otherwise gives the URL to use.
async fn check_mode(endpoint: &Endpoint, at: &ConnectionAddr, mode: Mode) -> Result<(), Problem> {
    let Endpoint { transport, target, .. } = endpoint;
    match mode {
        Mode::Replica => Err(Problem::Replica),
        Mode::Cluster if target.slot().is_none() => {
            Err(Problem::ClusterNode(target.url_for("cluster", &authority(at))))
        }
        Mode::Sentinel => {
            let (mut connection, _) = log_in(transport, target, at, None).await?;
            let group = group_name(&mut connection).await.unwrap_or("GROUP".into());
            let rest = format!("{}/{}", authority(at), group.escape_debug());
            Err(Problem::Sentinel(target.url_for("sentinel", &rest)))
        }
        Mode::Primary | Mode::Cluster => Ok(()),
    }
}

/// Whether a server that is full, or in protected mode, is refusing the connection.
fn turns_away(reply: &Value) -> bool {
    let Value::ServerError(error) = reply else { return false };
    error.code() == "DENIED" || error.details().is_some_and(|text| text.starts_with("max number"))
}

fn check_hello(reply: &Value) -> Result<Mode, Problem> {
    if let Value::ServerError(error) = reply {
        // Servers that lack HELLO repeat its arguments, and so the password, in their error.
        return Err(match error.code() {
            "WRONGPASS" | "NOAUTH" => Problem::Authentication,
            _ if turns_away(reply) => unexpected(reply),
            "BUSY" | "LOADING" => unexpected(reply),
            _ => Problem::NoHello,
        });
    }
    let hello: HashMap<String, Value> =
        from_redis_value_ref(reply).map_err(|_| unexpected(reply))?;
    let field = |name| hello.get(name).and_then(|value| from_redis_value_ref::<String>(value).ok());
    // Older servers do not take HELLO at all.
    if let Some(version) = field("version").filter(|version| version.starts_with("6.0.")) {
        return Err(Problem::Outdated(version.escape_debug().to_string()));
    }
    match (field("mode").as_deref(), field("role").as_deref()) {
        (Some("sentinel"), _) => Ok(Mode::Sentinel),
        (Some("cluster"), _) => Ok(Mode::Cluster),
        (_, Some("replica")) => Ok(Mode::Replica),
        _ => Ok(Mode::Primary),
    }
}

/// Checks the reply to reading the mark, whose key starts with `own`.
fn check_mark_key(reply: &Value, own: &str) -> Result<(), Problem> {
    let Value::ServerError(error) = reply else { return Ok(()) };
    Err(match unexpected(reply) {
        _ if error.code() == "WRONGTYPE" => Problem::BadMark,
        // The probe cannot tell a denied command from a denied key.
        Problem::Permission(what) if what.contains("key") => Problem::Permission(format!(
            "the keys {own}* (if it is limited to a prefix, give the client that prefix)"
        )),
        other => other,
    })
}

/// Checks the probe's reply, and says whether the node can publish, which is optional.
fn check_commands(reply: &Value) -> Result<bool, Problem> {
    let (mut denied, mut disabled): (Vec<String>, Vec<String>) =
        from_redis_value_ref(reply).map_err(|_| unexpected(reply))?;
    let publishes = !denied.iter().chain(&disabled).any(|command| command == "PUBLISH");
    denied.retain(|command| command != "PUBLISH");
    disabled.retain(|command| command != "PUBLISH");
    if !disabled.is_empty() {
        return Err(Problem::Disabled(disabled.join(", ")));
    }
    if !denied.is_empty() {
        return Err(Problem::Permission(denied.join(", ")));
    }
    Ok(publishes)
}
