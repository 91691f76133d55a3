//! A mock provider. It keeps its own exact log, and uses no limiter.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep};

const MINUTE: Duration = Duration::from_secs(60);
const REQUESTS_A_MINUTE: usize = 60;
const TOKENS_A_MINUTE: u64 = 30_000;
const CALLS_AT_A_TIME: usize = 8;
const CALL_TIME: Duration = Duration::from_secs(2);

pub enum Reply {
    Done { tokens: u64 },
    TooManyRequests { retry_after: Duration },
}

pub struct Provider {
    start: Instant,
    overload: Range<Duration>,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    /// When each call of the last minute came, and its tokens.
    calls: Vec<(Duration, u64)>,
    turned_away: TurnedAway,
}

#[derive(Clone, Default)]
pub struct TurnedAway {
    pub over_limit: usize,
    /// When calls came during the overload.
    pub forced: Vec<Duration>,
}

impl Provider {
    pub fn steady() -> Self {
        Self::overloaded(Range::default())
    }

    pub fn overloaded(overload: Range<Duration>) -> Self {
        Self {
            start: Instant::now(),
            overload,
            log: Mutex::default(),
        }
    }

    pub async fn complete(&self, prompt: u64) -> Reply {
        let tokens = fastrand::Rng::with_seed(prompt).u64(200..=1_000);
        if let Err(retry_after) = self.admit(tokens) {
            return Reply::TooManyRequests { retry_after };
        }
        sleep(CALL_TIME).await;
        Reply::Done { tokens }
    }

    pub fn turned_away(&self) -> TurnedAway {
        self.log.lock().unwrap().turned_away.clone()
    }

    fn admit(&self, tokens: u64) -> Result<(), Duration> {
        let now = self.start.elapsed();
        let Log { calls, turned_away } = &mut *self.log.lock().unwrap();
        if self.overload.contains(&now) {
            turned_away.forced.push(now);
            return Err(self.overload.end - now);
        }
        calls.retain(|&(came, _)| now - came < MINUTE);
        let running = calls.iter().filter(|&&(came, _)| now - came < CALL_TIME);
        let used: u64 = calls.iter().map(|(_, tokens)| tokens).sum();
        if calls.len() >= REQUESTS_A_MINUTE
            || running.count() >= CALLS_AT_A_TIME
            || used + tokens > TOKENS_A_MINUTE
        {
            turned_away.over_limit += 1;
            return Err(MINUTE);
        }
        calls.push((now, tokens));
        Ok(())
    }
}
