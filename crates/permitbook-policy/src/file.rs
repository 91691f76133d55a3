//! Rules from a TOML file, and their reload when it changes.
//!
//! The file is polled by content. That also follows a rename, a replaced symbolic link and a
//! network file system, which change notifications miss.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::time::Duration;
use std::{fmt, fs, thread};

use permitbook::ConfigError;
use serde::Deserialize;

use crate::changes::RuleChanges;
use crate::live_rules::LiveRules;
use crate::request::Protocol;
use crate::rule::Rule;
use crate::rule_set::Frontend;

/// Content is applied once two consecutive reads agree, so a file that is being written is not.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) type ReloadHook = Box<dyn Fn(Result<RuleChanges, ConfigError>) + Send + Sync>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, bound = "")]
struct RuleFile<P: Protocol> {
    rules: Vec<Rule<P>>,
}

/// Reads the `[[rules]]` of the TOML file at `path`.
///
/// # Errors
/// If the file cannot be read or is invalid. The error names the file, the line and the cause.
pub fn read_rules<P: Protocol>(path: impl AsRef<Path>) -> Result<Vec<Rule<P>>, ConfigError> {
    parse_rules(path.as_ref(), &read_text(path.as_ref())?)
}

fn build_error(path: &Path, problem: impl fmt::Display) -> ConfigError {
    ConfigError::new("rule_file", format!("{}: {problem}", path.display()))
}

fn read_text(path: &Path) -> Result<String, ConfigError> {
    let bytes = fs::read(path).map_err(|error| build_error(path, error))?;
    // A byte order mark selects UTF-16. An invalid byte becomes U+FFFD, which only a comment accepts.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn parse_rules<P: Protocol>(path: &Path, text: &str) -> Result<Vec<Rule<P>>, ConfigError> {
    let file: RuleFile<P> = toml::from_str(text).map_err(|error| {
        let preceding = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = 1 + preceding.iter().filter(|byte| **byte == b'\n').count();
        build_error(path, format!("line {line}: {}", error.message()))
    })?;
    Ok(file.rules)
}

pub(crate) struct Watcher<P: Protocol> {
    path: PathBuf,
    /// The rules that were given in code, which come before those of the file.
    fixed_rules: Vec<Rule<P>>,
    on_reload: Option<ReloadHook>,
    /// The content that was last applied or reported as invalid.
    handled: Result<String, ConfigError>,
}

impl<P: Protocol> Watcher<P> {
    /// Returns `fixed_rules` followed by the rules of the file, if there is one, and its watcher.
    pub(crate) fn open(
        path: Option<PathBuf>,
        fixed_rules: Vec<Rule<P>>,
        on_reload: Option<ReloadHook>,
    ) -> Result<(Vec<Rule<P>>, Option<Self>), ConfigError> {
        let path = match path {
            Some(path) => std::path::absolute(&path).map_err(|e| build_error(&path, e))?,
            None if on_reload.is_none() => return Ok((fixed_rules, None)),
            None => return Err(ConfigError::new("on_reload", "there is no `rule_file`")),
        };
        let watcher = Self {
            handled: read_text(&path),
            path,
            fixed_rules,
            on_reload,
        };
        Ok((watcher.build_rules()?, Some(watcher)))
    }

    fn build_rules(&self) -> Result<Vec<Rule<P>>, ConfigError> {
        let text = self.handled.as_ref().map_err(Clone::clone)?;
        Ok([self.fixed_rules.clone(), parse_rules(&self.path, text)?].concat())
    }

    /// Starts a thread, which ends when the rules are closed or dropped.
    pub(crate) fn spawn<F: Frontend<Protocol = P>>(
        self,
        live_rules: Weak<LiveRules<F>>,
    ) -> Result<(), ConfigError> {
        let path = self.path.clone();
        let builder = thread::Builder::new().name("permitbook-rules".to_owned());
        match builder.spawn(move || self.run(&live_rules)) {
            Ok(_) => Ok(()),
            Err(error) => Err(build_error(&path, format!("cannot watch it: {error}"))),
        }
    }

    fn run<F: Frontend<Protocol = P>>(mut self, live_rules: &Weak<LiveRules<F>>) {
        let mut previous = self.handled.clone();
        loop {
            thread::sleep(POLL_INTERVAL);
            let Some(live_rules) = live_rules.upgrade().filter(|rules| !rules.is_closed()) else {
                return;
            };
            let content = read_text(&self.path);
            if content == previous && content != self.handled {
                self.handled = content.clone();
                self.report(live_rules.change(|_| self.build_rules()));
            }
            previous = content;
        }
    }

    fn report(&self, result: Result<RuleChanges, ConfigError>) {
        match &result {
            Ok(changes) => tracing::info!("reloaded {}: {changes}", self.path.display()),
            Err(error) => tracing::error!("the rules were not reloaded: {error}"),
        }
        if let Some(on_reload) = &self.on_reload
            && catch_unwind(AssertUnwindSafe(|| on_reload(result))).is_err()
        {
            tracing::error!("`on_reload` panicked; the rule file is still watched");
        }
    }
}
