//! Any text is an expression or a printable error, and any expression can be evaluated.
#![no_main]

use berth_spec::{Expr, Sources, Value};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut sources = Sources::default();
    match Expr::parse(text, sources.add("--where", text)) {
        Err(error) => drop(sources.error(&error)),
        Ok(expression) => {
            let values = ["0", "-1", "0.1", "1e308", "79228162514264337593543950335", "text"];
            let _ = expression
                .eval(&|name| values.get(name.len() - 1).map_or(Value::metric(None), |text| Value::param(text)));
            let _ = expression.check_names(&["a", "rate"]).map_err(|error| sources.error(&error));
        }
    }
});
