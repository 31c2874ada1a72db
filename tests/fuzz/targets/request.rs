#![no_main]

#[path = "../bodies/request.rs"]
mod body;
#[expect(dead_code, reason = "this body makes no edits")]
#[path = "../bodies/script.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    body::run(input);
});
