//! The evidence that there are never two holders.
//!
//! Clients run one workload under faults and write one [`history`], which [`check`] judges and
//! [`timeline`] draws.

pub mod check;
pub mod history;
pub mod timeline;
pub mod workload;
