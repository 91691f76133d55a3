//! The default crypto provider is process-wide, so this test has its own binary.

use permitbook_redis::Redis;
use rustls::crypto::{CryptoProvider, aws_lc_rs};

#[test]
fn an_installed_provider_is_used_and_none_is_installed() {
    let builder = Redis::server("rediss://127.0.0.1");
    builder.clone().build().unwrap();

    let without_cipher_suites = CryptoProvider {
        cipher_suites: Vec::new(),
        ..aws_lc_rs::default_provider()
    };
    without_cipher_suites
        .install_default()
        .expect("`build` installs no provider");
    let error = builder.build().unwrap_err().to_string();
    assert!(error.contains("unusable rustls crypto provider"), "{error}");
}
