//! Atomic helpers for data in your own Redis, which make a stalled holder's writes harmless.
//!
//! No lock can stop a holder that wakes after its lease from acting. A store can refuse it, if
//! every access carries the holder's [fencing token](crate::Guard::fencing_token). Reads must carry
//! it too: otherwise a late write can land between the next holder's read and its write, and be lost.
//!
//! ```no_run
//! use redlock::store::{fenced_get, fenced_set};
//! # async fn example(redlock: redlock::Redlock, mut store: redis::aio::MultiplexedConnection) -> redlock::Result<()> {
//! let guard = redlock.lock("lock:stock:42", std::time::Duration::from_secs(10)).await?;
//! let token = guard.fencing_token().await?;
//! let stock: u32 = fenced_get(&mut store, "stock:42", token).await?.unwrap_or(0);
//! fenced_set(&mut store, "stock:42", stock.saturating_sub(1), token).await?;
//! guard.release().await
//! # }
//! ```
//!
//! The highest token seen for a key is kept in `<key>:__redlock:token`. On a Redis Cluster, give
//! the key a hash tag, such as `{stock:42}`, so that both are in one slot. Writes keep a key's TTL.

use std::sync::LazyLock;

use redis::aio::ConnectionLike;
use redis::{FromRedisValue, Script, ToSingleRedisArg};

use crate::error::{Error, Result};

static FENCED: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("fenced.lua")));
static COMPARE_AND_SET: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("compare_and_set.lua")));

/// Reads `key` and records `token`, so that holders with lower tokens can no longer write.
///
/// # Errors
/// [`Error::Stale`] if a higher token has been seen, or [`Error::Store`].
pub async fn fenced_get<T: FromRedisValue>(
    connection: &mut impl ConnectionLike,
    key: &str,
    token: u64,
) -> Result<Option<T>> {
    fenced(connection, key, token, None::<&str>).await
}

/// Writes `value` to `key` and records `token`.
///
/// # Errors
/// [`Error::Stale`] if a higher token has been seen, or [`Error::Store`].
pub async fn fenced_set(
    connection: &mut impl ConnectionLike,
    key: &str,
    value: impl ToSingleRedisArg,
    token: u64,
) -> Result<()> {
    fenced::<()>(connection, key, token, Some(value)).await.map(drop)
}

async fn fenced<T: FromRedisValue>(
    connection: &mut impl ConnectionLike,
    key: &str,
    token: u64,
    value: Option<impl ToSingleRedisArg>,
) -> Result<Option<T>> {
    let mut call = FENCED.key(key);
    call.key(format!("{key}:__redlock:token")).arg(token).arg(value);
    let (newest, value): (u64, Option<T>) = call.invoke_async(connection).await?;
    if newest == token { Ok(value) } else { Err(Error::Stale { token, newest }) }
}

/// The optimistic lock: writes `new` only if `key` has the value `expected`, or is absent if that
/// is `None`. Says whether it wrote.
///
/// # Errors
/// [`Error::Store`].
pub async fn compare_and_set<V: ToSingleRedisArg>(
    connection: &mut impl ConnectionLike,
    key: &str,
    expected: Option<V>,
    new: V,
) -> Result<bool> {
    Ok(COMPARE_AND_SET.key(key).arg(new).arg(expected).invoke_async(connection).await?)
}
