//! Calendar windows, and a wall clock that jumps.

#[cfg(feature = "calendar")]
mod enabled;

#[cfg(not(feature = "calendar"))]
#[test]
fn calendar_text_names_the_missing_feature() {
    let error = "5/calendar day".parse::<permitbook::Limit>().unwrap_err();
    assert!(error.to_string().contains("`calendar` feature"), "{error}");
}
