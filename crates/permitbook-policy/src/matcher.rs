//! Which methods, paths and addresses a rule applies to.

use crate::address::{Address, Networks};
use crate::path::{PathForm, Prefix};
use crate::routes::Route;

/// A rule's conditions as they were given. An empty list or `None` sets no condition.
#[derive(Clone, Default)]
pub(crate) struct Conditions {
    pub(crate) methods: Vec<String>,
    pub(crate) paths: Vec<String>,
    pub(crate) except_paths: Vec<String>,
    pub(crate) routes: Vec<String>,
    pub(crate) addresses: Option<Vec<String>>,
    pub(crate) except_addresses: Option<Vec<String>>,
}

/// Validated [`Conditions`].
pub(crate) struct Matcher {
    methods: Vec<String>,
    paths: Vec<Prefix>,
    except_paths: Vec<Prefix>,
    /// The most specific first.
    pub(crate) routes: Vec<Route>,
    addresses: Option<Networks>,
    except_addresses: Option<Networks>,
    pub(crate) reads_path: bool,
    pub(crate) reads_address: bool,
}

impl Matcher {
    /// The error is the name of the invalid field, and its problem.
    pub(crate) fn new(conditions: &Conditions) -> Result<Self, (&'static str, String)> {
        let parse_prefixes = |field, paths: &[String]| {
            let prefixes = paths.iter().map(|path| Prefix::parse(path));
            (prefixes.collect::<Result<Vec<_>, _>>()).map_err(|problem| (field, problem))
        };
        let parse_networks = |field, entries: &Option<Vec<String>>| {
            let networks = entries.as_deref().map(Networks::parse_entries);
            networks.transpose().map_err(|problem| (field, problem))
        };
        let paths = parse_prefixes("paths", &conditions.paths)?;
        let except_paths = parse_prefixes("except_paths", &conditions.except_paths)?;
        if except_paths.iter().any(Prefix::is_root) {
            let problem = "\"/\" is a prefix of every path, so the rule would limit nothing";
            return Err(("except_paths", problem.to_owned()));
        }
        let routes = conditions.routes.iter().map(|text| Route::parse(text));
        let mut routes = (routes.collect::<Result<Vec<_>, _>>()).map_err(|e| ("routes", e))?;
        let included = paths.iter().map(Prefix::as_str);
        let mut included = included.chain(routes.iter().map(|r| &*r.text)).peekable();
        if included.peek().is_some()
            && included.all(|path| except_paths.iter().any(|prefix| prefix.covers(path)))
        {
            let problem = "it covers all of `paths` and `routes`, so the rule would limit nothing";
            return Err(("except_paths", problem.to_owned()));
        }
        routes.sort_by_cached_key(Route::rank_segments);
        let addresses = parse_networks("addresses", &conditions.addresses)?;
        let except_addresses = parse_networks("except_addresses", &conditions.except_addresses)?;
        Ok(Self {
            reads_path: !(paths.is_empty() && except_paths.is_empty() && routes.is_empty()),
            reads_address: addresses.is_some() || except_addresses.is_some(),
            methods: conditions.methods.clone(),
            paths,
            except_paths,
            routes,
            addresses,
            except_addresses,
        })
    }

    /// Whether the rule applies only where one of its routes matches.
    pub(crate) fn requires_route(&self) -> bool {
        !self.routes.is_empty() && self.paths.is_empty()
    }

    #[inline]
    pub(crate) fn matches_method<'a>(&self, get_method: impl FnOnce() -> Option<&'a str>) -> bool {
        let is_listed = |method: &str| self.methods.iter().any(|m| m.eq_ignore_ascii_case(method));
        self.methods.is_empty() || get_method().is_some_and(is_listed)
    }

    /// Whether the rule applies under any of the path's `forms`.
    ///
    /// Inclusion is wide and exemption narrow: a path is included in any letter case, with or
    /// without its nest, and exempt only by its whole, exact prefix.
    pub(crate) fn matches_path(&self, forms: &[PathForm<'_>], has_route: bool) -> bool {
        let includes_all = has_route || self.paths.is_empty();
        let is_included = |path: &str| self.paths.iter().any(|p| p.covers_ignoring_case(path));
        let matches_form = |form: &PathForm<'_>| {
            (includes_all || form.paths().any(is_included))
                && !self.except_paths.iter().any(|p| p.covers(&form.full))
        };
        forms.iter().any(matches_form) || (forms.is_empty() && includes_all)
    }

    pub(crate) fn matches_address(&self, address: Address) -> bool {
        let address = address.to_ipv4().unwrap_or(address);
        let contains = |networks: &Networks| networks.contains(address);
        self.addresses.as_ref().is_none_or(contains)
            && !self.except_addresses.as_ref().is_some_and(contains)
    }
}
