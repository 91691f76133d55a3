//! A primary, its replica and the sentinels that watch them.

use crate::{Server, wait_until};

/// Two data servers and three sentinels, ready to fail over.
pub struct SentinelSet {
    /// The server that starts as the primary.
    pub primary: Server,
    /// The server that starts as its replica.
    pub replica: Server,
    /// Two of them have to agree on a failure.
    pub sentinels: [Server; 3],
}

impl Server {
    /// Starts a sentinel that names `primary` as [`SentinelSet::NAME`] in `epoch`. Its quorum is
    /// too high for it to start a failover.
    pub fn start_sentinel(primary: &Server, epoch: u64) -> Self {
        let (name, port) = (SentinelSet::NAME, primary.port());
        let configuration = format!(
            "sentinel monitor {name} 127.0.0.1 {port} 9\nsentinel config-epoch {name} {epoch}"
        );
        Self::launch(&configuration, true)
    }
}

impl SentinelSet {
    /// What the sentinels call the primary.
    pub const NAME: &str = "limits";

    /// A set whose data servers have this password. The sentinels have none.
    pub fn start(password: &str) -> Self {
        let access =
            format!("requirepass {password}\nmasterauth {password}\nrepl-diskless-sync-delay 0");
        let primary = Server::with(&access);
        let replica = Server::with(&format!("{access}\nreplicaof 127.0.0.1 {}", primary.port()));
        wait_until("the replica follows", || {
            replica.info("master_link_status").as_deref() == Some("up")
        });

        let (name, port) = (Self::NAME, primary.port());
        let watching = format!(
            "sentinel monitor {name} 127.0.0.1 {port} 2\nsentinel auth-pass {name} {password}\n\
             sentinel down-after-milliseconds {name} 3000\nsentinel failover-timeout {name} 5000"
        );
        let sentinels = [(); 3].map(|()| Server::launch(&watching, true));
        for sentinel in &sentinels {
            let knows_all = || {
                sentinel
                    .info("master0")
                    .is_some_and(|set| set.contains("slaves=1,sentinels=3"))
            };
            wait_until("the sentinels have met", knows_all);
        }
        Self {
            primary,
            replica,
            sentinels,
        }
    }

    /// The sentinels' URLs.
    pub fn urls(&self) -> Vec<String> {
        self.sentinels.iter().map(Server::url).collect()
    }
}
