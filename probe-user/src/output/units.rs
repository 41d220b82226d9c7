//! Numbers for people.

/// Three significant digits.
pub fn time(ns: f64) -> String {
    let units = [("s", 1e9), ("ms", 1e6), ("us", 1e3)];
    let (unit, size) = units.into_iter().find(|(_, size)| ns >= size * 0.9995).unwrap_or(("ns", 1.0));
    match ns / size {
        0.0 => "0".into(),
        value if value >= 99.95 || unit == "ns" => format!("{value:.0} {unit}"),
        value if value >= 9.995 => format!("{value:.1} {unit}"),
        value => format!("{value:.2} {unit}"),
    }
}

pub fn size(bytes: f64) -> String {
    let units = [("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)];
    let unit = units.into_iter().find(|(_, size)| bytes >= size * 0.9995);
    unit.map_or(format!("{bytes:.0} B"), |(unit, size)| format!("{:.1} {unit}", bytes / size))
}

/// Every digit, since counts are exact.
pub fn count(value: u64) -> String {
    match value {
        0..1000 => value.to_string(),
        _ => format!("{},{:03}", count(value / 1000), value % 1000),
    }
}

/// Things a second, with decimals only while they matter.
pub fn rate(value: f64) -> String {
    if value == 0.0 || value >= 99.95 {
        count(value.round() as u64)
    } else {
        format!("{value:.*}", if value < 9.995 { 2 } else { 1 })
    }
}

/// `plural(2, "class", "classes")` is "2 classes".
pub fn plural(value: u64, one: &str, many: &str) -> String {
    format!("{} {}", count(value), if value == 1 { one } else { many })
}

pub fn percent(part: f64, whole: f64) -> String {
    if whole > 0.0 { format!("{:.1}%", 100.0 * part / whole) } else { "-".into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_moves_to_the_next_unit() {
        let times = [0.0, 7.0, 999.6, 1234.0, 99_960.0, 999_600_000.0, 3.6e12].map(time);
        assert_eq!(times, ["0", "7 ns", "1.00 us", "1.23 us", "100 us", "1.00 s", "3600 s"]);
        assert_eq!([0, 999, 1000, 12_003_040].map(count), ["0", "999", "1,000", "12,003,040"]);
    }
}
