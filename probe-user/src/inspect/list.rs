//! The JVMs on this host.

use crate::{hotspot::Jvm, output::printable, say, target::Target};
use anyhow::Result;
use console::{Alignment, measure_text_width, pad_str, truncate_str};

const TITLES: [&str; 6] = ["PID", "USER", "JDK", "AGE", "CONTAINER", "PROGRAM"];
const UNKNOWN: &str = "?";
const MAX_CELL: usize = 100;
/// The launcher's options whose value is the next argument.
const TAKE_A_VALUE: &str = "-cp -classpath --class-path -p --module-path --upgrade-module-path --add-modules \
    --limit-modules --add-exports --add-opens --add-reads --patch-module --enable-native-access --source";

type Row = [String; TITLES.len()];

pub fn table() -> Result<Vec<String>> {
    let mut rows: Vec<Row> = Target::all()?.filter(is_jvm).filter_map(|target| row(&target)).collect();
    if rows.is_empty() {
        say("no JVM is running here");
        return Ok(Vec::new());
    }
    if rows.iter().any(|row| row[2] == UNKNOWN) && crate::target::require_privileges().is_err() {
        say("run it with sudo to see the JDKs, and every JVM of other users");
    }
    rows.insert(0, TITLES.map(String::from));
    let width = |column: usize| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
    let widths: Vec<_> = (0..TITLES.len()).map(width).collect();
    let line = |row: &Row| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| pad_str(cell, width, Alignment::Left, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    Ok(rows.iter().map(line).collect())
}

/// Without the right to read its memory map, the name is all there is to go by.
fn is_jvm(target: &Target) -> bool {
    match target.mappings() {
        Ok(mappings) => mappings.iter().any(|mapping| mapping.path.ends_with("/libjvm.so")),
        Err(_) => target.status().is_ok_and(|status| status.name == "java"),
    }
}

/// `None` if the process has ended meanwhile.
fn row(target: &Target) -> Option<Row> {
    let status = target.status().ok()?;
    let user = uzers::get_user_by_uid(status.euid).map(|user| user.name().to_string_lossy().into_owned());
    let container = match (target.container_id(), target.is_contained()) {
        (_, Ok(false)) => "-".into(),
        (Some(id), _) => id,
        (None, Ok(true)) => "yes".into(),
        (None, Err(_)) => UNKNOWN.into(),
    };
    let command = target.command_line();
    let row = [
        target.pid.to_string(),
        user.unwrap_or(status.euid.to_string()),
        Jvm::inspect(target).ok().and_then(|jvm| jvm.version()).unwrap_or(UNKNOWN.into()),
        age(target.age().ok()?.as_secs()),
        container,
        program(&command).unwrap_or(&status.name).into(),
    ];
    Some(row.map(|cell| truncate_str(&printable(&cell), MAX_CELL, "...").into_owned()))
}

fn age(seconds: u64) -> String {
    let units = [("d", 86_400), ("h", 3600), ("m", 60)];
    let (unit, size) = units.into_iter().find(|&(_, size)| seconds >= 2 * size).unwrap_or(("s", 1));
    format!("{}{unit}", seconds / size)
}

/// The main class, jar or module. Other arguments stay out, since they may hold secrets.
fn program(command: &[String]) -> Option<&str> {
    let (launcher, arguments) = command.split_first()?;
    if launcher.rsplit('/').next() != Some("java") {
        return None;
    }
    let mut arguments = arguments.iter();
    loop {
        let argument = arguments.next()?;
        if TAKE_A_VALUE.split_whitespace().any(|option| option == argument) {
            arguments.next();
        } else if let Some(module) = argument.strip_prefix("--module=") {
            return Some(module);
        } else if !argument.starts_with('-') {
            // An @file too: it may name the program, and then the next word is the program's own argument.
            return Some(argument);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_is_found_among_the_options() {
        for (command, expected) in [
            ("/usr/bin/java -Dpassword=x -cp a.jar:b.jar com.acme.Main secret", Some("com.acme.Main")),
            ("java -Xmx1g -jar app.jar secret", Some("app.jar")),
            ("java --add-opens a/b=c -p mods -m shop/shop.Main", Some("shop/shop.Main")),
            ("java --module=shop secret", Some("shop")),
            ("java @options secret", Some("@options")),
            ("java -cp", None),
            ("jsvc -password secret", None),
        ] {
            assert_eq!(program(&command.split(' ').map(String::from).collect::<Vec<_>>()), expected);
        }
        assert_eq!([0, 119, 120, 7200, 200_000].map(age), ["0s", "119s", "2m", "2h", "2d"]);
    }
}
