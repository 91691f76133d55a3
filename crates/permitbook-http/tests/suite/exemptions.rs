//! An exemption that leaves a rule no request.

use crate::support::*;

#[test]
fn except_paths_that_cover_every_path_and_route_are_an_error() {
    let parse = |fields| try_parse_rule(&format!("key = 'address'; limit = '1/min'; {fields}"));
    for fields in [
        "paths = '/api/login'; except_paths = '/api'",
        "paths = '/api/'; except_paths = '/api'",
        "paths = '/a'; routes = '/users/{id}'; except_paths = ['/users', '/a']",
    ] {
        let error = parse(fields).unwrap_err();
        assert!(error.message().contains("limit nothing"), "{error}");
    }
    let rule = parse("paths = ['/api/login', '/apiary']; except_paths = '/api'").unwrap();
    assert_eq!(Server::with([rule]).passes(9, || alice().uri("/apiary")), 1);
}
