//! Folded stacks, as <https://github.com/brendangregg/FlameGraph> reads them, and inferno's picture of them.

use super::{
    View,
    stacks::{Labels, Stacks},
    subtitle,
};
use crate::model::{Kind, Profile};
use inferno::flamegraph::{self, Options, Palette, color::MultiPalette};
use std::io::{self, Write};

/// A picture of more frames than this is too slow in a browser.
const MAX_FRAMES: usize = 20_000;
/// In percent of the whole width.
const MIN_WIDTH: f64 = 0.01;

/// A semicolon would part frames, a leading `#` begins a comment, and a last word that is a number is a figure.
fn frame_text(label: &str) -> String {
    let text = label.replace(';', r"\u{3b}");
    let text = text.strip_prefix('#').map_or(text.clone(), |rest| format!(r"\u{{23}}{rest}"));
    match text.rsplit_once(' ') {
        Some((head, last)) if last.chars().all(|letter| letter.is_ascii_digit() || letter == '.') => {
            format!(r"{head}\u{{20}}{last}")
        }
        _ => text,
    }
}

fn fold(stacks: &Stacks, texts: &[String], out: &mut dyn Write) -> io::Result<()> {
    let spell = |label: u32, stack: &mut Vec<u8>| {
        stack.push(b';');
        stack.extend_from_slice(texts[label as usize].as_bytes());
    };
    stacks.walk(spell, |node, stack| match node.value.round() as u64 {
        0 => Ok(()),
        value => out.write_all(&stack[1..]).and_then(|()| writeln!(out, " {value}")),
    })
}

pub fn render_folded(profile: &Profile, view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let mut labels = Labels::new(profile);
    let stacks = Stacks::viewed(profile, view, &mut labels)?;
    fold(&stacks, &labels.texts.iter().map(|label| frame_text(label)).collect::<Vec<_>>(), out)
}

pub fn render_svg(profile: &Profile, view: &View<'_>, out: &mut dyn Write) -> io::Result<()> {
    let mut labels = Labels::new(profile);
    let (stacks, _) = Stacks::viewed(profile, view, &mut labels)?.widest(MAX_FRAMES);
    // Inferno takes these endings off again, and colours by them.
    let annotated = (0..).zip(&labels.texts).map(|(id, label)| {
        frame_text(label)
            + match Labels::kind(profile, id) {
                Kind::Java if profile.methods[id as usize].is_application() => "_[j]",
                Kind::Java => "_[i]",
                Kind::Kernel => "_[k]",
                Kind::Stub | Kind::Native | Kind::Marker => "",
            }
    });
    let mut folded = Vec::new();
    fold(&stacks, &annotated.collect::<Vec<_>>(), &mut folded)?;
    let title = view.measure.title();
    // Inferno sums in 64 bits, and refuses an empty graph.
    if folded.is_empty() || stacks.totals()[0] >= i64::MAX as f64 {
        return writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="600" height="40"><text x="10" y="25">{title}: there are no stacks to show.</text></svg>"#
        );
    }
    let mut options = Options::default();
    (options.title, options.subtitle) = (title.into(), Some(subtitle(profile)));
    (options.count_name, options.name_type) = (view.measure.unit().into(), "Method:".into());
    (options.colors, options.deterministic) = (Palette::Multi(MultiPalette::Java), true);
    options.min_width = MIN_WIDTH;
    flamegraph::from_lines(&mut options, String::from_utf8_lossy(&folded).lines(), out)
}
