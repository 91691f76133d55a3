//! A seeded simulation, on virtual time, of a service behind a concurrency limit.
//! `docs/overload.md` gives the method and the results.

pub mod gate;
pub mod scenario;
pub mod simulation;
pub mod targets;
