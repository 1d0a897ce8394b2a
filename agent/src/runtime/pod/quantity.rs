//! Kubernetes's way of writing amounts, such as `500m`, `2Gi` and `1k`.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

const DECIMAL: [(&str, i32); 9] =
    [("n", -9), ("u", -6), ("m", -3), ("k", 3), ("M", 6), ("G", 9), ("T", 12), ("P", 15), ("E", 18)];
const BINARY: [(&str, i32); 6] = [("Ki", 10), ("Mi", 20), ("Gi", 30), ("Ti", 40), ("Pi", 50), ("Ei", 60)];

/// The API server lets no malformed one through, so that counts as nothing.
pub(super) fn amount(Quantity(text): &Quantity) -> f64 {
    if let Some((number, power)) = BINARY.iter().find_map(|(unit, power)| Some((text.strip_suffix(unit)?, power))) {
        return number.parse::<f64>().unwrap_or_default() * 2f64.powi(*power);
    }
    let scaled = DECIMAL.iter().find_map(|(unit, power)| Some(format!("{}e{power}", text.strip_suffix(unit)?)));
    scaled.as_ref().unwrap_or(text).parse().unwrap_or_default()
}

#[test]
fn every_spelling_is_read() {
    let amounts = ["4", "1500m", "1k", "2Ki", "1.5Mi", "12e3"].map(|text| amount(&Quantity(text.to_owned())));
    assert_eq!(amounts, [4.0, 1.5, 1000.0, 2048.0, 1572864.0, 12000.0]);
}
