//! This process's clock. It times waits; only in tests does it also date decisions.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use permitbook::{Clock, ManualClock, SystemClock};

#[derive(Clone, Default)]
pub(crate) struct Time {
    pub manual: Option<ManualClock>,
}

impl Time {
    fn clock(&self) -> &dyn Clock {
        match &self.manual {
            Some(clock) => clock,
            None => &SystemClock,
        }
    }

    pub fn now(&self) -> Duration {
        self.clock().now()
    }

    pub fn get_unix_time(&self) -> Duration {
        self.clock().unix_time()
    }

    pub async fn sleep_until(&self, deadline: Duration) {
        let mut timer = None;
        poll_fn(|cx| {
            if self.now() >= deadline {
                return Poll::Ready(());
            }
            if deadline < Duration::MAX {
                timer.replace(self.clock().wake_at(deadline, cx.waker().clone()));
            }
            Poll::Pending
        })
        .await;
    }
}
