//! Access to the inner service of each layer's service.

use permitbook_http::{ClientLimitLayer, ServerLimitLayer};
use tower::Layer;

use crate::support::site;

#[test]
fn server_limit_exposes_its_inner_service() {
    let layer = ServerLimitLayer::builder().rule(site(1)).build().unwrap();
    let mut service = layer.layer(vec![1]);
    service.get_mut().push(2);
    assert_eq!(service.get_ref(), &[1, 2]);
    assert_eq!(service.into_inner(), [1, 2]);
}

#[test]
fn client_limit_exposes_its_inner_service() {
    let layer = ClientLimitLayer::builder().rule(site(1)).build().unwrap();
    let mut service = layer.layer(vec![1]);
    service.get_mut().push(2);
    assert_eq!(service.get_ref(), &[1, 2]);
    assert_eq!(service.into_inner(), [1, 2]);
}
