//! Draws `top`.

use std::cmp::Reverse;

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

use super::board::{Board, WINDOW};
use crate::model::text::printable;
use crate::model::words::{counted, percent};
use crate::profile::Mode;

const KEYS: &str =
    "q quit  s sort  m mode  p pause  w write the profile  ↑↓ scroll  tab other table";

pub struct Screen {
    title: String,
    pub board: Board,
    pub mode: Mode,
    pub by_total: bool,
    pub is_paused: bool,
    pub message: String,
    /// The table that scrolls, and has most of the room.
    pub scrolls_threads: bool,
    /// The first row shown of the functions, and of the threads.
    first_rows: [usize; 2],
}

impl Screen {
    pub fn new(title: String) -> Self {
        Self {
            title,
            board: Board::default(),
            mode: Mode::Wall,
            by_total: false,
            is_paused: false,
            message: String::new(),
            scrolls_threads: false,
            first_rows: [0; 2],
        }
    }

    pub fn scroll(&mut self, rows: isize) {
        let table = usize::from(self.scrolls_threads);
        let wanted = self.first_row(table).saturating_add_signed(rows);
        self.first_rows[table] = wanted;
    }

    fn first_row(&self, table: usize) -> usize {
        let rows = [self.board.functions.len(), self.board.threads.len()][table];
        self.first_rows[table].min(rows.saturating_sub(1))
    }

    pub fn draw(&self, frame: &mut Frame) {
        let room = usize::from(frame.area().height) * (1 + usize::from(self.scrolls_threads)) / 3;
        let thread_rows = (self.board.threads.len() + 1).min(room) as u16;
        let areas = [
            Length(2),
            Fill(1),
            Length(1),
            Max(thread_rows),
            Length(1),
            Length(1),
        ];
        let [title, functions, _, threads, message, keys] =
            Layout::vertical(areas).areas(frame.area());
        frame.render_widget(Line::from(self.heading()).bold(), title);
        frame.render_widget(self.functions(functions), functions);
        frame.render_widget(self.threads(threads), threads);
        let warning = self
            .board
            .warning
            .as_ref()
            .filter(|_| self.message.is_empty());
        frame.render_widget(
            Line::from(printable(warning.unwrap_or(&self.message))),
            message,
        );
        frame.render_widget(Line::from(KEYS).dim(), keys);
    }

    fn heading(&self) -> String {
        let mode = match self.mode {
            Mode::Wall => "Wall time",
            Mode::Cpu | Mode::OnCpu | Mode::Queued => "CPU time",
            Mode::Blocked => "Blocked time",
        };
        let paused = if self.is_paused { "PAUSED  " } else { "" };
        let threads = counted(self.board.threads.len() as u64, "thread");
        format!(
            "{paused}{mode}, last {} s, {threads}: {}",
            WINDOW.as_secs(),
            self.title
        )
    }

    fn functions(&self, area: Rect) -> Table<'_> {
        let mut functions: Vec<_> = self.board.functions.iter().collect();
        if self.by_total {
            functions.sort_by_key(|function| Reverse(function.total_periods));
        }
        let share = |periods| format!("{:6.1}%", percent(periods, self.board.samples));
        let rows = (functions
            .into_iter()
            .skip(self.first_row(0))
            .take(area.height.into()))
        .map(|it| {
            Row::new([
                share(it.self_periods),
                share(it.total_periods),
                it.name.clone(),
            ])
        });
        let header = match self.by_total {
            true => ["   SELF", " TOTAL▼", "FUNCTION"],
            false => ["  SELF▼", "  TOTAL", "FUNCTION"],
        };
        Table::new(rows, [Length(7), Length(7), Fill(1)]).header(heading(header))
    }

    fn threads(&self, area: Rect) -> Table<'_> {
        let rows = self
            .board
            .threads
            .iter()
            .skip(self.first_row(1))
            .take(area.height.into())
            .map(|it| {
                let (tid, cpu) = (
                    format!("{:7}", it.tid),
                    format!("{:6.1}%", it.running_percent),
                );
                Row::new([
                    tid,
                    cpu,
                    it.name.clone(),
                    it.state.to_owned(),
                    it.wait.clone(),
                ])
            });
        let widths = [Length(7), Length(7), Length(16), Length(9), Fill(1)];
        Table::new(rows, widths).header(heading(["    TID", "    CPU", "THREAD", "STATE", "WAIT"]))
    }
}

fn heading<const N: usize>(cells: [&str; N]) -> Row<'_> {
    Row::new(cells).style(Style::new().reversed())
}
