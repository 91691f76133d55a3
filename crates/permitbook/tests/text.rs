//! Parsing and formatting of limit text.

use std::time::Duration;

use permitbook::{Limit, Limiter};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);

#[track_caller]
fn assert_parses_to(limit: Limit, texts: &[&str]) {
    for text in texts {
        assert_eq!(text.parse().as_ref(), Ok(&limit), "{text:?}");
    }
}

#[track_caller]
fn assert_rejected(cause: &str, texts: &[&str]) {
    for text in texts {
        let message = text.parse::<Limit>().expect_err(text).to_string();
        for part in [cause, &format!("{text:?}"), "`100/min`"] {
            assert!(message.contains(part), "no {part} in: {message}");
        }
    }
}

#[test]
fn plain_rate_expression_is_at_most() {
    let limit = Limit::at_most(100, MINUTE);
    assert_parses_to(limit.clone(), &["100/min", "100 per minute", "100 / 60s"]);
    assert_parses_to(limit.clone(), &["100/m", "100 requests a minute", "100rpm"]);
    assert_parses_to(limit, &["at most 100 in any minute", "at_most(100/min)"]);
    assert_parses_to(Limit::at_most(1, 300 * MS), &["1/300ms", "1 every 0.3 s"]);
    assert_parses_to(Limit::at_most(1, 300 * MS), &["1 per 300 milliseconds"]);
    assert_parses_to(Limit::at_most(5000, HOUR), &["5,000/hour", "5_000 an hour"]);
    assert_parses_to(Limit::at_most(10_000, DAY), &["10k/day", "10K tokens/24h"]);
    assert_parses_to(Limit::at_most(10_000, DAY), &["10k RPD", "10,000 tpd"]);
    assert_parses_to(Limit::at_most(7, 90 * MINUTE), &["7/1h30m", "7/1.5 hours"]);
}

#[test]
fn case_whitespace_and_byte_order_mark_are_ignored() {
    let texts = [
        "100/MIN",
        "100 Per Minute",
        "  100  /  min\t",
        "100/min\r\n",
        "\u{feff}100/min\n",
        "100\u{a0}per\u{a0}minute",
    ];
    assert_parses_to(Limit::at_most(100, MINUTE), &texts);
}

#[test]
fn bandwidth_and_nginx_notation_are_rates_with_default_burst() {
    let texts = ["1.5MB/s", "1.5mb/s", "1,500 kB per second", "1500000B/S"];
    assert_parses_to(Limit::rate(1_500_000, SECOND, 150_000), &texts);
    assert_parses_to(Limit::rate(10 << 20, SECOND, 1 << 20), &["10 MiB/s"]);
    assert_parses_to(Limit::rate(100, MINUTE, 1), &["100r/m", "100R/M"]);
    assert_parses_to(Limit::rate(500, SECOND, 50), &["500r/s", "rate 500/s"]);
}

#[test]
fn explicit_kind_or_burst_overrides_implied_kind() {
    let texts = ["5/s, burst 20", "rate=5r/s burst=20", "5/s (burst of 20)"];
    assert_parses_to(Limit::rate(5, SECOND, 20), &texts);
    assert_parses_to(Limit::at_most(10_000_000_000, DAY), &["at most 10GB/day"]);
    let texts = ["8 at a time", "concurrency 8", "8 concurrent requests"];
    assert_parses_to(Limit::concurrency(8), &texts);
    assert_parses_to(Limit::token_bucket(9, 9, SECOND), &["token-bucket 9/s"]);
    let texts = ["sliding 9/60s 6 segments", "sliding 9/min, segments: 6"];
    assert_parses_to(Limit::sliding_window(9, MINUTE, 6), &texts);
}

#[test]
fn amounts_are_exact() {
    assert_parses_to(Limit::at_most(2010, SECOND), &["2.01k/s"]);
    assert_parses_to(Limit::at_most(u64::MAX, DAY), &["18446744073709551615/day"]);
    assert_parses_to(Limit::at_most((1 << 53) + 1, DAY), &["9007199254740993/d"]);
    assert_parses_to(Limit::at_most(1_153_433, DAY), &["at most 1.1MiB/day"]);
}

#[test]
fn ambiguous_text_is_refused_with_its_cause() {
    assert_rejected("thousands", &["1,5MB/s", "1.000/min", "0,500/s", "1.2.3/s"]);
    assert_rejected("bits", &["10Mb/s", "10 Mbps", "10Mbit/s"]);
    assert_rejected("months", &["100/M", "1000/month", "5 per 2 years"]);
    assert_rejected("a time unit", &["100/60", "100/", "1/1 0s", "1/moon"]);
    assert_rejected("a period", &["100", "10MB", "1 000/min", "rate 5 at once"]);
    assert_rejected("billion", &["5B tokens/day", "1b TPM", "2B at once calls"]);
    assert_rejected("twice", &["5/s, burst 1, burst 2"]);
}

#[test]
fn invalid_text_is_refused_with_its_cause() {
    assert_rejected("a number", &["", "/min", "fast", "inf/s", "5/s burst"]);
    assert_rejected(
        "unexpected character",
        &["-5/s", "5/-1s", ".5k/s", ",5k/s", "5/s!"],
    );
    assert_rejected("whole", &["0.5/s", "1.0001k/s", "1.5B/s"]);
    assert_rejected(
        "more than zero",
        &["0/min", "1/0s", "1MB/0s", "1/s burst 0"],
    );
    assert_rejected("64 bits", &["18446744073709551616/s", "20EiB/s"]);
    assert_rejected("146 years", &["1/60000d", "1/18446744073709551615s 1s"]);
    assert_rejected("whole number of nanoseconds", &["1/0.5ns"]);
    assert_rejected("expected `burst`", &["5/s/s", "5/s or so"]);
    assert_rejected("only to a rate", &["fixed window 5/s, burst 9"]);
    assert_rejected("segments", &["5/s, 2 segments", "sliding window 5/s"]);
    assert_rejected("no period", &["concurrency 5/s"]);
    assert_rejected("can be manual", &["5/s, manual"]);
}

#[test]
fn byte_amount_over_more_than_a_minute_is_a_quota() {
    assert_parses_to(
        Limit::at_most(500_000_000, DAY),
        &["500mb/d", "500MB of uploads a day"],
    );
    assert_parses_to(
        Limit::at_most(100_000_000, HOUR),
        &["100 MB per hour", "100MB traffic/h"],
    );
    assert_parses_to(Limit::at_most(6000, 61 * SECOND), &["6kB/61s"]);
    assert_parses_to(Limit::rate(6000, MINUTE, 10), &["6kB/min"]);
    assert_parses_to(Limit::rate(500_000_000, DAY, 578), &["rate 500mb/d"]);
    assert_parses_to(
        Limit::rate(500_000_000, DAY, 1_000_000),
        &["500mb/d, burst 1MB"],
    );
    for text in ["500mb/d", "100 MB per hour"] {
        let limiter = Limiter::new(text.parse().unwrap()).unwrap();
        assert!(limiter.try_acquire(4000).is_ok(), "{text:?}");
    }
}

#[test]
fn bare_b_is_bytes_only_in_a_bandwidth() {
    assert_rejected(
        "billion",
        &[
            "5B/day",
            "5b/min",
            "1.5B/day",
            "5,000 B per hour",
            "at most 5B/2s",
            "5B at a time",
            "5B queries/s",
            "5B of tokens/s",
            "1G/s, burst 5B",
            "9G/day, starting with 5B",
        ],
    );
    assert_rejected("both a byte unit", &["5MB tokens/day", "5 bytes rpm"]);
    assert_parses_to(Limit::rate(500, SECOND, 50), &["500B/s"]);
    assert_parses_to(Limit::rate(1000, SECOND, 512), &["1kB/s, burst 512B"]);
    assert_parses_to(Limit::at_most(5, DAY), &["5 bytes/day"]);
}

#[test]
fn noun_phrases_are_ignored() {
    assert_parses_to(
        Limit::at_most(600, MINUTE),
        &["600 queries per minute", "600req/min"],
    );
    assert_parses_to(Limit::at_most(1000, DAY), &["1,000 API calls per 24 hours"]);
    assert_parses_to(Limit::at_most(5000, HOUR), &["5000 points per hour"]);
    assert_parses_to(
        Limit::concurrency(8),
        &[
            "8 concurrent connections",
            "8 open files at a time",
            "8 parallel jobs",
            "8 in-flight RPCs",
            "concurrency 8 workers",
        ],
    );
    let phrases = "hits|edits|debits|bids|builds|emails|SMS|SMS segments|messages|msgs|ops|jobs|rows\
        |input tokens|failed login attempts|sign-in attempts|sign-ups|read_units|GraphQL points\
        |HTTP GET requests|DB writes|DNS lookups|OTP codes|PDF exports|billing events|credits\
        |characters|examples|packets|tickets|images|pages|posts|tweets|transactions|records|files\
        |items|tasks|commits|comments|downloads|uploads|searches|invocations|events|webhooks\
        |web requests|new accounts|password resets|notifications|retries|sessions|lines|notes|votes|types\
        |documents|pushes|pulls|users|orders|payments|completions|embeddings|batches|scores|stores";
    for phrase in phrases.split('|') {
        let texts = [
            &*format!("5k {phrase} per day"),
            &format!("5000 {phrase}/d"),
        ];
        assert_parses_to(Limit::at_most(5000, DAY), &texts);
        assert_parses_to(Limit::concurrency(8), &[&format!("8 concurrent {phrase}")]);
    }
}

#[test]
fn units_and_keywords_are_never_ignored_as_nouns() {
    let words = "milion|millions|mil|mn|MM|bn|bln|billon|thousnad|thousands|hundred|dozen|trillion|T\
        |lakh|crore|MBB|MBs|MiBs|Mi|Gi|Mo|ZB|ZiB|gigs|megs|megabyts|Mbyts|btyes|bites|octets|kbit\
        |kilotokens|MTok|kreq|krps|МБ|万|k k|k bytes|calls k|calls MB|calls Mbit|percent|seconds\
        |daily|concurent|burts|burst|manual|sliding|calls and|calls pre minute";
    for word in words.split('|') {
        for text in [
            format!("5 {word}/day"),
            format!("5 {word} tokens per day"),
            format!("8 concurrent {word}"),
            format!("5{word}/s"),
        ] {
            assert!(text.parse::<Limit>().is_err(), "{text:?}");
        }
    }
    assert_rejected("misspelling of `million`", &["5 milion tokens/day"]);
    assert_rejected("misspelling of `manual`", &["8 at a time manaul"]);
    assert_rejected("unit or multiplier", &["10 MBB/s", "10queries/s"]);
    assert_rejected("a period", &["100 queries", "100 queries evry minute"]);
    assert_rejected("no period", &["8 concurrent connections per second"]);
    assert_rejected(
        "expected `burst`",
        &["8 concurrent connections, fair", "5/s brust 20"],
    );
}

#[test]
fn every_single_edit_of_a_multiplier_or_unit_is_rejected_or_still_a_unit() {
    for word in [
        "thousand",
        "million",
        "billion",
        "bytes",
        "megabytes",
        "mib",
        "gb",
    ] {
        for index in 0..word.len() {
            let (before, after) = word.split_at(index);
            let mut edits = vec![format!("{before}{}", &after[1..])];
            for letter in 'a'..='z' {
                edits.push(format!("{before}{letter}{after}"));
                edits.push(format!("{before}{letter}{}", &after[1..]));
            }
            // `db` is a known noun, as in `DB writes`.
            for edit in edits.iter().filter(|edit| *edit != "db") {
                let result = format!("5 {edit}/s").parse::<Limit>();
                assert_ne!(result, Ok(Limit::at_most(5, SECOND)), "{edit:?}");
            }
        }
    }
}

#[test]
fn all_unit_spellings_parse() {
    let time_units = [
        (
            Duration::from_nanos(1),
            "ns nsec nanos nanosecond nanoseconds",
        ),
        (
            MS / 1000,
            "us \u{b5}s \u{3bc}s usec microsecond microseconds",
        ),
        (MS, "ms msec millis millisecond milliseconds"),
        (SECOND, "s sec secs second seconds"),
        (MINUTE, "m min mins minute minutes"),
        (HOUR, "h hr hrs hour hours"),
        (DAY, "d day days"),
        (7 * DAY, "w wk wks week weeks"),
    ];
    for (length, spellings) in time_units {
        for unit in spellings.split(' ') {
            assert_parses_to(Limit::at_most(1, 200 * length), &[&format!("1/200{unit}")]);
        }
    }
    for (exponent, prefix) in (1..).zip(["k", "M", "G", "T", "P", "E"]) {
        assert_parses_to(
            Limit::at_most(1000_u64.pow(exponent), DAY),
            &[&format!("1{prefix}B/d")],
        );
        assert_parses_to(
            Limit::at_most(1024_u64.pow(exponent), DAY),
            &[&format!("1{prefix}iB/d")],
        );
    }
    assert_parses_to(
        Limit::at_most(2_000_000, DAY),
        &["2 megabytes/day", "2 MBytes/day"],
    );
}

#[test]
fn multiple_limits_in_one_text_are_reported_as_such() {
    assert_rejected(
        "two limits",
        &[
            "5/minute;100/day",
            "3,500 RPM / 90,000 TPM",
            "10/s, 100/min",
            "10/1s, 100/min",
            "10/1s\n100/1min",
            "10/1s; 5m/day",
            "5 per second and 100 per day",
            "5/s & 100/day",
            "5/s | 100/day",
            "5/s + 1000/month",
            "5/s, burst 9; rate 100/day",
            "8 concurrent connections, 600 queries per minute",
            "concurrency 8, 100/min",
            "100/min, concurrency 8",
            "requests: 50/min, tokens: 40k/min",
        ],
    );
    assert_rejected("several limits", &["1/1s, 10/1min, 100/1h"]);
    assert_rejected("expected `burst`", &["10/1s, 20", "100/5m/s"]);
}

#[test]
fn oversized_text_is_truncated_in_error() {
    let error = "é".repeat(1 << 20).parse::<Limit>().unwrap_err();
    assert!(error.to_string().contains("longer than 1000 bytes"));
    assert!(error.to_string().len() < 300);
}

#[test]
fn every_valid_limit_parses_back_from_its_text() {
    let amounts = [1, 7, 1000, u64::MAX];
    let irregular_periods = [1, 1001, 1_500_000, (1 << 62) - 1].map(Duration::from_nanos);
    let mut checked_count = 0;
    for period in irregular_periods
        .into_iter()
        .chain([SECOND, MINUTE, DAY, 400 * DAY])
    {
        for (a, b) in amounts.into_iter().flat_map(|a| amounts.map(|b| (a, b))) {
            let kinds = [
                Limit::concurrency(a),
                Limit::token_bucket(a, b, period),
                Limit::fixed_window(a, period),
                Limit::sliding_window(a, period, b as u32),
                Limit::rate(a, period, b),
                Limit::at_most(a, period),
            ];
            let limits = (kinds.into_iter())
                .flat_map(|limit| [limit.clone().manual(), limit])
                .flat_map(|limit| [limit.clone().starting_with(b - 1), limit]);
            for limit in limits.filter(|limit| limit.check().is_ok()) {
                assert_parses_to(limit.clone(), &[&limit.to_string()]);
                assert_parses_to(limit.clone(), &[&limit.to_string().to_uppercase()]);
                checked_count += 1;
            }
        }
    }
    assert!(checked_count > 1000);
}

#[test]
fn random_text_never_panics_and_round_trips_if_valid() {
    let fragments: Vec<_> = "0|1|7|1.5|,000|18446744073709551615|999999999|.|,| |/|/|/|k|MB|r|s|ns\
        |min|M|w|µs|é|-|rate |bucket |sliding | at a time| burst | segments| manual| starting with "
        .split('|')
        .collect();
    let mut seed = 1_u64;
    let mut next_index = |choices: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        (seed >> 33) as usize % choices
    };
    let mut parsed_count = 0;
    for _ in 0..100_000 {
        let mut parts = ["", "5", "", "/", "", "s", "", ""];
        for _ in 0..=next_index(4) {
            parts[next_index(8)] = fragments[next_index(fragments.len())];
        }
        if let Ok(limit) = parts.concat().parse::<Limit>() {
            assert_parses_to(limit.clone(), &[&limit.to_string()]);
            parsed_count += 1;
        }
    }
    assert!(parsed_count > 1000);
}

#[cfg(feature = "serde")]
#[test]
fn serde_reads_and_writes_the_text() {
    let limit: Limit = serde_json::from_str(r#""100 per minute\r\n""#).unwrap();
    assert_eq!(serde_json::to_string(&limit).unwrap(), r#""100/min""#);

    for invalid_json in ["100", r#""100""#] {
        let message = serde_json::from_str::<Limit>(invalid_json)
            .unwrap_err()
            .to_string();
        assert!(message.contains("100/min"), "{message}");
    }
    assert!(serde_json::to_string(&Limit::concurrency(0)).is_err());
}
