#![no_main]

libfuzzer_sys::fuzz_target!(
    |text: &[u8]| permitbook_fuzz::a_client_cannot_change_its_address(text)
);
