//! The interpretations of a request's path, and path prefixes.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use crate::request::Request;

/// One interpretation of a request's path.
pub(crate) struct PathForm<'a> {
    pub(crate) full: Cow<'a, str>,
    nested: Option<Cow<'a, str>>,
}

impl PathForm<'_> {
    /// Returns the whole path, and the part that a nested router sees.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&*self.full).chain(self.nested.as_deref())
    }
}

/// A server may read `/a/../login` or `/%6cogin` either as written or as `/login`. Returns the
/// written form, and the normalized one if it differs.
pub(crate) fn list_path_forms(request: &impl Request) -> SmallVec<PathForm<'_>, 2> {
    let mut forms = SmallVec::new();
    if let Some(path) = request.path() {
        let nested = request.nested_path();
        forms.push(PathForm {
            full: path.into(),
            nested: nested.map(Cow::from),
        });
        if let full @ Cow::Owned(_) = normalize_path(path) {
            let nested = nested.map(normalize_path);
            forms.push(PathForm { full, nested });
        }
    }
    forms
}

/// Decodes escapes, and resolves empty and dot segments. It borrows `path` if there are none.
pub(crate) fn normalize_path(path: &str) -> Cow<'_, str> {
    let is_irregular = |pair: &[u8]| matches!(pair, [b'%', _] | [b'/', b'/' | b'.']);
    if !path.as_bytes().windows(2).any(is_irregular) {
        return Cow::Borrowed(path);
    }
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let mut segments = vec![""];
    for segment in decoded.split('/') {
        match segment {
            "" | "." => {}
            ".." => segments.truncate((segments.len() - 1).max(1)),
            _ => segments.push(segment),
        }
    }
    Cow::Owned(segments.join("/"))
}

/// Returns why `path` is not one literal path. As a literal, a pattern or a list would match no
/// request.
pub(crate) fn check_literal_path(path: &str) -> Result<(), String> {
    const PATTERN_MARKERS: [&str; 14] = [
        "*", "{", "}", "<", ">", "[", "]", "^", "$", "|", "\\", "/:", ".+", "/...",
    ];
    let find_marker = |markers: &[&'static str]| markers.iter().copied().find(|m| path.contains(m));
    let is_allowed = |c: &char| c.is_ascii_graphic() || c.is_alphanumeric() || *c == ' ';
    if let Some(character) = path.chars().find(|c| !is_allowed(c)) {
        let code = u32::from(character);
        Err(format!(
            "it has the character U+{code:04X}; remove or percent-encode that"
        ))
    } else if !path.starts_with('/') {
        Err("it does not start with `/`".to_owned())
    } else if find_marker(&[",/", " /", ";/"]).is_some() {
        Err("it has several paths; list each one separately".to_owned())
    } else if let Some(marker) = find_marker(&PATTERN_MARKERS) {
        Err(format!(
            "`{marker}` is not supported; write a pattern in `routes`, as in \"/users/{{id}}\", \
             or percent-encode a literal character"
        ))
    } else if find_marker(&["?", "#"]).is_some() {
        Err("a query or fragment is not part of the path".to_owned())
    } else {
        Ok(())
    }
}

/// A normalized path without a trailing slash, which covers itself and everything below it.
pub(crate) struct Prefix(String);

impl Prefix {
    pub(crate) fn parse(path: &str) -> Result<Self, String> {
        check_literal_path(path).map_err(|e| format!("{path:?} is not a path prefix: {e}"))?;
        Ok(Self(normalize_path(path.trim_end_matches('/')).into()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn covers(&self, path: &str) -> bool {
        self.take_segments(path) == Some(&self.0)
    }

    pub(crate) fn covers_ignoring_case(&self, path: &str) -> bool {
        (self.take_segments(path)).is_some_and(|start| start.eq_ignore_ascii_case(&self.0))
    }

    /// Returns the start of `path` that is as long as this prefix, if a segment ends there.
    fn take_segments<'a>(&self, path: &'a str) -> Option<&'a str> {
        let (start, rest) = path.split_at_checked(self.0.len())?;
        (rest.is_empty() || rest.starts_with('/')).then_some(start)
    }
}
