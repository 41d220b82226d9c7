//! Names from the JVM, made safe for a terminal and short enough for a line.

use crate::model::{Kind, Method, MethodId};
use console::measure_text_width;
use rustc_hash::FxHashMap;

/// Escapes whatever a terminal would act on, or that would reorder the line.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        let is_active = letter.is_control()
            || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
            // XML has no way to hold these.
            || matches!(letter, '\u{fffe}' | '\u{ffff}');
        if is_active { safe.extend(letter.escape_default()) } else { safe.push(letter) }
    }
    safe
}

/// Cuts out the middle, since names differ most at their ends.
pub fn shorten(text: &str, width: usize) -> String {
    if measure_text_width(text) <= width {
        return text.into();
    }
    let head = console::truncate_str(text, width / 3, "");
    let reversed: String = text.chars().rev().take(width).collect();
    let tail = console::truncate_str(&reversed, width.saturating_sub(width / 3 + 1), "");
    format!("{head}…{}", tail.chars().rev().collect::<String>())
}

pub struct Names<'a> {
    methods: &'a [Method],
    /// By simple class name and method name.
    namesakes: FxHashMap<(&'a str, &'a str), Vec<&'a Method>>,
}

fn simple(class: &str) -> &str {
    class.rsplit('.').next().unwrap_or(class)
}

impl<'a> Names<'a> {
    pub fn new(methods: &'a [Method]) -> Self {
        let mut namesakes = FxHashMap::<_, Vec<_>>::default();
        for method in methods {
            namesakes.entry((simple(&method.class), method.name.as_str())).or_default().push(method);
        }
        Self { methods, namesakes }
    }

    /// With its package if there is room.
    pub fn long(&self, id: MethodId, width: usize) -> String {
        let full = self.label(id, true);
        if measure_text_width(&full) <= width { full } else { self.short(id, width) }
    }

    /// The label of every method, with its package.
    pub fn all(&self) -> Vec<String> {
        (0..self.methods.len() as MethodId).map(|id| self.label(id, true)).collect()
    }

    pub fn short(&self, id: MethodId, width: usize) -> String {
        shorten(&self.label(id, false), width)
    }

    /// Holds as much as tells the method from all others.
    fn label(&self, id: MethodId, with_package: bool) -> String {
        let method = &self.methods[id as usize];
        match method.kind {
            Kind::Java => {}
            Kind::Marker => return printable(&method.name),
            Kind::Stub | Kind::Native | Kind::Kernel => {
                return printable(&format!("{} [{}]", method.name, method.class));
            }
        }
        let namesakes = &self.namesakes[&(simple(&method.class), method.name.as_str())];
        let is_ambiguous = namesakes.iter().any(|other| other.class != method.class);
        let class = if with_package || is_ambiguous { &method.class } else { simple(&method.class) };
        let mut label = format!("{class}.{}", method.name);

        let siblings = || namesakes.iter().filter(|other| other.class == method.class);
        let (parameters, result) = signature(&method.descriptor);
        let overloads = || siblings().filter(|other| other.descriptor != method.descriptor);
        if overloads().next().is_some() {
            label += &format!("({parameters})");
        }
        if overloads().any(|other| signature(&other.descriptor).0 == parameters) {
            label += &format!(": {result}");
        }
        if let Some(loader) =
            method.loader.as_ref().filter(|_| siblings().any(|other| other.loader != method.loader))
        {
            label += &format!(" [{}]", simple(loader));
        }
        printable(&label)
    }
}

/// A descriptor's parameters and result, as in source code.
fn signature(descriptor: &str) -> (String, String) {
    let (parameters, result) = descriptor.trim_start_matches('(').split_once(')').unwrap_or_default();
    (types(parameters), types(result))
}

fn types(descriptors: &str) -> String {
    let (mut names, mut dimensions, mut letters) = (Vec::new(), 0, descriptors.chars());
    while let Some(letter) = letters.next() {
        let name = match letter {
            '[' => {
                dimensions += 1;
                continue;
            }
            'L' => simple(
                &letters.by_ref().take_while(|&letter| letter != ';').collect::<String>().replace('/', "."),
            )
            .to_owned(),
            'V' => "void".into(),
            other => ristretto_classfile::BaseType::parse(other)
                .map_or(other.into(), |base| base.class_name().into()),
        };
        names.push(name + &"[]".repeat(std::mem::take(&mut dimensions)));
    }
    names.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn namesakes_are_told_apart() {
        let methods = [
            ("a.Shop", "buy", "(I[[Ljava/lang/String;)V", "app"),
            ("a.Shop", "buy", "()Ljava/lang/Object;", "app"),
            ("a.Shop", "buy", "()J", "app"),
            ("a.Cart", "add", "()V", "x.Loader#1"),
            ("a.Cart", "add", "()V", "x.Loader#2"),
            ("a.Item", "price", "()V", "app"),
            ("b.Item", "price", "()V", "app"),
            ("c.Evil", "\u{1b}[2J\n\u{202e}𝒳", "()V", "app"),
        ]
        .map(|(class, name, descriptor, loader)| Method {
            class: class.into(),
            name: name.into(),
            descriptor: descriptor.into(),
            loader: Some(loader.into()),
            ..Method::default()
        });
        let names = Names::new(&methods);
        let expected = [
            "Shop.buy(int, String[][])",
            "Shop.buy(): Object",
            "Shop.buy(): long",
            "Cart.add [Loader#1]",
            "Cart.add [Loader#2]",
            "a.Item.price",
            "b.Item.price",
            r"Evil.\u{1b}[2J\n\u{202e}𝒳",
        ];
        assert_eq!(std::array::from_fn(|id| names.short(id as u32, 80)), expected);
        assert_eq!(names.long(0, 12), "Shop…ng[][])");
    }
}
