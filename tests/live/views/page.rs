//! The HTML page, with a real mouse in a real browser.

use super::Recording;
use crate::{assert_contains, cases};
use anyhow::Result;
use jvmprobe_tests::{
    Browser, Jdk,
    synthetic::{self, AWKWARD_SHOWN},
};

cases! {
    the_flame_graph_zooms_and_searches on ONE,
    the_tables_sort_and_open on ONE,
    the_timeline_shows_pauses_and_slow_calls on ONE,
    a_page_without_figures_says_so on ONE,
}

/// No script may fail, nothing may be fetched, and no name may become an element.
fn with_page(
    shop: &Recording,
    options: &[&str],
    look: impl FnOnce(&mut Browser) -> Result<()>,
) -> Result<()> {
    let mut browser = Browser::start()?;
    browser.open(&shop.render("out.html", options)?)?;
    assert_eq!(browser.value("document.body.dataset.ready")?, "true", "{:?}", browser.incidents);
    look(&mut browser)?;
    assert_eq!(browser.value("document.images.length")?, 0);
    assert!(browser.incidents.is_empty(), "{:?}", browser.incidents);
    Ok(())
}

/// The place of a frame in the flame graph, whose rows are 19 pixels high.
fn frame(browser: &mut Browser, across: f64, depth: u32) -> Result<[f64; 2]> {
    let height = browser.value("document.getElementById('flame-canvas').clientHeight")?.as_f64().unwrap();
    Ok([across, (f64::from(depth) + 0.5) * 19.0 / height])
}

fn tip(browser: &mut Browser, across: f64, depth: u32) -> Result<String> {
    let place = frame(browser, across, depth)?;
    browser.point("#flame-canvas", place)?;
    Ok(browser.texts("#tip")?.concat())
}

fn the_flame_graph_zooms_and_searches(_: &Jdk) -> Result<()> {
    with_page(&Recording::shop()?, &[], |browser| {
        assert_eq!(
            tip(browser, 0.1, 2)?,
            "acme.Shop.price 3.00 s, 35.3% of all; 3.00 s of its own 300 calls"
        );
        assert_contains(&tip(browser, 0.5, 2)?, &format!("{AWKWARD_SHOWN}.<init> 2.00 s"));
        assert_eq!(tip(browser, 0.95, 2)?, "");
        let place = frame(browser, 0.5, 2)?;
        browser.click_at("#flame-canvas", place)?;
        assert_contains(&tip(browser, 0.95, 2)?, "<init> 2.00 s");
        browser.click("#reset")?;
        assert_contains(&tip(browser, 0.95, 1)?, "acme.Shop.price 2.50 s");

        for (query, found) in [
            ("shop::PRICE", "5.50 s, 64.7%"),
            ("acme*e", "8.50 s, 100.0%"),
            ("(", "2.00 s, 23.5%"),
            ("zzz", "No match"),
        ] {
            browser.fill("#search", query)?;
            assert_eq!(browser.texts("#matched")?, [found]);
        }
        browser.click("#hottest")?;
        assert_eq!(
            browser.texts("#path tbody tr")?,
            ["35.3% 3.00 s Shop.price acme", "70.6% 6.00 s Shop.serve acme"]
        );
        for (button, innermost) in [
            (2, "73.3% 1.10 s [blocked: sleep]".to_owned()),
            (3, format!("100.0% 400 ms [monitor: {AWKWARD_SHOWN}]")),
            (4, "100.0% 30.0 MB [new byte[]]".to_owned()),
        ] {
            browser.click(&format!("#measures :nth-child({button})"))?;
            assert_eq!(browser.texts("#path tbody tr")?[0], innermost);
        }
        Ok(())
    })
}

fn the_tables_sort_and_open(_: &Jdk) -> Result<()> {
    with_page(&Recording::shop()?, &["--focus", "serve"], |browser| {
        assert_eq!(browser.texts("#method h3")?, ["acme.Shop.serve"]);
        let calls = |browser: &mut Browser| browser.texts("#method-list td:nth-child(4)");
        assert_eq!(calls(browser)?, ["350", "200", "100"]);
        for order in [["100", "350", "200"], ["200", "350", "100"]] {
            browser.click("#method-list th:nth-child(3)")?;
            assert_eq!(calls(browser)?, order);
        }
        browser.click("#method-list tbody tr:nth-child(2)")?;
        assert_eq!(
            browser.texts("#callers tbody tr")?,
            ["3.00 s 300 Shop.serve acme", "2.50 s 50 (no known caller)"]
        );
        browser.click("#callers tbody tr")?;
        let callees = ["3.00 s 300 Shop.price acme".into(), format!("2.00 s 200 {AWKWARD_SHOWN}.<init>")];
        assert_eq!(browser.texts("#callees tbody tr")?, callees);
        browser.fill("#method-search", "<img")?;
        assert_eq!(calls(browser)?, ["200"]);

        assert_contains(
            &browser.texts("#lock-list")?[0],
            &format!("400 ms 20 25.0 ms monitor: {AWKWARD_SHOWN} Shop.price"),
        );
        let threads = browser.texts("#thread-list tbody tr")?;
        assert_eq!(
            threads,
            ["6.00 s 400 ms 78 ▾main started 1".into(), format!("2.50 s 79 {AWKWARD_SHOWN} Shop.serve acme")]
        );
        browser.click("#thread-list td")?;
        assert_eq!(browser.texts("#thread-list tbody tr")?.len(), 1);
        assert_eq!(browser.texts("#notes")?, [AWKWARD_SHOWN]);
        Ok(())
    })
}

fn the_timeline_shows_pauses_and_slow_calls(_: &Jdk) -> Result<()> {
    with_page(&Recording::shop()?, &[], |browser| {
        // The ten seconds lie between margins of 96 and 14 pixels.
        let width =
            browser.value("document.getElementById('timeline-canvas').clientWidth")?.as_f64().unwrap();
        let at = |seconds: f64, down| [(96.0 + (width - 110.0) * seconds / 10.0) / width, down];
        browser.point("#timeline-canvas", at(6.5, 0.45))?;
        assert_eq!(
            browser.texts("#tip")?,
            [format!("Collect 7.00 ms at 6.500 s The last to stop: {AWKWARD_SHOWN}")]
        );
        browser.click_at("#timeline-canvas", at(4.03, 0.7))?;
        let details = browser.texts("#event")?.concat();
        assert_contains(
            &details,
            "acme.Shop.serve 70.0 ms at 4.000 s, on main Time Part 30.0 ms CPU 40.0 ms Locks",
        );
        assert_contains(&details, &format!("held by {AWKWARD_SHOWN} Shop.price"));

        assert_eq!(browser.texts("#event-list tbody tr")?.len(), 11);
        for (action, seconds) in [("mousePressed", 1.0), ("mouseReleased", 3.0)] {
            let point = browser.point("#timeline-canvas", at(seconds, 0.2))?;
            browser.mouse(action, &point)?;
        }
        assert_eq!(
            browser.texts("#event-list tbody tr")?,
            ["3.00 ms 2.500 s Collect", "2.00 ms 1.500 s Collect"]
        );
        Ok(())
    })
}

fn a_page_without_figures_says_so(_: &Jdk) -> Result<()> {
    let shop = Recording::shop()?;
    synthetic::shop(&shop.path("run.jvmprobe"), 0, 1)?;
    with_page(&shop, &[], |browser| {
        browser.click("#hottest")?;
        assert_eq!(browser.texts(".blank")?, ["CPU: none was seen in this run.", "No method to show."]);
        Ok(())
    })
}
