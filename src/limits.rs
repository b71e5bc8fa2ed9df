//! The stated limits. Input past one of them is refused at once.

use std::time::Duration;

use crate::error::{Result, require};

/// The longest TTL, and the longest duration in any setting: 365 days.
pub const MAX_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);
/// The longest resource name or key prefix, in bytes.
pub const MAX_NAME_BYTES: usize = 16 * 1024;
/// The longest holder label, in bytes.
pub const MAX_LABEL_BYTES: usize = 128;
/// The most nodes that a client can list.
pub const MAX_NODES: usize = 64;
/// The most names in one `lock_all`.
pub const MAX_NAMES: usize = 10_000;
/// The most permits that a semaphore can have.
pub const MAX_PERMITS: usize = 10_000;
/// The most acquisitions that one client can have under way, waiting ones included.
pub const MAX_PENDING: usize = 250_000;
/// The most memory that a node's replies to one batch may take. A node that sends or announces more
/// is dropped at once.
pub const MAX_REPLY_BYTES: usize = 64 << 20;

pub(crate) fn check_label(label: &str) -> Result<()> {
    require!(label.len() <= MAX_LABEL_BYTES, "the label must be at most {MAX_LABEL_BYTES} bytes");
    Ok(())
}

/// Checks the duration in a setting. A program that takes settings from its own users can give the
/// `name` that they know it by.
///
/// # Errors
/// [`Invalid`](crate::Error::Invalid) unless `value` is from `least` to [`MAX_TTL`].
pub fn check_duration(name: &str, value: Duration, least: Duration) -> Result<()> {
    require!(
        (least..=MAX_TTL).contains(&value),
        "{name} must be from {least:?} to 365 days, not {value:?}"
    );
    Ok(())
}

/// Checks the durations for [`hold_at_least`](crate::Acquire::hold_at_least) and
/// [`hold_at_most`](crate::Acquire::hold_at_most), each with its name as for [`check_duration`].
///
/// # Errors
/// [`Invalid`](crate::Error::Invalid) if no lease could keep to both.
pub fn check_hold(
    (least_name, least): (&str, Duration),
    (most_name, most): (&str, Option<Duration>),
) -> Result<()> {
    check_duration(least_name, least, Duration::ZERO)?;
    require!(
        most.is_none_or(|most| !most.is_zero() && most >= least),
        "{most_name} must be more than zero, and no less than {least_name}"
    );
    Ok(())
}
