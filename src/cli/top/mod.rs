//! `sampler top`: a live view of a capture that is being written.

mod board;
mod screen;

use std::io::{IsTerminal, stdin, stdout};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};

use self::board::{Board, WINDOW};
use self::screen::Screen;
use super::args::Top;
use super::{Usage, terminal};
use crate::capture::Position;
use crate::engine::{Order, Subject};
use crate::export::Format;
use crate::profile::{Input, Mode, Profile, View};
use crate::runtime::Frames;
use crate::session::destination::Destination;
use crate::session::rotation::stamped;
use crate::session::{self, Named, Plan, Segment, Session};
use crate::symbolize::Symbolizer;
use crate::sys::clock::{self, MILLISECOND, SECOND};
use crate::sys::files;
use crate::sys::inbox::Inbox;

/// In rows.
const PAGE: isize = 10;
const RESTATE_EVERY: u64 = 10 * SECOND;
/// The temporary capture, from which `w` saves, is then begun afresh.
const LONGEST_KEPT: u64 = 3600 * SECOND;

struct Viewer {
    session: Session,
    symbolizer: Symbolizer,
    /// With the time of the restatement that it was read from.
    named: Option<(Named, u64)>,
    screen: Screen,
    frames: Frames,
}

/// Gives the terminal back, even in a panic.
struct Borrowed(DefaultTerminal);

impl Drop for Borrowed {
    fn drop(&mut self) {
        let _ = self.0.show_cursor();
        let _ = ratatui::try_restore();
    }
}

pub fn top(arguments: Top) -> Result<()> {
    use Signal::*;
    let (settings, symbolizer) = (
        arguments.sampling.settings()?,
        arguments.debug.symbolizer()?,
    );
    let problem = "top needs a terminal; in a script, use `sampler attach -d 5s -o - -f text`";
    ensure!(
        stdin().is_terminal() && stdout().is_terminal(),
        Usage(problem.to_owned())
    );
    session::prepare()?;
    let diverted = [
        SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGWINCH, SIGTSTP, SIGUSR1, SIGUSR2,
    ];
    let signals = Inbox::open(diverted.into_iter().collect())?;
    let targets = arguments.target.select(false)?;
    let screen = Screen::new(targets.describe());
    let (mut plan, _) =
        Plan::in_scratch(settings, arguments.sampling.max_depth, targets.describe());
    plan.settings.interval = Some((LONGEST_KEPT / plan.settings.period_ns) as u32);
    plan.captures.restate_every = Some(RESTATE_EVERY);
    plan.method = arguments.sampling.method();
    let session = Session::start(plan, Subject::Running(targets))?;
    let mut viewer = Viewer {
        session,
        symbolizer,
        named: None,
        screen,
        frames: arguments.frames.chosen().unwrap_or(Frames::Mixed),
    };
    let mut borrowed = Borrowed(ratatui::try_init().context("can't set up the terminal")?);
    let watched = viewer.watch(&mut borrowed.0, &signals);
    drop(borrowed);
    if let Ok(true) = watched {
        terminal::say("The target has ended");
    }
    viewer.session.channel.order(Order::Stop);
    viewer.session.finish().and(watched.map(drop))
}

impl Viewer {
    /// Returns whether it was the target that ended.
    fn watch(&mut self, terminal: &mut DefaultTerminal, signals: &Inbox) -> Result<bool> {
        let (keyboard, mut refresh_at) = (stdin(), clock::now() + 250 * MILLISECOND);
        loop {
            terminal.draw(|frame| self.screen.draw(frame))?;
            let descriptors = [
                self.session.descriptor(),
                signals.descriptor(),
                keyboard.as_fd(),
            ];
            let [has_ended, _, _] = clock::sleep_until(refresh_at, descriptors);
            if has_ended {
                return Ok(true);
            }
            while let Some(received) = signals.take() {
                match received.signal {
                    Signal::SIGWINCH | Signal::SIGTSTP => {}
                    Signal::SIGUSR1 => self.save(),
                    Signal::SIGUSR2 => self.toggle_pause(),
                    _ => return Ok(false),
                }
            }
            while event::poll(Duration::ZERO)? {
                if let Event::Key(key) = event::read()?
                    && !self.press(key)
                {
                    return Ok(false);
                }
            }
            if clock::now() >= refresh_at {
                self.refresh()?;
                refresh_at = clock::now() + SECOND;
            }
        }
    }

    /// Returns whether to go on.
    fn press(&mut self, key: KeyEvent) -> bool {
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char('s') => self.screen.by_total ^= true,
            KeyCode::Char('p' | ' ') => self.toggle_pause(),
            KeyCode::Tab => self.screen.scrolls_threads ^= true,
            KeyCode::Up | KeyCode::Char('k') => self.screen.scroll(-1),
            KeyCode::Down | KeyCode::Char('j') => self.screen.scroll(1),
            KeyCode::PageUp => self.screen.scroll(-PAGE),
            KeyCode::PageDown => self.screen.scroll(PAGE),
            KeyCode::Home => self.screen.scroll(isize::MIN),
            KeyCode::End => self.screen.scroll(isize::MAX),
            KeyCode::Char('w') => self.save(),
            KeyCode::Char('m') => {
                self.screen.mode = match self.screen.mode {
                    Mode::Wall => Mode::Cpu,
                    Mode::Cpu | Mode::OnCpu | Mode::Queued => Mode::Blocked,
                    Mode::Blocked => Mode::Wall,
                };
                self.fill_board();
            }
            _ => {}
        }
        true
    }

    fn toggle_pause(&mut self) {
        self.screen.is_paused ^= true;
        self.session.channel.order(Order::TogglePause);
    }

    fn refresh(&mut self) -> Result<()> {
        let so_far = (!self.screen.is_paused)
            .then(self.session.capture_so_far())
            .flatten();
        let Some(segment) = so_far else {
            return Ok(());
        };
        // A reader remembers every stack and process, so it is begun afresh whenever the part
        // since the last restatement fills the window.
        let (start, restated_at) = segment.restated;
        let is_outdated = |read_from: u64| {
            let is_other_file = start == Position::default();
            read_from != restated_at
                && (is_other_file || clock::now() - restated_at > WINDOW.as_nanos() as u64)
        };
        match &mut self.named {
            Some((named, read_from)) if !is_outdated(*read_from) => {
                named.catch_up(&segment, &mut self.symbolizer)?
            }
            outdated => {
                *outdated = None;
                let named =
                    Named::segment_from(start, &segment, &mut self.symbolizer, &mut |_| ())?;
                *outdated = Some((named, restated_at));
            }
        }
        self.fill_board();
        Ok(())
    }

    fn fill_board(&mut self) {
        if let Some((named, _)) = &mut self.named {
            self.screen.board = named
                .reader
                .with_recording(|it| Board::new(it, self.screen.mode, self.frames));
        }
    }

    fn save(&mut self) {
        let so_far = self.session.capture_so_far()().context("nothing has been recorded yet");
        let saved = so_far.and_then(|segment| self.write_files(segment));
        self.screen.message = saved.unwrap_or_else(|error| format!("{error:#}"));
    }

    fn write_files(&mut self, mut segment: Segment) -> Result<String> {
        let now = clock::unix_now();
        let [picture, capture] =
            ["top.svg", "top.sampler"].map(|name| stamped(Path::new(name), now, Duration::MAX));
        let (picture, capture) = (Destination::File(picture), Destination::File(capture));
        // The recorder goes on writing its own file.
        let copy = files::scratch()?;
        files::copy_whole(&segment.file, &mut &copy)?;
        segment.file = copy.into();
        let mut named = Named::segment(&segment, &mut self.symbolizer, &mut |_| ())?;
        named.reader.complete(segment.file.clone())?;
        capture.write_private(|out| files::copy_whole(&segment.file, out))?;
        let view = View {
            mode: self.screen.mode,
            frames: Some(self.frames),
            ..View::default()
        };
        let inputs = [Input::Recording(named.reader.into_recording())];
        let format = Format::named("svg").context("there is no SVG format")?;
        picture
            .write(|out| format.write(&Profile::build(&inputs, &format.view(&view)), false, out))?;
        Ok(format!("Wrote {picture} and {capture}"))
    }
}
