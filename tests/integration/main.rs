//! The library's promises, each checked through the public API on real servers.

mod support;

mod locking;
