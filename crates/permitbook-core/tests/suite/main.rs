//! The state machine, through its public API alone. One binary, because linking is slow.

mod algorithms;
mod cache;
mod custom;
mod memory;
mod migration;
mod pause_and_close;
mod refusals;
mod requests;
mod support;
mod waiters;
mod waitlist;
