//! Any text is an error or a limit that works, and that is written as a text of the same meaning.

#![no_main]

use permitbook::{Limit, Limiter};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(limit) = text.parse::<Limit>() {
        assert_eq!(limit.to_string().parse().as_ref(), Ok(&limit));
        let limiter = Limiter::new(limit).unwrap();
        assert!(limiter.stats().available == 0 || limiter.try_acquire(1).is_ok());
    }
});
