//! Finds every route pattern that matches a path, at a cost independent of their number.
//!
//! A `matchit` router returns only its most specific match, but a rule for `/users/me` must not
//! hide another rule's `/users/{id}`. So patterns that may overlap go to different routers, and each
//! router is searched.

use std::borrow::Cow;
use std::collections::HashMap;

use smallvec::SmallVec;

use crate::path::{PathForm, check_literal_path, normalize_path};

/// A validated route.
pub(crate) struct Route {
    /// The pattern as it was written.
    pub(crate) text: String,
    /// In lower case and normalized, with all parameters named alike.
    pattern: String,
}

impl Route {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let build_error = |problem| format!("{text:?} is not a route: {problem}");
        let mut literals = String::new();
        let mut pattern = String::new();
        for (index, piece) in text.split('{').enumerate() {
            let literal = match piece.split_once('}') {
                Some((name, literal)) if index > 0 && !name.is_empty() && !name.contains('/') => {
                    literals.push('_');
                    pattern += if name.starts_with('*') { "{*_}" } else { "{_}" };
                    literal
                }
                _ if index > 0 => return Err(build_error("a parameter is written {name}".into())),
                _ => piece,
            };
            literals += literal;
            pattern += literal;
        }
        check_literal_path(&literals).map_err(build_error)?;
        let pattern = to_router_path(&normalize_path(&pattern)).into_owned();
        (matchit::Router::new().insert(&pattern, ())).map_err(|e| build_error(e.to_string()))?;
        let text = text.to_owned();
        Ok(Self { text, pattern })
    }

    /// Orders the routes that match one path, from the most specific.
    pub(crate) fn rank_segments(&self) -> Vec<u8> {
        let rank =
            |segment: &str| u8::from(segment.contains('{')) + u8::from(is_catch_all(segment));
        self.pattern.split('/').map(rank).collect()
    }
}

fn is_catch_all(segment: &str) -> bool {
    segment.contains("{*")
}

/// Many servers ignore letter case and a trailing slash, so routes do too.
fn to_router_path(path: &str) -> Cow<'_, str> {
    match path.trim_end_matches('/') {
        "" => "/".into(),
        path if path.bytes().any(|b| b.is_ascii_uppercase()) => path.to_ascii_lowercase().into(),
        path => path.into(),
    }
}

fn may_overlap(first: &str, second: &str) -> bool {
    let (mut first, mut second) = (first.split('/'), second.split('/'));
    loop {
        match (first.next(), second.next()) {
            (Some(a), Some(b)) if is_catch_all(a) || is_catch_all(b) => return true,
            (Some(a), Some(b)) if a == b || a.contains('{') || b.contains('{') => {}
            (a, b) => return a.is_none() && b.is_none(),
        }
    }
}

/// A rule that may apply to a request.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) rule_index: usize,
    /// The index of the rule's route that matched.
    pub(crate) route_index: Option<usize>,
}

/// The routes of all rules.
#[derive(Default)]
pub(crate) struct RouteIndex {
    /// Each value is an index into `matches`.
    routers: Vec<matchit::Router<usize>>,
    matches: Vec<Vec<Candidate>>,
    /// The rules that can apply without a matching route.
    unrouted: Vec<Candidate>,
}

impl RouteIndex {
    /// `rules` has each rule's routes, and whether it applies only to those.
    pub(crate) fn new<'a>(rules: impl Iterator<Item = (&'a [Route], bool)>) -> Self {
        let mut index = Self::default();
        let mut match_indices = HashMap::new();
        let mut patterns_by_router = Vec::new();
        for (rule_index, (routes, requires_route)) in rules.enumerate() {
            let create_candidate = |route_index| Candidate {
                rule_index,
                route_index,
            };
            if !requires_route {
                index.unrouted.push(create_candidate(None));
            }
            for (route_index, Route { pattern, .. }) in routes.iter().enumerate() {
                let match_index = *(match_indices.entry(pattern))
                    .or_insert_with(|| index.insert_pattern(pattern, &mut patterns_by_router));
                index.matches[match_index].push(create_candidate(Some(route_index)));
            }
        }
        index
    }

    /// Adds `pattern` to the first router that can take it, and returns its index in `matches`.
    fn insert_pattern<'a>(
        &mut self,
        pattern: &'a str,
        patterns_by_router: &mut Vec<Vec<&'a str>>,
    ) -> usize {
        let match_index = self.matches.len();
        self.matches.push(Vec::new());
        for (router, patterns) in self.routers.iter_mut().zip(&mut *patterns_by_router) {
            if !patterns.iter().any(|other| may_overlap(pattern, other))
                && router.insert(pattern, match_index).is_ok()
            {
                patterns.push(pattern);
                return match_index;
            }
        }
        let mut router = matchit::Router::new();
        (router.insert(pattern, match_index)).expect("`Route::parse` validated the pattern");
        self.routers.push(router);
        patterns_by_router.push(vec![pattern]);
        match_index
    }

    /// Returns the rules that may apply, in order and each with its first route that matches.
    #[inline]
    pub(crate) fn find_candidates<'a>(
        &'a self,
        forms: &[PathForm<'_>],
        buffer: &'a mut SmallVec<Candidate, 8>,
    ) -> &'a [Candidate] {
        if self.routers.is_empty() {
            return &self.unrouted;
        }
        buffer.extend(&self.unrouted);
        for path in forms.iter().flat_map(PathForm::paths).map(to_router_path) {
            for found in self
                .routers
                .iter()
                .filter_map(|router| router.at(&path).ok())
            {
                buffer.extend(&self.matches[*found.value]);
            }
        }
        buffer.sort_unstable_by_key(|c| (c.rule_index, c.route_index.unwrap_or(usize::MAX)));
        buffer.dedup_by_key(|candidate| candidate.rule_index);
        buffer
    }
}
