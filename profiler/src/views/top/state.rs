//! What is shown, and what each key and each new interval does to it.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::sheet::{Sheet, trust};
use super::table::Table;
use super::window::Window;
use crate::profile::{Frames, Profile};
use crate::views::table::losses;

const MOST_NOTES: usize = 100;

/// What a key asks of the world outside the view.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Quit,
    Suspend,
    Repaint,
    Save,
}

/// The container that has been opened.
pub struct Opened {
    pub path: String,
    pub name: String,
    pub trust: [String; 4],
    pub functions: Table,
}

/// Text that covers the tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Help,
    Notes,
}

#[derive(Default)]
pub struct State {
    window: Window,
    pub frames: Frames,
    /// The window's sums by cgroup.
    pub outline: Profile,
    pub trust: [String; 4],
    pub containers: Table,
    pub opened: Option<Opened>,
    /// The keys of the latency sources. An opened container shows the histogram of the one at `source`.
    pub sources: Vec<String>,
    pub source: usize,
    pub page: Option<Page>,
    /// The first line of the page that is shown.
    pub scroll: usize,
    /// The latest notes since the start: some are given only once.
    history: Vec<String>,
    pub paused: bool,
    /// Intervals were left out during a pause, so the window must start afresh.
    has_gap: bool,
    /// The target is gone.
    pub ended: bool,
    /// Shown until the next key.
    pub message: Option<String>,
}

impl State {
    pub fn new(window: Window, sources: Vec<String>) -> Self {
        Self { window, sources, ..Self::default() }
    }

    pub fn add(&mut self, interval: Profile) {
        for note in &interval.notes {
            if !self.history.contains(note) {
                self.history.push(note.clone());
            }
        }
        self.history.drain(..self.history.len().saturating_sub(MOST_NOTES));
        if self.paused {
            self.has_gap = true;
            return;
        }
        if std::mem::take(&mut self.has_gap) {
            self.window.clear();
        }
        self.window.push(interval);
        self.outline = self.window.outline();
        self.trust = trust(&self.outline);
        self.containers.update(Sheet::containers(&self.outline, &self.sources));
        self.update_opened();
    }

    fn update_opened(&mut self) {
        if let Some(opened) = &mut self.opened {
            let profile = self.window.profile(Some(&opened.path));
            opened.trust = trust(&profile);
            opened.functions.update(Sheet::functions(&profile.showing(self.frames)));
        }
    }

    /// The profile behind the screen: that of the opened container, or else of all.
    pub fn shown(&self) -> Profile {
        self.window.profile(self.opened.as_ref().map(|opened| &*opened.path))
    }

    /// The notes on the figures that are shown.
    pub fn notes(&self) -> Vec<String> {
        [losses(&self.outline), self.outline.notes.clone()].concat()
    }

    /// The notes that came with other intervals.
    pub fn other_notes(&self) -> impl Iterator<Item = &String> {
        self.history.iter().filter(|note| !self.outline.notes.contains(note))
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        self.message = None;
        let code = match key.code {
            KeyCode::Char(letter) => KeyCode::Char(letter.to_ascii_lowercase()),
            code => code,
        };
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return match code {
                // crossterm reports Ctrl-\ as Ctrl-4.
                KeyCode::Char('c' | '4') => Some(Action::Quit),
                KeyCode::Char('z') => Some(Action::Suspend),
                KeyCode::Char('l') => Some(Action::Repaint),
                _ => None,
            };
        }
        match code {
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Char('s') => return Some(Action::Save),
            KeyCode::Char('p' | ' ') => self.paused = !self.paused,
            KeyCode::Char('?' | 'h') | KeyCode::F(1) => self.toggle(Page::Help),
            KeyCode::Char('n') => self.toggle(Page::Notes),
            _ if self.page.is_some() => self.press_on_page(code),
            KeyCode::Enter if self.opened.is_none() => self.open(),
            KeyCode::Esc | KeyCode::Backspace => self.opened = None,
            KeyCode::Tab => self.source = (self.source + 1) % self.sources.len().max(1),
            _ => self.press_on_table(code),
        }
        None
    }

    fn toggle(&mut self, page: Page) {
        (self.page, self.scroll) = ((self.page != Some(page)).then_some(page), 0);
    }

    fn open(&mut self) {
        // Coming back finds the same row, wherever it has moved to.
        self.containers.move_by(0);
        self.opened = self.containers.current().map(|row| Opened {
            path: row.id.clone(),
            name: row.name.clone(),
            trust: Default::default(),
            functions: Table::default(),
        });
        self.update_opened();
    }

    fn press_on_page(&mut self, code: KeyCode) {
        match code {
            KeyCode::Up | KeyCode::Char('k') => self.scroll = self.scroll.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.scroll += 1,
            KeyCode::Esc | KeyCode::Backspace | KeyCode::Enter => self.page = None,
            _ => {}
        }
    }

    fn press_on_table(&mut self, code: KeyCode) {
        let table = self.opened.as_mut().map_or(&mut self.containers, |opened| &mut opened.functions);
        match code {
            KeyCode::Up | KeyCode::Char('k') => table.move_by(-1),
            KeyCode::Down | KeyCode::Char('j') => table.move_by(1),
            KeyCode::PageUp => table.move_by_pages(-1),
            KeyCode::PageDown => table.move_by_pages(1),
            KeyCode::Home => table.home(),
            KeyCode::End => table.move_by(isize::MAX),
            KeyCode::Left | KeyCode::Char('<') => table.shift_sort(-1),
            KeyCode::Right | KeyCode::Char('>') => table.shift_sort(1),
            KeyCode::Char('r') => table.reverse(),
            _ => {}
        }
    }
}
