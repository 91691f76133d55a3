//! The command line that every binary shares.

use std::time::Duration;

#[derive(Debug, Default)]
pub(crate) struct Options {
    filters: Vec<String>,
    pub(crate) quick: bool,
    pub(crate) ours_only: bool,
    pub(crate) list: bool,
    pub(crate) write: bool,
}

impl Options {
    pub(crate) fn parse(args: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut options = Self::default();
        for arg in args {
            match arg.as_str() {
                "--quick" => options.quick = true,
                "--ours" => options.ours_only = true,
                "--list" => options.list = true,
                "--write" => options.write = true,
                flag if flag.starts_with("--") => return Err(format!("unknown option {flag}")),
                text => options.filters.push(text.trim().to_lowercase()),
            }
        }
        if options.write && (options.quick || options.ours_only || !options.filters.is_empty()) {
            return Err("--write takes a full run: no filter, --quick or --ours".to_owned());
        }
        Ok(options)
    }

    pub(crate) fn selects(&self, title: &str, threads: usize) -> bool {
        let title = title.to_lowercase();
        self.filters
            .iter()
            .all(|text| match text.strip_prefix('@') {
                Some(count) => count.parse() == Ok(threads),
                None => title.contains(text),
            })
    }

    pub(crate) fn rounds(&self, requested: usize) -> usize {
        if self.quick {
            requested.min(3)
        } else {
            requested
        }
    }

    /// How long a candidate runs in one round.
    pub(crate) fn round_duration(&self, requested: Duration) -> Duration {
        match (self.ours_only, self.quick) {
            (true, _) => requested.max(Duration::from_millis(200)),
            (false, true) => requested / 2,
            (false, false) => requested,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(args: &[&str]) -> Result<Options, String> {
        Options::parse(args.iter().map(|&arg| arg.to_owned()))
    }

    #[test]
    fn a_row_must_match_every_filter() {
        let options = parse(&["Grant", "@6"]).unwrap();
        assert!(options.selects("Limiter: grant @6", 6));
        assert!(!options.selects("Limiter: grant @64", 64));
        assert!(!options.selects("Limiter: refusal @6", 6));
    }

    #[test]
    fn a_partial_run_is_never_published() {
        assert!(parse(&["--write"]).is_ok());
        for partial in ["grant", "--quick", "--ours"] {
            assert!(parse(&["--write", partial]).is_err());
        }
    }
}
