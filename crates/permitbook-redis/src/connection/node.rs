//! One server, and a connection to it that is replaced when it breaks or stalls.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, Pipeline, RedisConnectionInfo, RedisError,
    RedisResult, Value,
};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::attempt::Attempt;
use super::endpoint::Endpoint;
use super::sharding::{Sharding, ShardingCache};
use crate::{Error, lock};

/// Connecting takes several round trips, and must succeed even where calls have a short timeout.
pub(super) const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_RECONNECT_BACKOFF: Duration = Duration::from_millis(100);
const MAX_RECONNECT_BACKOFF: Duration = Duration::from_secs(2);
const INVALID_CREDENTIALS: &str = "the user name or password is missing or wrong";

pub(super) enum Failure {
    NotSent(Error),
    /// The server answered with an error.
    Refused(RedisError),
    MayHaveRun(Error),
}

pub(super) struct Node {
    endpoint: Endpoint,
    timeout: Duration,
    state: Mutex<State>,
    /// When `disconnect_with_backoff` last closed the connection, and the delay until it may again.
    last_disconnect: Mutex<Option<(Instant, Duration)>>,
}

enum State {
    /// With the failure that closed the last connection, if it stalled.
    Closed(Option<Error>),
    Connecting(Attempt<Arc<Open>>),
    Open(Arc<Open>),
}

struct Open {
    connection: MultiplexedConnection,
    /// The task that reads and writes the socket. It ends when the server closes the connection,
    /// so one that closed while idle is replaced before a call, which cannot be resent, uses it.
    driver: JoinHandle<()>,
    sharding: ShardingCache,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Node {
    pub fn new(endpoint: Endpoint, timeout: Duration) -> Self {
        Self {
            endpoint,
            timeout,
            state: Mutex::new(State::Closed(None)),
            last_disconnect: Mutex::default(),
        }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn address(&self) -> &ConnectionAddr {
        &self.endpoint.address
    }

    pub fn alternative_names(&self) -> &[String] {
        &self.endpoint.alternative_names
    }

    pub fn error(&self, cause: impl Display) -> Error {
        self.endpoint.build_error(cause)
    }

    pub fn build_reply_error(&self, reply: &RedisError) -> Error {
        match reply.code() {
            Some("NOAUTH") => self.error(INVALID_CREDENTIALS),
            _ => self.error(reply),
        }
    }

    /// Closes the connection after a reply for which [`requires_reconnect`] is true, unless that
    /// was done within the back-off delay. The delay doubles while such replies continue.
    pub fn disconnect_with_backoff(&self) {
        let mut last_disconnect = lock(&self.last_disconnect);
        let delay = match *last_disconnect {
            Some((time, delay)) if time.elapsed() < delay => return,
            Some((time, delay)) if time.elapsed() < delay + MAX_RECONNECT_BACKOFF => {
                MAX_RECONNECT_BACKOFF.min(delay * 2)
            }
            _ => MIN_RECONNECT_BACKOFF,
        };
        *last_disconnect = Some((Instant::now(), delay));
        *lock(&self.state) = State::Closed(None);
    }

    pub async fn get_sharding(
        self: &Arc<Self>,
        prefix: &str,
        deadline: Instant,
    ) -> Result<Sharding, Error> {
        let open = self.open(deadline).await?;
        open.sharding.get_or_probe(self, prefix, deadline).await
    }

    /// Sends `command` once, after `ASKING` if a cluster's redirect requires that.
    pub async fn query(
        &self,
        command: Cmd,
        asking: bool,
        deadline: Instant,
    ) -> Result<Value, Failure> {
        let send = |mut connection: MultiplexedConnection| async move {
            if !asking {
                return connection.send_packed_command(&command).await;
            }
            let mut both = redis::pipe();
            both.cmd("ASKING").add_command(command);
            let mut replies = connection.send_packed_commands(&both, 1, 1).await?;
            Ok(replies.pop().unwrap_or(Value::Nil))
        };
        match self.send_request(send, deadline).await? {
            Value::ServerError(error) => Err(Failure::Refused(error.into())),
            value => Ok(value),
        }
    }

    /// Returns one reply for each command. An error reply is a `Value::ServerError`.
    pub async fn query_pipeline(&self, pipeline: &Pipeline) -> Result<Vec<Value>, Error> {
        let deadline = Instant::now() + self.timeout.max(MIN_CONNECT_TIMEOUT);
        let send = |mut connection: MultiplexedConnection| async move {
            connection
                .send_packed_commands(pipeline, 0, pipeline.len())
                .await
        };
        self.send_request(send, deadline)
            .await
            .map_err(|failure| match failure {
                Failure::NotSent(error) | Failure::MayHaveRun(error) => error,
                Failure::Refused(reply) => self.build_reply_error(&reply),
            })
    }

    /// Runs `send` on the connection, and closes the connection if it fails or stalls.
    async fn send_request<T, F: Future<Output = RedisResult<T>>>(
        &self,
        send: impl FnOnce(MultiplexedConnection) -> F,
        deadline: Instant,
    ) -> Result<T, Failure> {
        let open = self.open(deadline).await.map_err(Failure::NotSent)?;
        // A call that spent its time on connecting proves nothing against the connection. Closing
        // it would leave the next call just as short of time, for ever.
        let proves_stall = deadline >= Instant::now() + self.timeout * 9 / 10;
        let reply = send(open.connection.clone());
        let (error, stalled) = match timeout_at(deadline, reply).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(broken)) => (self.error(broken), false),
            Err(_) => (self.error("no reply within the timeout"), true),
        };
        let mut state = lock(&self.state);
        let is_current = matches!(&*state, State::Open(current) if Arc::ptr_eq(current, &open));
        if is_current && (proves_stall || !stalled) {
            *state = State::Closed(stalled.then(|| error.clone()));
        }
        Err(Failure::MayHaveRun(error))
    }

    async fn open(&self, deadline: Instant) -> Result<Arc<Open>, Error> {
        let attempt = {
            let mut state = lock(&self.state);
            loop {
                *state = match &*state {
                    State::Open(open) if !open.driver.is_finished() => return Ok(open.clone()),
                    State::Open(_) => State::Closed(None),
                    State::Closed(failure) => State::Connecting(Attempt::start(
                        connect(self.endpoint.clone(), self.timeout),
                        failure.clone(),
                    )),
                    State::Connecting(attempt) => match (attempt.success(), attempt.rested()) {
                        (Some(open), _) => State::Open(open),
                        (_, Some(Err(failure))) => State::Closed(Some(failure)),
                        _ => break attempt.clone(),
                    },
                };
            }
        };
        let result = attempt.result(deadline).await;
        let open = result.unwrap_or_else(|| Err(self.error("no connection within the timeout")))?;
        let mut state = lock(&self.state);
        if matches!(*state, State::Connecting(_)) {
            *state = State::Open(open.clone());
        }
        Ok(open)
    }
}

/// Returns whether `reply` means that the script wrote nothing and a new connection may succeed:
/// the host name may now resolve to the new primary, or the credentials have expired.
pub(super) fn requires_reconnect(reply: &RedisError) -> bool {
    match reply.code() {
        Some("READONLY" | "MASTERDOWN" | "NOAUTH") => true,
        // Redis 6 wraps the error of a command in a script.
        Some("ERR") => reply
            .detail()
            .is_some_and(|detail| detail.contains("-READONLY ")),
        _ => false,
    }
}

async fn connect(endpoint: Endpoint, timeout: Duration) -> Result<Arc<Open>, Error> {
    let deadline = Instant::now() + timeout.max(MIN_CONNECT_TIMEOUT);
    let result = timeout_at(deadline, set_up_connection(&endpoint)).await;
    result.unwrap_or_else(|_| Err(endpoint.build_error("no connection within the timeout")))
}

/// Uses RESP2, and sends no command but `AUTH` and `SELECT`: some proxies close the connection on
/// `HELLO` or `CLIENT SETINFO`.
async fn set_up_connection(endpoint: &Endpoint) -> Result<Arc<Open>, Error> {
    // Fetched first, since a server may close a connection that is slow to authenticate.
    let user_and_password = match &endpoint.credentials {
        Some(credentials) => Some(credentials.fetch().await.map_err(|error| {
            endpoint.build_error(format!("`credentials_provider` failed: {error}"))
        })?),
        None => None,
    };
    let stream = endpoint
        .open_stream()
        .await
        .map_err(|error| endpoint.build_error(error))?;
    let settings = RedisConnectionInfo::default().set_skip_set_lib_name();
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    let (connection, driver) = MultiplexedConnection::new_with_config(&settings, stream, config)
        .await
        .map_err(|error| endpoint.build_error(error))?;
    let driver = tokio::spawn(driver);
    let mut open = Open {
        connection,
        driver,
        sharding: ShardingCache::default(),
    };
    if let Some((user, password)) = &user_and_password {
        authenticate(&mut open.connection, user, password)
            .await
            .map_err(|error| build_setup_error(endpoint, "AUTH", &error))?;
    }
    if endpoint.database != 0 {
        redis::cmd("SELECT")
            .arg(endpoint.database)
            .exec_async(&mut open.connection)
            .await
            .map_err(|error| build_setup_error(endpoint, "SELECT", &error))?;
    }
    Ok(Arc::new(open))
}

async fn authenticate(
    connection: &mut MultiplexedConnection,
    user: &str,
    password: &str,
) -> RedisResult<()> {
    // Proxies without ACLs accept only the form without a user name.
    let user = (user != "default").then_some(user);
    let is_unnecessary = |error: &RedisError| {
        error
            .detail()
            .is_some_and(|detail| detail.contains("without any password configured"))
    };
    match redis::cmd("AUTH")
        .arg(user)
        .arg(password)
        .exec_async(connection)
        .await
    {
        Err(error) if is_unnecessary(&error) => Ok(()),
        result => result,
    }
}

/// Omits the server's message, which may quote the rejected command and its password.
fn build_setup_error(endpoint: &Endpoint, command: &str, error: &RedisError) -> Error {
    match error.code() {
        Some("WRONGPASS" | "NOAUTH") => endpoint.build_error(INVALID_CREDENTIALS),
        Some(code) => endpoint.build_error(format!("rejected {command} with {code}")),
        None => endpoint.build_error(error),
    }
}
