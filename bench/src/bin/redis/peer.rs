//! limitador as a decider.

use std::collections::HashMap;
use std::sync::Arc;

use limitador::AsyncRateLimiter;
use limitador::limit::Namespace;
use limitador::storage::redis::AsyncRedisStorage;
use permitbook::Limit;
use redis::aio::ConnectionManager;

use crate::deciders::{Decider, client};

/// It has fixed windows only, and reads and counts in two steps, so it can admit too many.
pub struct Limitador(AsyncRateLimiter, Namespace);

impl Decider for Limitador {
    async fn connect(url: &str, limit: &Limit) -> Self {
        let connection = ConnectionManager::new(client(url)).await.unwrap();
        let storage = AsyncRedisStorage::from_provider(Arc::new(connection));
        let limiter = AsyncRateLimiter::new_with_storage(Box::new(storage));
        let size = permitbook::Limiter::new(limit.clone())
            .unwrap()
            .quota()
            .limit;
        let per_user = ["user".try_into().unwrap()];
        // An id gives it shorter keys, which are quicker to make.
        limiter.add_limit(limitador::limit::Limit::with_id(
            "api",
            "api",
            size,
            crate::MINUTE.as_secs(),
            [],
            per_user,
        ));
        Self(limiter, "api".into())
    }

    async fn decide(&self, key: &str) -> bool {
        let context = HashMap::from([("user".to_owned(), key.to_owned())]).into();
        !self
            .0
            .check_rate_limited_and_update(&self.1, &context, 1)
            .await
            .unwrap()
            .limited
    }
}
