//! Parses what follows the word `adaptive`.

use alloc::format;

use super::Limit;
use super::lexer::{ParseError, RANGE, Tokens};
use super::units::{self, AmountUnit};

pub(super) fn parse_adaptive(mut tokens: Tokens<'_>) -> Result<Limit, ParseError> {
    if tokens.is_empty() {
        return Ok(Limit::adaptive());
    }
    let min = parse_bound(&mut tokens)?;
    if !tokens.consume_phrase(&[RANGE]) {
        return Err(tokens.build_expected_error("`..`, as in `adaptive 4..256`"));
    }
    let max = parse_bound(&mut tokens)?;
    match tokens.peek().text {
        "" => Ok(Limit::adaptive_between(min, max)),
        found => Err(format!(
            "an adaptive limit has no period or options, found {found:?}"
        )),
    }
}

fn parse_bound(tokens: &mut Tokens<'_>) -> Result<u64, ParseError> {
    if !tokens.peek().is_number() {
        return Err(tokens.build_expected_error("two bounds, as in `adaptive 4..256`"));
    }
    let amount = units::parse_amount(tokens)?;
    if matches!(amount.unit, AmountUnit::Bytes | AmountUnit::BareB) {
        return Err("the bounds of an adaptive limit are counts, not byte sizes".into());
    }
    Ok(amount.permits)
}
