//! Atomic helpers for data in your own Redis, which make a stalled holder's writes harmless.
//!
//! No lock can stop a holder that wakes after its lease from acting. A store can refuse it, if
//! every access carries the holder's [fencing token](crate::Guard::fencing_token). Reads must carry
//! it too: otherwise a late write can land between the next holder's read and its write, and be lost.
//!
//! ```no_run
//! use redlock::store::{fenced_get, fenced_set};
//! # async fn example(redlock: redlock::Redlock, mut store: redlock::redis::aio::MultiplexedConnection) -> redlock::Result<()> {
//! let guard = redlock.lock("lock:stock:42", std::time::Duration::from_secs(10)).await?;
//! let token = guard.fencing_token().await?;
//! let stock: u32 = fenced_get(&mut store, "stock:42", token).await?.unwrap_or(0);
//! fenced_set(&mut store, "stock:42", stock.saturating_sub(1), token).await?;
//! guard.release().await
//! # }
//! ```
//!
//! Holders of a [read lock](crate::Redlock::read) use [`fenced_get_shared`].
//!
//! The highest token seen for a key is kept in `<key>:__redlock:token`, and shared reads add
//! `<key>:__redlock:readers`. Writes keep a key's TTL, and [`fenced_set_ex`] sets one. The tokens of a
//! value that expires go a day after it, so a holder that stalls for longer than that can write it
//! again. Other tokens stay for good, unless the store itself evicts them or loses its data.
//!
//! On a Redis Cluster any key works, and those two get a hash tag for its slot. That takes three
//! round trips, or one if the key has a hash tag of its own, such as `{stock:42}`.
//!
//! The store may be one of the lock's nodes, if data and locks have different keys. Every helper
//! refuses a key that is one of this library's locks, or has `__redlock:` in its name. No lock ever
//! replaces or removes a value that was written first. Another library's lock cannot be told from
//! a value with a TTL.

mod companion;

use std::sync::LazyLock;
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{
    ErrorKind, FromRedisValue, Script, ScriptInvocation, ServerErrorKind, ToRedisArgs,
    ToSingleRedisArg,
};

use crate::error::{Error, Result, require};
use crate::keys::RESERVED;
use crate::limits::check_duration;
use crate::time::millis;

macro_rules! script {
    ($file:literal) => {
        LazyLock::new(|| Script::new(concat!(include_str!("prelude.lua"), include_str!($file))))
    };
}

static FENCED: LazyLock<Script> = script!("fenced.lua");
static SHARED: LazyLock<Script> = script!("shared.lua");
static COMPARE_AND_SET: LazyLock<Script> = script!("compare_and_set.lua");

/// Reads `key` and records `token`, so that holders with lower tokens can no longer read or write.
///
/// # Errors
/// - [`Error::Stale`] if a higher token has been seen.
/// - [`Error::IsALock`] if the key is a lock, or [`Error::Invalid`] if its name is reserved.
/// - [`Error::Store`] if the connection fails, or the key is not a string.
pub async fn fenced_get<T: FromRedisValue>(
    connection: &mut impl ConnectionLike,
    key: &str,
    token: u64,
) -> Result<Option<T>> {
    Fenced { script: &FENCED, roles: &["token"], key, token, value: Vec::new() }
        .run(connection)
        .await
}

/// Like [`fenced_get`], for the holders of a [read lock](crate::Redlock::read). Writers with lower
/// tokens are refused from now on, and other readers are not.
///
/// # Errors
/// As for [`fenced_get`], but [`Error::Stale`] only if the higher token came through `fenced_get`
/// or [`fenced_set`]. A later writer has then had the lock, so this reader's lease is over.
pub async fn fenced_get_shared<T: FromRedisValue>(
    connection: &mut impl ConnectionLike,
    key: &str,
    token: u64,
) -> Result<Option<T>> {
    let roles = &["token", "readers"];
    Fenced { script: &SHARED, roles, key, token, value: Vec::new() }.run(connection).await
}

/// Writes `value` to `key` and records `token`.
///
/// # Errors
/// As for [`fenced_get`], but a key of another type is replaced, as by `SET`.
pub async fn fenced_set(
    connection: &mut impl ConnectionLike,
    key: &str,
    value: impl ToSingleRedisArg,
    token: u64,
) -> Result<()> {
    let call =
        Fenced { script: &FENCED, roles: &["token"], key, token, value: value.to_redis_args() };
    call.run::<()>(connection).await.map(drop)
}

/// Like [`fenced_set`], and the value expires after `ttl`. Its token is kept for a day beyond that.
///
/// # Errors
/// As for [`fenced_set`], and [`Error::Invalid`] unless `ttl` is from 1 ms to 365 days.
pub async fn fenced_set_ex(
    connection: &mut impl ConnectionLike,
    key: &str,
    value: impl ToSingleRedisArg,
    ttl: Duration,
    token: u64,
) -> Result<()> {
    check_duration("the value's TTL", ttl, Duration::from_millis(1))?;
    let (roles, value) = (&["token", "readers"], (value, millis(ttl)).to_redis_args());
    Fenced { script: &FENCED, roles, key, token, value }.run::<()>(connection).await.map(drop)
}

/// The optimistic lock: writes `new` only if `key` has the value `expected`, or is absent if that
/// is `None`. Says whether it wrote.
///
/// # Errors
/// As for [`fenced_get`], but never [`Error::Stale`].
pub async fn compare_and_set<V: ToSingleRedisArg>(
    connection: &mut impl ConnectionLike,
    key: &str,
    expected: Option<V>,
    new: V,
) -> Result<bool> {
    invoke(connection, key, COMPARE_AND_SET.key(key).arg(new).arg(expected)).await
}

/// A read or write that carries a token.
struct Fenced<'a> {
    script: &'a Script,
    /// The key's companions that the script takes.
    roles: &'a [&'a str],
    key: &'a str,
    token: u64,
    /// The new value, and its TTL if it gets one. Empty for a read.
    value: Vec<Vec<u8>>,
}

impl Fenced<'_> {
    /// Only the store can tell whether it is a Cluster, which it does by refusing the plain names.
    async fn run<T: FromRedisValue>(
        &self,
        connection: &mut impl ConnectionLike,
    ) -> Result<Option<T>> {
        match self.run_with(connection, companion::plain).await {
            Err(Error::Store(error))
                if error.kind() == ErrorKind::Server(ServerErrorKind::CrossSlot) => {}
            outcome => return outcome,
        }
        self.adopt_plain_companions(connection).await?;
        self.run_with(connection, companion::in_slot).await
    }

    /// Data that was moved into a Cluster has its tokens under their plain names, in other slots.
    /// Nothing writes there any more, so they can be copied in a step of their own.
    async fn adopt_plain_companions(&self, connection: &mut impl ConnectionLike) -> Result<()> {
        for role in self.roles {
            let get = redis::Cmd::get(companion::plain(self.key, role));
            if let Some(stored) = get.query_async::<Option<Vec<u8>>>(connection).await? {
                let mut set = redis::Cmd::set(companion::in_slot(self.key, role), stored);
                set.arg("NX").exec_async(connection).await?;
            }
        }
        Ok(())
    }

    async fn run_with<T: FromRedisValue>(
        &self,
        connection: &mut impl ConnectionLike,
        name: fn(&str, &str) -> String,
    ) -> Result<Option<T>> {
        let Self { script, roles, key, token, ref value } = *self;
        let companions: Vec<String> = roles.iter().map(|role| name(key, role)).collect();
        let mut call = script.key(key);
        call.key(companions).arg(token).arg(value);
        let (newest, value): (u64, Option<T>) = invoke(connection, key, &call).await?;
        if newest == token { Ok(value) } else { Err(Error::Stale { token, newest }) }
    }
}

/// Runs a script on `key`, unless that key belongs to the locks.
async fn invoke<T: FromRedisValue>(
    connection: &mut impl ConnectionLike,
    key: &str,
    call: &ScriptInvocation<'_>,
) -> Result<T> {
    // The store does not know the locks' prefix, so the word is reserved anywhere in the name.
    require!(!key.contains(RESERVED), "keys with {RESERVED:?} in their name are reserved");
    let reply: Option<T> = call.invoke_async(connection).await?;
    reply.ok_or_else(|| Error::IsALock { key: key.to_owned() })
}
