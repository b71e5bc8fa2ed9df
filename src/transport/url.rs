//! Reads a list of nodes as people write it. An error never repeats a URL, which may hold a password
//! in a place where no parser would look for one.

use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};

use super::finding::{Group, SLOTS};
use super::target::{Route, Target};
use crate::error::{Error, Result, require};
use crate::limits::MAX_NODES;
use crate::settings::Settings;

const PLAIN: &str = "redis://[user:password@]host[:port][/database]";
const SENTINEL: &str = "redis+sentinel://[user:password@]host[:port][,host…]/group[/database]\
                        [?sentinel_password=…[&sentinel_user=…]]";
const CLUSTER: &str = "redis+cluster://[user:password@]host[:port][,host…]";
const ENCODING: &str = "percent-encode a password's special characters, \
                        such as %23 for #, %2F for /, %3F for ?, %2C for a comma and %20 for a space";

/// The nodes that `lists` name, each of which has any number of them.
pub(crate) fn targets(
    lists: impl IntoIterator<Item = impl AsRef<str>>,
    settings: &Settings,
) -> Result<Vec<Target>> {
    let mut urls = Vec::new();
    for list in lists.into_iter().take(MAX_NODES + 1) {
        let before = urls.len();
        split(list.as_ref(), &mut urls)?;
        // It may be a setting that was left unset, and the client would then use too few nodes.
        if urls.len() == before {
            return Err(invalid(before, &format!("it is empty; the form is {PLAIN}")));
        }
    }
    require!((1..=MAX_NODES).contains(&urls.len()), "a client needs from 1 to {MAX_NODES} nodes");
    let mut targets = Vec::new();
    for (position, url) in urls.iter().enumerate() {
        let nodes = parse(url).map_err(|why| invalid(position, &why))?;
        require!(
            nodes.len() == 1 || urls.len() == 1,
            "a Cluster is a whole deployment, so its URL must be the only one"
        );
        targets.extend(nodes);
    }
    targets.iter().try_for_each(|target| target.check_tls(settings))?;
    Ok(targets)
}

fn invalid(position: usize, why: &str) -> Error {
    Error::Invalid(format!("the URL of node {} is not valid: {why}", position + 1))
}

/// Adds the URLs of a list, which is split at commas and white space unless those are part of a URL.
fn split(list: &str, urls: &mut Vec<String>) -> Result<()> {
    let is_separator = |character: char| character == ',' || character.is_whitespace();
    let (mut gap, mut after_url) = (String::new(), false);
    for piece in list.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        if !word.is_empty() {
            let last = urls.last_mut().filter(|_| after_url && !word.contains("://"));
            match last {
                Some(url) if continues(url, word) => url.extend([&gap, word]),
                _ if word.contains("://") || is_socket(word) => {
                    urls.push(word.to_owned());
                    after_url = true;
                }
                // This may be the tail of a password, whose head would be shown as an address.
                _ if word.contains('@') => {
                    let why = format!("a node with a password needs the form {PLAIN}; {ENCODING}");
                    return Err(invalid(urls.len(), &why));
                }
                _ => {
                    let scheme = if word.starts_with('/') { "unix" } else { "redis" };
                    urls.push(format!("{scheme}://{word}"));
                    after_url = false;
                }
            }
            gap.clear();
        }
        gap.push_str(&piece[word.len()..]);
    }
    Ok(())
}

/// Whether `word`, which has no scheme, belongs to the `url` before it.
fn continues(url: &str, word: &str) -> bool {
    let has_port = word.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let is_node = has_port && !word.contains('@') || word.starts_with('/');
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    if is_socket(url) || rest.contains('?') {
        !is_node
    } else if scheme.contains('+') {
        !rest.contains('/')
    } else {
        !rest.contains('@') && parse(url).is_err()
    }
}

fn is_socket(url: &str) -> bool {
    let url = url.to_ascii_lowercase();
    ["unix:/", "redis+unix:/", "valkey+unix:/"].iter().any(|scheme| url.starts_with(scheme))
}

/// The nodes of one URL, or what is wrong with it.
fn parse(url: &str) -> Result<Vec<Target>, String> {
    if is_socket(url) {
        return Ok(vec![fixed(&read(url, "unix:///path")?, false)]);
    }
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    let (protocol, topology) = scheme.split_once('+').unwrap_or((&scheme, ""));
    let secure = ["rediss", "valkeys"].contains(&protocol);
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
    if tail.ends_with("#insecure") {
        return Err("#insecure is not supported, so give the node's CA instead".into());
    }
    if tail.contains('#') {
        return Err(format!("it has a #; {ENCODING}"));
    }
    if path.contains('@') || query.contains('@') && !query.starts_with("sentinel_") {
        return Err(format!("it has an @ after a / or a ?; {ENCODING}"));
    }
    // The `redis` crate reads rediss:// only with a feature that would change the application's own
    // connections too, so it is always given redis://.
    match topology {
        _ if !secure && !["redis", "valkey"].contains(&protocol) => Err(unknown_scheme()),
        "" => Ok(vec![fixed(&read(&format!("redis://{rest}"), PLAIN)?, secure)]),
        "sentinel" => Ok(vec![sentinel(authority, path, query, secure)?]),
        "cluster" if ["", "/", "/0"].contains(&tail) => cluster(authority, secure),
        "cluster" => Err(format!("a Cluster has only database 0; the form is {CLUSTER}")),
        _ => Err(unknown_scheme()),
    }
}

fn unknown_scheme() -> String {
    format!("its scheme is unknown; the forms are {PLAIN}, {SENTINEL} and {CLUSTER}")
}

fn read(url: &str, form: &str) -> Result<ConnectionInfo, String> {
    url.into_connection_info().map_err(|error| format!("{error}; the form is {form}"))
}

fn fixed(info: &ConnectionInfo, secure: bool) -> Target {
    let (login, route) = (info.redis_settings().clone(), Route::Fixed(info.addr().clone()));
    Target::new(info.addr().to_string(), login, secure, route)
}

fn sentinel(authority: &str, path: &str, query: &str, secure: bool) -> Result<Target, String> {
    let path = path.trim_start_matches('/');
    let (name, database) = path.split_once('/').unwrap_or((path, ""));
    if name.is_empty() {
        return Err(format!("it lacks the group's name; the form is {SENTINEL}"));
    }
    let (seeds, login) = hosts(authority, 26379, database, SENTINEL)?;
    let (name, mut own) = (decode(name)?, RedisConnectionInfo::default());
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        own = match pair.split_once('=') {
            Some(("sentinel_user", user)) => own.set_username(decode(user)?),
            Some(("sentinel_password", password)) => own.set_password(decode(password)?),
            _ => return Err(format!("it has an unknown parameter; the form is {SENTINEL}")),
        };
    }
    // Clients that list the Sentinels in another order still give the node the same name.
    let first = seeds.iter().map(ToString::to_string).min().unwrap_or_default();
    let address = format!("{first}/{}", name.escape_debug());
    Ok(Target::new(address, login, secure, Route::Sentinel(seeds, Group { name, login: own })))
}

fn cluster(authority: &str, secure: bool) -> Result<Vec<Target>, String> {
    let (seeds, login) = hosts(authority, 6379, "", CLUSTER)?;
    let node = |slot: &'static super::finding::Slot| {
        let route = Route::Slot(seeds.clone(), slot);
        Target::new(format!("slot {}", slot.number), login.clone(), secure, route)
    };
    Ok(SLOTS.iter().map(node).collect())
}

/// Reads `user:password@a:1,b:2`, where a host with no port has the `usual` one.
fn hosts(
    authority: &str,
    usual: u16,
    database: &str,
    form: &str,
) -> Result<(Vec<ConnectionAddr>, RedisConnectionInfo), String> {
    let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (mut seeds, mut login) = (Vec::new(), None);
    for host in hosts.split([',', ' ', '\t', '\r', '\n']).filter(|host| !host.is_empty()) {
        let has_port = host.contains(':') && !host.ends_with(']');
        let host = if has_port { host.to_owned() } else { format!("{host}:{usual}") };
        let info = read(&format!("redis://{credentials}@{host}/{database}"), form)?;
        if !seeds.contains(info.addr()) {
            seeds.push(info.addr().clone());
        }
        login = Some(info.redis_settings().clone());
    }
    Ok((seeds, login.ok_or_else(|| format!("it has no host; the form is {form}"))?))
}

fn decode(text: &str) -> Result<String, String> {
    let text = percent_decode_str(text).decode_utf8();
    text.map(String::from).map_err(|_| "a part of it is not UTF-8 once decoded".into())
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn nodes(list: &str) -> Result<Vec<Target>> {
        targets([list], &Settings::default())
    }

    #[test]
    fn a_list_is_read_as_people_write_it() {
        for (list, expected) in [
            (" a, b:1\r\nREDIS://c/2 ,", "a:6379 b:1 c:6379/2"),
            ("/run/a.sock,unix:///my dir/b?pass=x,y c:1", "/run/a.sock /my dir/b c:1"),
            ("redis://:a,b c@host,d", "host:6379 d:6379"),
            ("redis+sentinel://u:p@t:1, s/m/3,a:1 b", "s:26379/m/3 a:1 b:6379"),
            ("redis+sentinel://s/m?sentinel_password=a,b@c,d:1", "s:26379/m d:1"),
            ("redis+cluster://:p@a:1, [::1]", "slot 2730 slot 8192 slot 13653"),
        ] {
            let addresses = nodes(list).unwrap().into_iter().map(|node| node.address);
            assert_eq!(addresses.collect::<Vec<_>>().join(" "), expected);
        }
    }

    /// A node as someone might write it, its address, and its password.
    fn draw_node(rng: &mut StdRng) -> (String, String, Option<String>) {
        let host = *["a", "node-1.example.com", "10.0.0.7", "[::1]"].choose(rng).unwrap();
        let port: u16 = rng.random_range(1..=u16::MAX);
        let address = format!("{}:{port}", host.trim_matches(['[', ']']));
        let password: String = draw_text(rng, &["x", ",", " ", "@", "/", "#", "?", ":", "%", "é"]);
        let login = format!("u:{}@", utf8_percent_encode(&password, NON_ALPHANUMERIC));
        let scheme = *["redis", "REDIS", "valkey"].choose(rng).unwrap();
        match rng.random_range(0..5) {
            0 => (format!("{host}:{port}"), address, None),
            1 => (format!("/run/{port}.sock"), format!("/run/{port}.sock"), None),
            2 => (format!("{scheme}://{host}:{port}/3"), format!("{address}/3"), None),
            3 => (format!("{scheme}://{login}{host}:{port}"), address, Some(password)),
            _ => {
                let url = format!("{scheme}+sentinel://{login}{host}:{port},zz/m");
                (url, format!("{address}/m"), Some(password))
            }
        }
    }

    fn draw_text(rng: &mut StdRng, pieces: &[&str]) -> String {
        (0..rng.random_range(1..8)).map(|_| *pieces.choose(rng).unwrap()).collect()
    }

    #[test]
    fn any_list_gives_its_nodes_whatever_separates_them() {
        let rng = &mut StdRng::seed_from_u64(1);
        for _ in 0..1000 {
            let drawn: Vec<_> = (0..rng.random_range(1..5)).map(|_| draw_node(rng)).collect();
            let gap = |rng: &mut StdRng| draw_text(rng, &[",", " ", "\t", "\r\n"]);
            let list = drawn.iter().fold(gap(rng), |list, (url, ..)| list + url + &gap(rng));
            let items = targets(drawn.iter().map(|(url, ..)| url), &Settings::default());
            for read in [nodes(&list), items] {
                let read = read.unwrap_or_else(|error| panic!("{list:?}: {error}"));
                let read = read.iter().map(|node| (&node.address, node.login.password()));
                let meant = drawn.iter().map(|(_, address, secret)| (address, secret.as_deref()));
                assert_eq!(Vec::from_iter(read), Vec::from_iter(meant), "{list:?}");
            }
        }
    }

    #[test]
    fn a_password_that_is_not_encoded_shows_in_no_error_or_address() {
        let rng = &mut StdRng::seed_from_u64(1);
        let pieces = ["sesame", "1", ",", " ", "@", "/", "#", "?", ":", "%", "é", "[", "&", "="];
        let forms = ["redis://u:$@a:1", "redis+sentinel://:$@a,b/m", "redis+cluster://u:$@a,b:1"];
        for _ in 0..20_000 {
            let list = forms.choose(rng).unwrap().replace('$', &draw_text(rng, &pieces));
            let shown = match nodes(&list) {
                Ok(nodes) => {
                    let servers = nodes.iter().flat_map(Target::listed).map(ToString::to_string);
                    servers.chain(nodes.iter().map(|node| node.address.clone())).collect()
                }
                Err(error) => error.to_string(),
            };
            assert!(!shown.contains("sesame"), "{list:?}: {shown}");
        }
    }

    #[test]
    fn the_sentinels_have_a_login_of_their_own() {
        let url = "redis+sentinel://u:p%2C@s,t/m%2F?sentinel_password=a+%26&sentinel_user=v";
        let node = nodes(url).unwrap().remove(0);
        let Route::Sentinel(seeds, Group { name, login }) = &node.route else { panic!() };
        assert_eq!((seeds.len(), &**name), (2, "m/"));
        assert_eq!((node.login.username(), node.login.password()), (Some("u"), Some("p,")));
        assert_eq!((login.username(), login.password()), (Some("v"), Some("a+&")));
    }

    #[test]
    fn an_error_names_its_cause_and_never_the_password() {
        for (list, cause) in [
            ("redis://:sec#ret@host", "%23"),
            ("redis://user:1#secret@host", "%23"),
            ("redis://:a@sec?ret@host", "%3F"),
            ("redis+cluster://user:1/secret@host", "%2F"),
            ("redis://user:1,secret@host", "%2C"),
            (":secret@host", "needs the form"),
            ("rediss://:secret@host/#insecure", "CA"),
            ("http://:secret@host", "scheme"),
            ("redis+sentinel://:secret@host", "group's name"),
            ("redis+sentinel://host/m?password=secret", "unknown parameter"),
            ("redis+sentinel://:secret@/m", "no host"),
            ("redis+cluster://:secret@host/1", "database 0"),
            ("redis://a redis+cluster://:secret@host", "only one"),
            (" , ", "it is empty"),
        ] {
            let message = nodes(list).err().expect(list).to_string();
            assert!(message.contains(cause) && !message.contains("ret"), "{list}: {message}");
        }
    }
}
