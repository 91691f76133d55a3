//! A cluster of three primaries.

use crate::{Server, wait_until};

const SLOTS: [[&str; 2]; 3] = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];

/// Three nodes that share the slots evenly.
pub struct Cluster {
    /// In the order of their slots.
    pub nodes: [Server; 3],
}

impl Cluster {
    /// A cluster whose nodes all agree that it works.
    pub fn start() -> Self {
        Self::start_with("")
    }

    /// The same, with these further lines of configuration for each node.
    pub fn start_with(configuration: &str) -> Self {
        let nodes = SLOTS.map(|[first, last]| {
            let node = start_node(configuration);
            node.command::<()>(&["CLUSTER", "ADDSLOTSRANGE", first, last]);
            node.command::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", last]);
            node
        });
        meet(&nodes[0], &nodes[1]);
        meet(&nodes[0], &nodes[2]);
        meet(&nodes[1], &nodes[2]);
        nodes.iter().for_each(wait_until_informed);
        Self { nodes }
    }

    /// The nodes' URLs.
    pub fn urls(&self) -> Vec<String> {
        self.nodes.iter().map(Server::url).collect()
    }

    /// The cluster's name for the node at `position`.
    pub fn id(&self, position: usize) -> String {
        self.nodes[position].command(&["CLUSTER", "MYID"])
    }

    /// Starts a replica of the node at `position`, which every node knows.
    pub fn add_replica(&self, position: usize) -> Server {
        let replica = start_node("");
        self.nodes.iter().for_each(|node| meet(node, &replica));
        let follow = ["CLUSTER", "REPLICATE", &self.id(position)];
        wait_until("the replica knows its primary", || {
            replica.try_command::<()>(&follow).is_ok()
        });
        wait_until("the replica follows", || {
            replica.info("master_link_status").as_deref() == Some("up")
        });
        wait_until_informed(&replica);
        for node in &self.nodes {
            let knows = || {
                node.command::<String>(&["CLUSTER", "NODES"])
                    .contains("slave")
            };
            wait_until("every node knows the replica", knows);
        }
        replica
    }
}

impl Server {
    /// Starts a cluster whose only node serves every slot.
    pub fn start_one_node_cluster() -> Self {
        let node = start_node("");
        node.command::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
        wait_until("the cluster forms", || {
            node.command::<String>(&["CLUSTER", "INFO"])
                .contains("cluster_state:ok")
        });
        node
    }
}

fn start_node(configuration: &str) -> Server {
    Server::with(&format!(
        "cluster-enabled yes\ncluster-port {{other port}}\nrepl-diskless-sync-delay 0\n{configuration}"
    ))
}

/// Each node starts in the epoch of its last slot, and only one that knows the highest can take
/// a slot over.
fn wait_until_informed(node: &Server) {
    wait_until("the cluster forms", || {
        let info: String = node.command(&["CLUSTER", "INFO"]);
        info.contains("cluster_state:ok") && info.contains("cluster_current_epoch:16383")
    });
}

fn meet(node: &Server, other: &Server) {
    let [_, bus]: [String; 2] = other.command(&["CONFIG", "GET", "cluster-port"]);
    node.command::<()>(&[
        "CLUSTER",
        "MEET",
        "127.0.0.1",
        &other.port().to_string(),
        &bus,
    ]);
}
