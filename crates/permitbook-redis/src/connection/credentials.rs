//! The user name and password of a connection: fixed, or fetched for each connection.

use std::fmt::Display;
use std::sync::Arc;

use futures_util::future::BoxFuture;

type UserAndPassword = (String, String);
type Provider = dyn Fn() -> BoxFuture<'static, Result<UserAndPassword, String>> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Credentials {
    Fixed(UserAndPassword),
    Provider(Arc<Provider>),
}

impl Credentials {
    pub fn from_provider<F, E>(provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<UserAndPassword, E>> + Send + 'static,
        E: Display,
    {
        Self::Provider(Arc::new(move || {
            let result = provider();
            Box::pin(async move { result.await.map_err(|error| error.to_string()) })
        }))
    }

    /// Returns the user name and password, or the message of the provider's error.
    pub(super) async fn fetch(&self) -> Result<UserAndPassword, String> {
        match self {
            Self::Fixed(user_and_password) => Ok(user_and_password.clone()),
            Self::Provider(provider) => provider().await,
        }
    }
}
