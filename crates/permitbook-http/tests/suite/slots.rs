//! Work that outlives its request, and keeps the request's permits.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures_util::FutureExt;
use http::{Request, Response};
use permitbook_http::Slot;
use tokio::sync::{RwLock, mpsc};
use tower::{Layer, ServiceExt, service_fn};

use crate::support::*;
use crate::wire::*;

/// Reports when the handler's future is dropped.
struct DropSignal(mpsc::UnboundedSender<()>);

impl Drop for DropSignal {
    fn drop(&mut self) {
        _ = self.0.send(());
    }
}

#[tokio::test]
async fn clients_that_reset_their_streams_start_no_more_jobs_than_the_limit() {
    let layer = Server::with([slots(4).queue(32, millis(200)).newest_first()]).layer;
    let (job_count, gate) = (Arc::new(AtomicUsize::new(0)), Arc::new(RwLock::new(())));
    let closed_gate = gate.clone().write_owned().await;
    let (dropped, mut dropped_receiver) = mpsc::unbounded_channel();
    let handler = {
        let job_count = job_count.clone();
        async move |slot: Slot| {
            let _signal = DropSignal(dropped);
            job_count.fetch_add(1, SeqCst);
            let job = tokio::task::spawn_blocking(move || {
                let _slot = slot;
                drop(gate.blocking_read());
            });
            job.await.unwrap();
        }
    };
    let address = serve_router(Router::new().route("/", get(handler)), &layer);

    let mut sender = connect_http2(address, 65_535).await;
    let count_queued = || layer.stats("slots").unwrap().queued;
    for index in 0..40 {
        let call = sender.send_request(build_request("GET", "/", Body::empty()));
        until(async || job_count.load(SeqCst) > index || count_queued() == 1).await;
        drop(call);
        if index < 4 {
            with_timeout(dropped_receiver.recv()).await;
        }
        until(async || count_queued() == 0).await;
    }
    assert_eq!(job_count.load(SeqCst), 4);
    drop(closed_gate);
    assert_eq!(get_status(address, &[]).await, 200);
}

#[test]
fn a_slot_and_its_clones_hold_the_permits_of_every_layer_after_the_response() {
    let (outer, inner) = (Server::with([slots(1)]), Server::with([slots(1)]));
    let handler = service_fn(async |request: Request<()>| {
        let mut response = Response::new(Body::empty());
        (response.extensions_mut()).insert(Slot::of(request.extensions()));
        Ok::<_, Infallible>(response)
    });
    let call = (outer.layer.layer(inner.layer.layer(handler))).oneshot(Request::new(()));
    let response = call.now_or_never().unwrap().unwrap();
    let slot = response.extensions().get::<Slot>().unwrap().clone();
    drop(response);
    assert_eq!([outer.status(bob()), inner.status(bob())], [429, 429]);
    drop(slot);
    assert_eq!([outer.status(bob()), inner.status(bob())], [200, 200]);
}

#[test]
fn extensions_that_outlive_their_request_hold_no_permit() {
    let server = Server::with([slots(1)]);
    let (parts, body) = server.send(alice()).into_parts();
    drop(body);
    let _late_slot = Slot::of(&parts.extensions);
    assert_eq!(server.status(bob()), 200);
}
