//! Columns of figures, then one of names that takes the rest of the line.

use console::measure_text_width;
use std::io;

/// On a narrow terminal, columns give way until the names have this much.
const MIN_NAME_WIDTH: usize = 34;

type Name<'a> = Box<dyn Fn(usize) -> String + 'a>;

pub struct Table<'a> {
    /// A column whose title ends in `?` may be dropped.
    titles: Vec<&'a str>,
    rows: Vec<(Vec<String>, Name<'a>)>,
}

impl<'a> Table<'a> {
    /// The last title is that of the names.
    pub fn new(titles: &[&'a str]) -> Self {
        let (&last, titles) = titles.split_last().unwrap_or((&"", &[]));
        let header = titles.iter().map(|title| title.trim_end_matches('?').into()).collect();
        Self { titles: titles.into(), rows: vec![(header, Box::new(move |_| last.into()))] }
    }

    /// `name` is given the width that is left for it.
    pub fn row(&mut self, cells: impl Into<Vec<String>>, name: impl Fn(usize) -> String + 'a) {
        self.rows.push((cells.into(), Box::new(name)));
    }

    /// Leaves out columns that are empty in every row.
    pub fn write(&self, width: usize, out: &mut dyn io::Write) -> io::Result<()> {
        let cells = |column: usize| {
            self.rows.iter().map(move |(cells, _)| cells.get(column).map_or("", String::as_str))
        };
        let mut columns: Vec<_> = (0..self.titles.len())
            .filter(|&column| cells(column).skip(1).any(|cell| !cell.is_empty()))
            .map(|column| (column, cells(column).map(measure_text_width).max().unwrap_or(0) + 2))
            .collect();
        let left = |columns: &[(usize, usize)]| {
            width.saturating_sub(2 + columns.iter().map(|(_, width)| width).sum::<usize>())
        };
        while left(&columns) < MIN_NAME_WIDTH
            && let Some(optional) =
                columns.iter().rposition(|&(column, _)| self.titles[column].ends_with('?'))
        {
            columns.remove(optional);
        }
        for (cells, name) in &self.rows {
            for &(column, width) in &columns {
                write!(out, "{:>width$}", cells.get(column).map_or("", String::as_str))?;
            }
            writeln!(out, "  {}", name(left(&columns).max(12)))?;
        }
        Ok(())
    }
}
