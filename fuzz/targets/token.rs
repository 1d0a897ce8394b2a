//! A token has one spelling, and no token or address upsets the dialer.
#![no_main]

use berth_client::{Dialer, Token};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (token, addresses) = text.split_once('@').unwrap_or((text, "head:7070"));
    if let Some(parsed) = Token::parse(token) {
        assert_eq!(parsed.reveal(), token.trim());
    }
    let _ = Dialer::new(addresses, token);
});
