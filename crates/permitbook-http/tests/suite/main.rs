//! Both layers, as their users see them. One binary, since linking is slow.

mod accessors;
mod addresses;
mod changes;
mod churn;
mod client;
mod config;
mod grpc;
mod keys;
mod nginx;
mod parsers;
mod pauses;
mod queueing;
mod replicas;
mod responses;
mod rules;
mod settling;
mod sockets;
mod stores;
mod support;
