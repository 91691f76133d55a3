//! Each page of the manual as a doctest.

#![cfg(doctest)]

#[doc = include_str!("../../../README.md")]
mod readme {}

#[doc = include_str!("../../../docs/limits-as-text.md")]
mod limits_as_text {}

#[doc = include_str!("../../../docs/pick-a-limit.md")]
mod pick_a_limit {}

#[doc = include_str!("../../../docs/waiting.md")]
mod waiting {}

#[doc = include_str!("../../../docs/priorities.md")]
mod priorities {}

#[doc = include_str!("../../../docs/throttle-bytes.md")]
mod throttle_bytes {}

#[doc = include_str!("../../../docs/testing.md")]
mod testing {}

#[doc = include_str!("../../../docs/observe.md")]
mod observe {}

#[doc = include_str!("../../../docs/coming-from.md")]
mod coming_from {}

#[doc = include_str!("../../../docs/keys-and-chains.md")]
mod keys_and_chains {}

#[doc = include_str!("../../../docs/restarts.md")]
mod restarts {}

#[doc = include_str!("../../../docs/call-an-api.md")]
mod call_an_api {}

#[doc = include_str!("../../../docs/write-an-algorithm.md")]
mod write_an_algorithm {}

#[doc = include_str!("../../../docs/share-a-limit.md")]
mod share_a_limit {}

#[doc = include_str!("../../../docs/protect-a-server.md")]
mod protect_a_server {}

#[doc = include_str!("../../../docs/overload.md")]
mod overload {}

#[doc = include_str!("../../../docs/proxies.md")]
mod proxies {}

#[doc = include_str!("../../../docs/slow-clients.md")]
mod slow_clients {}

#[doc = include_str!("../../../docs/plans.md")]
mod plans {}

#[doc = include_str!("../../../docs/logins.md")]
mod logins {}

#[doc = include_str!("../../../docs/rule-files.md")]
mod rule_files {}

#[doc = include_str!("../../../docs/operate-a-server.md")]
mod operate_a_server {}

#[doc = include_str!("../../../docs/http-client.md")]
mod http_client {}

#[doc = include_str!("../../../docs/no-std.md")]
mod no_std {}

#[doc = include_str!("../../permitbook-core/README.md")]
mod core_readme {}
