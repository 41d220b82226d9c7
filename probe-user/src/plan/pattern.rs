//! Patterns for methods, in the forms that people type.

use globset::{GlobBuilder, GlobSet};
use std::{collections::BTreeSet, fmt, str::FromStr};

/// No method has this name, so only a pattern that takes every method of a class matches it.
const ANY_METHOD: &str = "\u{1}";
const SUGGESTIONS: usize = 3;
const MIN_SIMILARITY: f64 = 0.7;

#[derive(Clone)]
pub struct Pattern {
    typed: String,
    /// With dots as the only separator.
    dotted: String,
    /// Every reading of the pattern, as a glob on `package.Class.method`.
    readings: Vec<String>,
    methods: GlobSet,
    /// The classes that could have a matching method.
    classes: GlobSet,
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.typed)
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let typed = typed.trim();
        let text = typed.strip_suffix("()").or(typed.strip_suffix(".class")).unwrap_or(typed);
        if text.contains('(') {
            return Err("a pattern takes all overloads of a method; leave out the parameters".into());
        }
        if text.contains(['\\', '^', '[', ']', '{', '}', '|', '?'])
            || text.contains("..")
            || text.starts_with('.')
        {
            return Err(
                "this is a glob, not a regular expression: `*` is the only wildcard, as in 'com.acme.*'"
                    .into(),
            );
        }
        let text = text.strip_suffix("::new").map_or(text.into(), |class| format!("{class}::<init>"));
        let names_a_method = text.contains("::") || text.contains('#');
        let mut dotted = text.replace("::", ".").replace(['#', '/'], ".");
        while dotted.contains("**") {
            dotted = dotted.replace("**", "*");
        }
        if dotted.starts_with('.') {
            dotted.insert(0, '*');
        }
        if dotted.ends_with('.') {
            dotted.push('*');
        }
        if dotted.is_empty() {
            return Err("it is empty; give a pattern such as 'com.acme.*'".into());
        }

        let last = dotted.rsplit('.').next().unwrap_or_default();
        let is_lowercase = |part: &str| part.starts_with(char::is_lowercase);
        let mut readings = vec![dotted.clone()];
        // A class or a package alone.
        if !names_a_method && !dotted.ends_with('*') && (!is_lowercase(last) || !dotted.contains('*')) {
            readings.push(format!("{dotted}.*"));
        }
        // A class without its package, or a method without its class.
        if !dotted.starts_with('*') {
            let bare = if !is_lowercase(&dotted) { readings.len() } else { usize::from(last == dotted) };
            readings
                .extend(readings[..bare].iter().map(|reading| format!("*.{reading}")).collect::<Vec<_>>());
        }

        let classes = globs(readings.iter().flat_map(|reading| class_globs(reading)))?;
        Ok(Self {
            typed: typed.into(),
            methods: globs(readings.iter().map(String::as_str))?,
            classes,
            readings,
            dotted,
        })
    }
}

fn globs<'a>(texts: impl Iterator<Item = &'a str>) -> Result<GlobSet, String> {
    let globs: Result<Vec<_>, _> = texts.map(|text| GlobBuilder::new(text).build()).collect();
    globs.and_then(GlobSet::new).map_err(|error| error.to_string())
}

/// The dot before a method's name is either the glob's last dot, or inside a star after that.
fn class_globs(glob: &str) -> impl Iterator<Item = &str> {
    let dot = glob.rfind('.');
    let tail = dot.map_or(0, |dot| dot + 1);
    let through_star = glob[tail..].find('*').map(|star| &glob[..=tail + star]);
    dot.map(|dot| &glob[..dot]).into_iter().chain(through_star)
}

impl Pattern {
    /// `method` is `package.Class.method`.
    pub fn matches(&self, method: &str) -> bool {
        self.methods.is_match(method)
    }

    /// Patterns that are spelt nearly like this one, and would match. `methods` are `package.Class.method`.
    pub fn near<'a>(&self, classes: &[&'a str], methods: &[&'a str]) -> Vec<String> {
        let mut names = BTreeSet::new();
        for name in classes.iter().chain(methods) {
            let dots = || name.match_indices('.').map(|(dot, _)| dot);
            names.extend(dots().flat_map(|dot| [&name[..dot], &name[dot + 1..]]).chain([*name]));
        }
        let stem = self.dotted.trim_matches(['*', '.']);
        let mut near = Vec::new();
        for part in [Some(stem), stem.rsplit_once('.').map(|(owner, _)| owner)].into_iter().flatten() {
            let lowercase = part.to_lowercase();
            for name in names.iter().filter(|name| name.len().abs_diff(part.len()) <= part.len() / 2) {
                let similarity = strsim::normalized_damerau_levenshtein(&lowercase, &name.to_lowercase());
                if similarity >= MIN_SIMILARITY && *name != part {
                    near.push((similarity, self.dotted.replacen(part, name, 1)));
                }
            }
        }
        near.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)));
        let could_match = |text: &String| {
            text.parse::<Self>().is_ok_and(|other| {
                methods.iter().any(|method| other.matches(method))
                    || classes.iter().any(|class| other.matches(&format!("{class}.{ANY_METHOD}")))
                    || classes
                        .iter()
                        .any(|class| other.classes.is_match(class) && !self.classes.is_match(class))
            })
        };
        let mut seen = BTreeSet::new();
        let distinct = near.into_iter().map(|(_, text)| text).filter(|text| seen.insert(text.clone()));
        distinct.take(10 * SUGGESTIONS).filter(could_match).take(SUGGESTIONS).collect()
    }
}

/// What `--trace` and `--exclude` select together.
#[derive(Clone, Default)]
pub struct Selection {
    pub include: Vec<Pattern>,
    pub exclude: Vec<Pattern>,
}

impl Selection {
    pub fn selects(&self, method: &str) -> bool {
        let matches = |pattern: &Pattern| pattern.matches(method);
        self.include.iter().any(matches) && !self.exclude.iter().any(matches)
    }

    /// Whether a pattern spells out this very method, with no wildcard.
    pub fn names(&self, method: &str) -> bool {
        let spells = |pattern: &Pattern| {
            let name = pattern.dotted.trim_start_matches("*.");
            !pattern.typed.contains('*')
                && method.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        self.include.iter().any(|pattern| spells(pattern) && pattern.matches(method))
    }

    /// Whether it spells out single classes or methods, and no package.
    pub fn is_narrow(&self) -> bool {
        let is_single =
            |pattern: &Pattern| !pattern.dotted.contains('*') && pattern.dotted.contains(char::is_uppercase);
        !self.include.is_empty() && self.include.iter().all(is_single)
    }

    /// Whether the class is selected, apart from single methods that are excluded.
    pub fn selects_class(&self, class: &str) -> bool {
        self.selects(&format!("{class}.{ANY_METHOD}"))
    }

    /// False only if no method of the class can be selected.
    pub fn may_select_in(&self, class: &str) -> bool {
        self.include.iter().any(|pattern| pattern.classes.is_match(class))
            && !self.exclude.iter().any(|pattern| pattern.matches(&format!("{class}.{ANY_METHOD}")))
    }

    /// Every class with a selected method has a name that starts with one of these.
    pub fn class_prefixes(&self) -> Vec<String> {
        let readings = self.include.iter().flat_map(|pattern| &pattern.readings);
        let prefixes = readings.flat_map(|glob| class_globs(glob)).filter_map(|glob| glob.split('*').next());
        prefixes.map(String::from).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn matches(pattern: &str, method: &str) -> bool {
        pattern.parse::<Pattern>().unwrap().matches(method)
    }

    #[test]
    fn the_ways_to_name_a_method() {
        for pattern in [
            "com.acme.Shop.buy",
            "com.acme.Shop::buy",
            "com.acme.Shop#buy",
            "com/acme/Shop.buy",
            " com.acme.Shop.buy()\r",
            "com/acme/Shop.class",
            "com.acme.Shop",
            "com.acme",
            "com.acme.",
            "com.**",
            "Shop",
            "Shop.*",
            "Shop::buy",
            "#buy",
            "buy",
            "*Shop",
            "*.b*",
            "*",
        ] {
            assert!(matches(pattern, "com.acme.Shop.buy"), "{pattern}");
        }
        assert!(matches("Shop::new", "Shop.<init>"));
        assert!(matches("Shop$Cart", "a.Shop$Cart.lambda$add$0"));
    }

    #[test]
    fn patterns_take_no_more_than_they_say() {
        for (pattern, method) in [
            ("Shop", "com.acme.Shopper.buy"),
            ("Shop", "com.acme.Shop$Cart.add"),
            ("Shop", "com.acme.WebShop.buy"),
            ("Shop.buy", "Shop.buyAll"),
            ("io.*", "java.io.File.exists"),
            ("*.run", "com.run.Shoe.lace"),
            ("shop", "Shop.buy"),
        ] {
            assert!(!matches(pattern, method), "{pattern} {method}");
        }
    }

    #[test]
    fn what_is_not_a_glob_is_refused() {
        for pattern in ["", " ", r"com\.acme\..*", ".*Shop", "com.acme..*", "Shop.buy(int)", "a|b"] {
            assert!(pattern.parse::<Pattern>().is_err(), "{pattern}");
        }
    }

    #[test]
    fn only_a_method_that_is_spelt_out_is_named() {
        let names = |pattern: &str| {
            Selection { include: vec![pattern.parse().unwrap()], exclude: vec![] }.names("a.Shop.buy")
        };
        assert!(["a.Shop.buy", "Shop::buy", "#buy", "buy"].map(names) == [true; 4]);
        assert!(["a.Shop", "Shop", "a.*", "*.buy", "Shop.bu*", "hop.buy"].map(names) == [false; 6]);
    }

    #[test]
    fn near_names() {
        let near = |pattern: &str| {
            let classes = ["com.acme.Shop", "com.acme.Basket", "java.lang.String"];
            pattern.parse::<Pattern>().unwrap().near(&classes, &["com.acme.Shop.checkout"])
        };
        assert_eq!(near("com.acem.*"), ["com.acme.*"]);
        assert_eq!(near("Baskte.add"), ["Basket.add"]);
        assert_eq!(near("basket"), ["Basket"]);
        assert_eq!(near("Shop::chekout")[0], "Shop.checkout");
        assert!(near("org.other.*").is_empty());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn class_filters_never_drop_a_match(pattern in r"[abA*]{1,2}(\.[abA*]{1,2}){0,2}") {
            let selection = Selection { include: vec![pattern.parse().unwrap()], exclude: vec![] };
            let parts = ["a", "b", "A", "ab", "Ab", "bA"];
            for (package, class, method) in parts.iter().flat_map(|a| parts.iter().flat_map(move |b| parts.map(|c| (a, b, c)))) {
                for class in [format!("{package}.{class}"), class.to_string()] {
                    if selection.selects(&format!("{class}.{method}")) {
                        prop_assert!(selection.may_select_in(&class));
                        prop_assert!(selection.class_prefixes().iter().any(|prefix| class.starts_with(prefix)));
                    }
                }
            }
        }
    }
}
