//! The stated limits. Input past one of them is refused at once.

use std::time::Duration;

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
