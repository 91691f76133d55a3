//! The core's behaviour, through its public API alone. One binary, because linking is slow.

#![cfg(not(permitbook_loom))]

mod adaptive;
mod api;
mod at_most;
mod calendar;
mod chains;
mod changing;
mod clock_panics;
mod clocks;
mod combinations;
mod counting;
mod custom;
mod earlier_usage;
mod extremes;
mod foreign_code;
mod key_table;
mod keys;
mod leases;
mod lockout;
mod model;
#[cfg(feature = "persist")]
mod persist;
mod prepared;
mod queueing;
mod reserving;
#[cfg(feature = "persist")]
mod snapshots;
mod soak;
mod support;
mod sweeping;
mod threads;
mod traces;
mod unpolled;
mod with_limit;
mod withdrawing;
