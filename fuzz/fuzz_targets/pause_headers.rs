#![no_main]

libfuzzer_sys::fuzz_target!(|text: &[u8]| permitbook_fuzz::no_text_upsets_a_pause(text));
