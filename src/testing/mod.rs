//! Locks with no Redis, for the tests of a program that uses them.

#[doc(hidden)]
pub mod node;
