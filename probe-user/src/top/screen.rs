//! The live view's state, its keys, and how it is drawn.

use super::sheets::{self, Sheet};
use crate::{
    model::{Method, Profile},
    output::{
        names::Names,
        printable,
        units::{count, percent, time},
    },
};
use ratatui::{
    Frame,
    crossterm::event::{KeyCode, KeyEvent, KeyModifiers},
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Row, Table, TableState, Tabs},
};
use std::ops::ControlFlow;

type Page = (&'static str, fn(&Profile) -> Sheet);
const PAGES: [Page; 4] = [
    ("1 Methods", sheets::methods),
    ("2 Threads", sheets::threads),
    ("3 Locks", sheets::locks),
    ("4 Pauses", sheets::pauses),
];
const KEYS: &str = "q quit  Enter callers and callees  Esc back  Tab page  s sort  / search  Space pause";
const MAX_OPENED: usize = 100;

#[derive(Default)]
pub struct Screen {
    pid: u32,
    profile: Profile,
    page: usize,
    /// The methods whose callers and callees were opened, the one that is shown last.
    opened: Vec<Method>,
    sheet: Sheet,
    sort_column: usize,
    search: String,
    is_typing: bool,
    /// `None` until it is moved. From then on it stays with its line as the order changes.
    cursor: Option<usize>,
    first_line: usize,
    height: usize,
    pub is_paused: bool,
    pub has_ended: bool,
}

impl Screen {
    pub fn new(pid: u32) -> Self {
        Self { pid, ..Self::default() }
    }

    pub fn show(&mut self, profile: Profile) {
        let line = self.cursor.and_then(|cursor| self.sheet.lines.get(cursor));
        let pointed = line.map(|line| {
            let method = line.method.map(|id| sheets::find(&profile, &self.profile.methods[id as usize]));
            (line.lead.clone(), method)
        });
        self.profile = profile;
        self.arrange();
        if let Some((lead, method)) = pointed {
            let is_pointed = |line: &sheets::Line| line.lead == lead && line.method.map(Some) == method;
            self.cursor = self.sheet.lines.iter().position(is_pointed).or(self.cursor);
        }
    }

    fn arrange(&mut self) {
        let profile = &self.profile;
        self.sheet = match self.opened.last() {
            Some(method) => sheets::neighbours(profile, method),
            None => PAGES[self.page].1(profile),
        };
        if !self.search.is_empty() && self.opened.is_empty() {
            let search = self.search.to_lowercase();
            self.sheet.lines.retain(|line| {
                let method =
                    line.method.map(|id| profile.methods[id as usize].qualified_name()).unwrap_or_default();
                (line.lead.clone() + &method).to_lowercase().contains(&search)
            });
            self.sheet.blank = "Nothing matches the search. Esc clears it.";
        }
        self.sort_column %= self.sheet.titles.len() - 1;
        let figure = |line: &sheets::Line, column: usize| line.cells[column].map_or(-1.0, |(value, _)| value);
        let by = |a: &_, b: &_, column| figure(b, column).total_cmp(&figure(a, column));
        self.sheet
            .lines
            .sort_by(|a, b| a.group.cmp(&b.group).then(by(a, b, self.sort_column)).then(by(a, b, 1)));
    }

    fn selected(&self) -> usize {
        let itself = || self.sheet.lines.iter().position(|line| line.group == 1);
        self.cursor.or_else(itself).unwrap_or(0).min(self.sheet.lines.len().saturating_sub(1))
    }

    /// Breaks to quit.
    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let step = match key.code {
            KeyCode::Char('c' | 'd') if key.modifiers == KeyModifiers::CONTROL => {
                return ControlFlow::Break(());
            }
            KeyCode::Char('q') if !self.is_typing => return ControlFlow::Break(()),
            KeyCode::Up => -1,
            KeyCode::Down => 1,
            KeyCode::Char('k') if !self.is_typing => -1,
            KeyCode::Char('j') if !self.is_typing => 1,
            KeyCode::PageUp => -self.height.cast_signed(),
            KeyCode::PageDown => self.height.cast_signed(),
            KeyCode::Home => isize::MIN,
            KeyCode::End => isize::MAX,
            code => {
                if self.change(code).is_some() {
                    (self.cursor, self.first_line) = (None, 0);
                    self.arrange();
                }
                return ControlFlow::Continue(());
            }
        };
        self.cursor =
            Some(self.selected().saturating_add_signed(step).min(self.sheet.lines.len().saturating_sub(1)));
        ControlFlow::Continue(())
    }

    /// `Some` if the lines have changed.
    fn change(&mut self, key: KeyCode) -> Option<()> {
        match key {
            KeyCode::Char(letter) if self.is_typing => self.search.push(letter),
            KeyCode::Backspace if self.is_typing => drop(self.search.pop()),
            KeyCode::Enter if self.is_typing => self.is_typing = false,
            KeyCode::Enter => {
                let method = self.sheet.lines.get(self.selected())?.method?;
                if self.opened.len() == MAX_OPENED {
                    self.opened.remove(0);
                }
                self.opened.push(self.profile.methods[method as usize].clone());
                self.opened.dedup();
            }
            KeyCode::Esc | KeyCode::Backspace if !self.opened.is_empty() => drop(self.opened.pop()),
            KeyCode::Esc => (self.search, self.is_typing) = Default::default(),
            KeyCode::Char('/') => {
                (self.opened, self.search, self.is_typing) = (Vec::new(), String::new(), true)
            }
            KeyCode::Char('s') => {
                let has_figures =
                    |column: &usize| self.sheet.lines.iter().any(|line| line.cells[*column].is_some());
                let mut later = self.sort_column + 1..self.sheet.titles.len().saturating_sub(1);
                self.sort_column = later.find(has_figures).unwrap_or(0);
            }
            KeyCode::Char(' ') => {
                self.is_paused = !self.is_paused;
                return None;
            }
            KeyCode::Char(digit @ '1'..='4') => self.turn_to(digit as usize - '1' as usize),
            KeyCode::Tab | KeyCode::Right => self.turn_to(self.page + 1),
            KeyCode::BackTab | KeyCode::Left => self.turn_to(self.page + PAGES.len() - 1),
            _ => return None,
        }
        Some(())
    }

    fn turn_to(&mut self, page: usize) {
        self.page = page % PAGES.len();
        (self.opened, self.search, self.sort_column) = Default::default();
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let one = Constraint::Length(1);
        let [title, summary, tabs, body, foot] =
            Layout::vertical([one, one, one, Constraint::Fill(1), one]).areas(frame.area());
        let jvm = &self.profile.run.jvm;
        let version = jvm.version.as_ref().map(|version| format!(", JDK {version}")).unwrap_or_default();
        let command = jvm.command.get(1..).unwrap_or_default().join(" ");
        let heading =
            [format!("JVM {}", self.pid).bold(), printable(&format!("{version}  {command}")).into()];
        frame.render_widget(Line::from_iter(heading), title);
        frame.render_widget(self.summary(), summary);
        frame.render_widget(Tabs::new(PAGES.map(|(title, _)| title)).select(self.page).divider(""), tabs);
        if self.profile.duration_ns == 0 {
            frame.render_widget("  Gathering the first second…", body);
        } else if self.sheet.lines.is_empty() {
            frame.render_widget(format!("  {}", self.sheet.blank), body);
        } else {
            self.draw_sheet(frame, body);
        }
        let keys = match (self.is_typing, self.search.as_str()) {
            (true, search) => format!("/{search}_  Enter keeps the search, Esc clears it"),
            (false, "") => KEYS.into(),
            (false, search) => format!("/{search}  {KEYS}"),
        };
        frame.render_widget(printable(&keys).dim(), foot);
    }

    fn summary(&self) -> Line<'static> {
        let profile = &self.profile;
        let state = match (self.has_ended, self.is_paused) {
            (true, _) => "The JVM has exited. ",
            (_, true) => "Paused. ",
            _ => "",
        };
        let lost: u64 = profile.lost.values().copied().fold(0, u64::saturating_add);
        let figures = format!(
            "Last {} ({}): CPU {}, {} threads, tracing cost {}, {} lost",
            time(profile.duration_ns as f64),
            profile.run.source.name(),
            percent(profile.cpu_ns() as f64, profile.duration_ns as f64),
            profile.threads.iter().filter(|thread| thread.ended_ns.is_none()).count(),
            percent(profile.cost().0 as f64, profile.duration_ns as f64),
            count(lost),
        );
        Line::from_iter([
            state.bold().yellow(),
            if profile.duration_ns > 0 { figures.into() } else { "".into() },
        ])
    }

    /// Only the lines in sight are put into words.
    fn draw_sheet(&mut self, frame: &mut Frame<'_>, area: Rect) {
        let selected = self.selected();
        self.height = usize::from(area.height).saturating_sub(1).max(1);
        self.first_line = self.first_line.clamp((selected + 1).saturating_sub(self.height), selected);
        let Sheet { titles, lines, .. } = &self.sheet;
        let columns: Vec<_> = (0..titles.len() - 1)
            .filter(|&column| lines.iter().any(|line| line.cells[column].is_some()))
            .collect();
        let visible = || lines.iter().skip(self.first_line).take(self.height);
        let width = |&column: &usize| {
            visible()
                .map(|line| sheets::text(line.cells[column]).len())
                .fold(titles[column].len().max(7), usize::max) as u16
        };
        let widths: Vec<_> = columns.iter().map(width).collect();
        let room = area.width.saturating_sub(widths.iter().map(|width| width + 2).sum());

        let names = Names::new(&self.profile.methods);
        let rows = visible().map(|line| {
            let cells =
                columns.iter().map(|&column| Line::from(sheets::text(line.cells[column])).right_aligned());
            Row::new(cells.chain([line.name(&names, room.into()).into()]))
        });
        let title = |&column: &usize| {
            let title = Line::from(titles[column]).right_aligned();
            if column == self.sort_column { title.cyan().underlined() } else { title }
        };
        let header = Row::new(columns.iter().map(title).chain([titles[titles.len() - 1].into()])).bold();
        let table =
            Table::new(rows, widths.iter().copied().map(Constraint::Length).chain([Constraint::Fill(1)]))
                .header(header)
                .column_spacing(2)
                .row_highlight_style(Style::new().reversed());
        frame.render_stateful_widget(
            table,
            area,
            &mut TableState::new().with_selected(selected - self.first_line),
        );
    }
}
