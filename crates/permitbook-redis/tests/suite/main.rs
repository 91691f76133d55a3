//! Every test here runs against real servers, which `permitbook-test-servers` starts.

mod access;
mod at_most;
mod batching;
mod chains;
mod check;
mod cluster;
mod conformance;
mod counting;
mod fairness;
mod faults;
mod format;
mod layers;
mod leases;
mod metrics;
mod outages;
mod processes;
mod property;
mod reserving;
mod sentinel;
mod settings;
mod several_limits;
mod sharding;
mod strain;
mod support;
mod upgrade;
mod waiting;
