#![doc = include_str!("../README.md")]

mod body;
mod call;
mod client;
mod common_methods;
mod outcome;
mod rejection;
mod request;
mod server;
mod settlement;

pub use body::ResponseBody;
pub use client::{
    ClientFuture, ClientLimit, ClientLimitBuilder, ClientLimitLayer, parse_seconds,
    requested_pause, time_until,
};
#[cfg(feature = "file")]
pub use permitbook_policy::read_rules;
pub use permitbook_policy::store::{self, OnOutage};
pub use permitbook_policy::{
    Attributes, Cause, CustomLimits, KeyHandle, KeyId, KeyValue, Permit, RefusedKey, RuleChanges,
    RuleStats, SettleError, TierName, Usage,
};
pub use rejection::Rejection;
pub use request::{Http, Key, RequestHead, Rule};
pub use server::{
    Fields, Granted, Refused, RequestBody, ServerFuture, ServerLimit, ServerLimitBuilder,
    ServerLimitLayer, Slot,
};
pub use settlement::Settlement;
