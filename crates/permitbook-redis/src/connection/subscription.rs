//! Receives the script's notifications, each of which names a key whose waiters should call.
//!
//! Notifications only save time. A queue that misses one calls at its next heartbeat, and while
//! there is no subscription, as behind some proxies and ACLs, queues poll.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use hashbrown::HashMap;
use redis::aio::PubSub;
use redis::{RedisConnectionInfo, RedisResult};
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, interval_at, sleep, timeout};

use super::endpoint::Endpoint;
use super::node::MIN_CONNECT_TIMEOUT;
use super::routes::Routes;
use crate::id::generate_id;
use crate::key::KeyId;
use crate::{Few, lock};

const PING_INTERVAL: Duration = Duration::from_secs(5);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

/// Wakes the task of one queue.
#[derive(Default)]
pub(crate) struct Signal {
    notify: Notify,
    is_call_due: AtomicBool,
}

impl Signal {
    /// Wakes the task, without asking it to call Redis.
    pub fn wake(&self) {
        self.notify.notify_one();
    }

    /// Asks the task to call Redis again, even if a call is in flight.
    pub fn request_call(&self) {
        self.is_call_due.store(true, SeqCst);
        self.wake();
    }

    pub fn take_call_request(&self) -> bool {
        self.is_call_due.swap(false, SeqCst)
    }

    pub async fn wait(&self) {
        self.notify.notified().await;
    }
}

/// The signals of this process's queues, on all runtimes.
#[derive(Default)]
pub(super) struct Listeners(Mutex<HashMap<KeyId, Few<Arc<Signal>>>>);

impl Listeners {
    pub fn notify(&self, key_id: KeyId) {
        let signals = lock(&self.0).get(&key_id).cloned();
        signals
            .iter()
            .flatten()
            .for_each(|signal| signal.request_call());
    }

    fn notify_all(&self) {
        let signals: Vec<_> = lock(&self.0).values().flatten().cloned().collect();
        signals.iter().for_each(|signal| signal.request_call());
    }
}

/// One runtime's channel, and the task that keeps it subscribed.
pub(crate) struct Subscription {
    pub channel_id: u64,
    listeners: Arc<Listeners>,
    is_active: Arc<AtomicBool>,
    task: OnceLock<AbortHandle>,
}

impl Subscription {
    pub(super) fn new(listeners: Arc<Listeners>) -> Self {
        Self {
            channel_id: generate_id() as u64,
            listeners,
            is_active: Arc::default(),
            task: OnceLock::new(),
        }
    }

    pub(super) fn start(&self, routes: Arc<Routes>, prefix: &str, call_timeout: Duration) {
        self.task.get_or_init(|| {
            let subscriber = Subscriber {
                channel: format_channel(prefix, self.channel_id),
                routes,
                listeners: self.listeners.clone(),
                is_active: self.is_active.clone(),
                timeout: call_timeout.max(MIN_CONNECT_TIMEOUT),
            };
            tokio::spawn(subscriber.run()).abort_handle()
        });
    }

    /// Whether notifications are being received.
    pub fn is_active(&self) -> bool {
        self.is_active.load(SeqCst)
    }

    pub fn add_listener(&self, key_id: KeyId, signal: Arc<Signal>) {
        lock(&self.listeners.0)
            .entry(key_id)
            .or_default()
            .push(signal);
    }

    pub fn remove_listener(&self, key_id: KeyId, signal: &Arc<Signal>) {
        let mut listeners = lock(&self.listeners.0);
        if let Some(signals) = listeners.get_mut(&key_id) {
            signals.retain(|other| !Arc::ptr_eq(other, signal));
            if signals.is_empty() {
                listeners.remove(&key_id);
            }
        }
    }

    /// Returns the number of keys that have waiters in this process.
    pub fn count_keys(&self) -> usize {
        lock(&self.listeners.0).len()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.task.get().map(AbortHandle::abort);
    }
}

struct Subscriber {
    channel: String,
    routes: Arc<Routes>,
    listeners: Arc<Listeners>,
    is_active: Arc<AtomicBool>,
    timeout: Duration,
}

impl Subscriber {
    async fn run(self) {
        let mut retry_delay = MIN_RETRY_DELAY;
        loop {
            // A cluster passes each message to all its nodes, so any of them will do.
            if let Ok(node) = self.routes.owner(0, Instant::now() + self.timeout).await
                && let Ok(Ok(pubsub)) =
                    timeout(self.timeout, subscribe(node.endpoint(), &self.channel)).await
            {
                self.set_active(true);
                self.receive(pubsub).await;
                self.set_active(false);
                retry_delay = MIN_RETRY_DELAY;
            }
            self.routes.refresh_soon();
            sleep(retry_delay).await;
            retry_delay = MAX_RETRY_DELAY.min(retry_delay * 2);
        }
    }

    /// Every queue calls again: it may have missed a notification, or must now poll.
    fn set_active(&self, is_active: bool) {
        self.is_active.store(is_active, SeqCst);
        self.listeners.notify_all();
    }

    /// Returns when the connection closes or stalls.
    async fn receive(&self, pubsub: PubSub) {
        let (mut sink, mut messages) = pubsub.split();
        let forward = async {
            while let Some(message) = messages.next().await {
                if let Ok(key_id) = message.get_payload_bytes().try_into() {
                    self.listeners.notify(KeyId::from_le_bytes(key_id));
                }
            }
        };
        // Subscribing again changes nothing, and unlike `PING` it needs no further right.
        let ping = async {
            let mut ticks = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
            loop {
                ticks.tick().await;
                if !matches!(
                    timeout(self.timeout, sink.subscribe(&self.channel)).await,
                    Ok(Ok(()))
                ) {
                    return;
                }
            }
        };
        tokio::select! {
            () = forward => {}
            () = ping => {}
        }
    }
}

pub(super) fn format_channel(prefix: &str, channel_id: u64) -> String {
    format!("{prefix}:wake:{channel_id:016x}")
}

pub(super) async fn subscribe(endpoint: &Endpoint, channel: &str) -> RedisResult<PubSub> {
    let anonymous = RedisConnectionInfo::default().set_skip_set_lib_name();
    let mut settings = anonymous.clone();
    if let Some(credentials) = &endpoint.credentials {
        let (user, password) = credentials.fetch().await.map_err(std::io::Error::other)?;
        settings = settings.set_password(password);
        if user != "default" {
            settings = settings.set_username(user);
        }
    }
    let mut pubsub = match PubSub::new(&settings, endpoint.open_stream().await?).await {
        // A server that has no password rejects one, which other connections also tolerate.
        Err(error) if error.kind() == redis::ErrorKind::AuthenticationFailed => {
            PubSub::new(&anonymous, endpoint.open_stream().await?).await?
        }
        result => result?,
    };
    pubsub.subscribe(channel).await?;
    Ok(pubsub)
}
