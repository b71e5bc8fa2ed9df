//! Opening a connection, and the checks that decide whether the server behind it may vote.

use std::collections::HashMap;
use std::future::poll_fn;
use std::iter::empty;
use std::time::Duration;

use redis::{ConnectionAddr, PushKind, RedisConnectionInfo, Value, from_redis_value_ref};
use tokio::time::timeout;

use super::connection::{Connection, Watched, read_watched};
use super::decode::{accepted, unexpected};
use super::dial::open;
use super::encode::Verb;
use super::facts::Server;
use super::finding::{authority, group_name};
use super::link::{Endpoint, Transport};
use super::login::Login;
use super::target::{Target, unreachable};
use crate::environment::Stream;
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
pub(super) async fn connect(endpoint: &Endpoint, at: &ConnectionAddr) -> Result<Greeted, Problem> {
    let greeting = |stream, login| greet(endpoint, at, stream, login);
    let mut greeted = dial(&endpoint.transport, &endpoint.target, at, None, greeting).await?;
    check_distance(endpoint, &mut greeted).await?;
    Ok(greeted)
}

/// Checks that a node which has been too slow answers in time again, at next to no cost to it.
///
/// A greeting is dear, and a server works through it even if the client has given up. Without this,
/// a crowd that reconnects at once could keep a node too slow for ever with greetings alone.
pub(super) async fn knock(endpoint: &Endpoint, at: &ConnectionAddr) -> Result<(), Problem> {
    let Endpoint { transport, target, .. } = endpoint;
    let mut connection =
        Connection::new(open_secure(transport, target, at).await?, &endpoint.setup);
    let (settings, mut round_trip) = (&transport.settings, Duration::ZERO);
    // One slow answer may be the end of a freeze. If it is an error, the greeting will say why.
    for _ in 0..2 {
        let (sent, ping) = (settings.now(), connection.query([("PING", &[])]));
        let _ = timeout(2 * settings.node_timeout, ping).await.map_err(|_| Problem::Timeout)?;
        round_trip = settings.now().since(sent);
        if round_trip <= settings.node_timeout {
            return Ok(());
        }
    }
    Err(Problem::Distant(round_trip))
}

/// Refuses a node whose every reply would come too late. One slow greeting may be chance.
async fn check_distance(endpoint: &Endpoint, greeted: &mut Greeted) -> Result<(), Problem> {
    let (settings, connection) = (&endpoint.transport.settings, &mut greeted.connection);
    let (limit, sent) = (settings.node_timeout, settings.now());
    if sent.since(greeted.sent) <= limit {
        return Ok(());
    }
    connection.encoder.keyless("TIME", None::<u8>);
    let answer = async {
        connection.flush().await.map_err(unreachable)?;
        endpoint.observe(sent, &reply(connection).await?)
    };
    timeout(2 * limit, answer).await.map_err(|_| Problem::Timeout)??;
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
    let greeting = |stream, login: Option<Login>| async move {
        let mut connection = Connection::new(stream, &transport.setup);
        say_hello(&mut connection, login.as_ref());
        connection.flush().await.map_err(unreachable)?;
        let mode = check_hello(&reply(&mut connection).await?)?;
        Ok((connection, mode))
    };
    dial(transport, target, at, own, greeting).await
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

/// Opens a stream, with TLS if `target` has it, and runs `greet` on it with a login.
async fn dial<T, F: Future<Output = Result<T, Problem>>>(
    transport: &Transport,
    target: &Target,
    at: &ConnectionAddr,
    own: Option<&RedisConnectionInfo>,
    greet: impl FnOnce(Box<dyn Stream>, Option<Login>) -> F,
) -> Result<T, Problem> {
    let (settings, patience) = (&*transport.settings, 2 * transport.settings.node_timeout);
    let stream = open_secure(transport, target, at).await?;
    // Only now, so that the provider is not asked over and over for a node that is down.
    let (login, failure) = match own {
        Some(own) => (Login::of(own), None),
        None => target.log_in_as(settings).await?,
    };
    match (timeout(patience, greet(stream, login)).await, failure) {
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

async fn open_secure(
    transport: &Transport,
    target: &Target,
    at: &ConnectionAddr,
) -> Result<Box<dyn Stream>, Problem> {
    let settings = &transport.settings;
    let secure = target.secure(open(settings, at).await?, at, settings);
    // A plain port stays silent when it is sent a TLS greeting.
    let silence = |_| Problem::Handshake("no answer".into());
    timeout(2 * settings.node_timeout, secure).await.map_err(silence)?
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
    stream: Box<dyn Stream>,
    login: Option<Login>,
) -> Result<Greeted, Problem> {
    let (settings, setup) = (&endpoint.transport.settings, &endpoint.setup);
    let (database, in_cluster) = (endpoint.target.login.db(), endpoint.target.slot().is_some());
    let mut connection = Connection::new(stream, setup);
    say_hello(&mut connection, login.as_ref());
    let encoder = &mut connection.encoder;
    if database != 0 {
        encoder.keyless("SELECT", database);
    }
    encoder.keyless("TIME", None::<u8>);
    encoder.keyless("SUBSCRIBE", &setup.own_channel);
    encoder.keyless("SUBSCRIBE", &setup.change_channel);
    // The probe runs twice because EVAL and EVALSHA are separate permissions.
    encoder.command(Verb::Script(setup.probe), empty(), |_| ());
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

fn check_hello(reply: &Value) -> Result<Mode, Problem> {
    if let Value::ServerError(error) = reply {
        // Servers that lack HELLO repeat its arguments, and so the password, in their error.
        return Err(match error.code() {
            "WRONGPASS" | "NOAUTH" => Problem::Authentication,
            _ if error.details().is_some_and(|text| text.starts_with("max number")) => {
                unexpected(reply)
            }
            "DENIED" | "BUSY" | "LOADING" => unexpected(reply),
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
