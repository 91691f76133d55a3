#![doc = include_str!("../README.md")]

mod address;
mod admission;
mod builder;
mod changes;
mod composite_store;
mod concurrency;
mod counters;
#[cfg(feature = "file")]
mod file;
mod key;
mod key_handle;
mod key_id;
mod live_rules;
mod local_store;
mod log_once;
mod matcher;
#[cfg(feature = "metrics")]
mod metrics;
mod path;
mod permit;
#[cfg(feature = "persist")]
mod persistence;
mod policy;
mod rejection;
mod request;
mod routes;
mod rule;
mod rule_set;
mod settlement;
mod stats;
pub mod store;

pub use address::{Address, Networks};
pub use admission::{Admission, Outcome, PendingAdmission};
pub use builder::PolicyBuilder;
pub use changes::RuleChanges;
pub use concurrency::ConcurrencyClaims;
pub use counters::CompiledCounter;
#[cfg(feature = "file")]
pub use file::read_rules;
pub use key::{Key, KeyValue};
pub use key_handle::KeyHandle;
pub use key_id::KeyId;
pub use local_store::LocalStore;
pub use log_once::LogOnce;
pub use permit::Permit;
pub use policy::{Policy, Usage};
pub use rejection::{Cause, Rejection, RejectionInfo};
pub use request::{Attributes, CustomLimits, Protocol, Request, TierName};
pub use rule::Rule;
pub use rule_set::{CompiledRule, Frontend, NoFrontend, RuleSet};
pub use settlement::{SettleError, Settlement};
pub use stats::{RefusedKey, RuleStats};
