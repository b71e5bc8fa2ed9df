//! The evidence that there are never two holders.
//!
//! Clients run one [`workload`] under faults and write one [`history`], which [`check`] judges and
//! [`timeline`] draws. [`real`] does so with processes and containers, and [`sim`] in a
//! deterministic simulation.

pub mod check;
pub mod history;
pub mod real;
pub mod sim;
pub mod timeline;
pub mod workload;
