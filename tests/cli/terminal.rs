//! The sampler under an interactive shell, in a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::Pid;

use crate::lab::{Lab, Running, status_field, wait_until};

struct Terminal {
    keyboard: File,
    display: Arc<Mutex<vt100::Parser>>,
    _shell: Running,
}

impl Terminal {
    fn open(lab: &Lab) -> Self {
        let size = Winsize {
            ws_row: 40,
            ws_col: 120,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        let pty = openpty(&size, None).unwrap();
        let side = || pty.slave.try_clone().unwrap();
        let line = "setsid --ctty bash --norc --noediting -i";
        let mut shell = lab.command(&Vec::from_iter(line.split(' ')));
        shell
            .env("TERM", "xterm")
            .env("PS1", "$ ")
            .env("HISTFILE", "/dev/null");
        let shell = Running(
            shell
                .stdin(side())
                .stdout(side())
                .stderr(side())
                .spawn()
                .unwrap(),
        );
        let [rows, columns] = [size.ws_row, size.ws_col].map(|it| it.try_into().unwrap());
        let display = Arc::new(Mutex::new(vt100::Parser::new(rows, columns, 0)));
        let (keyboard, shown) = (File::from(pty.master), display.clone());
        let (mut output, mut bytes) = (keyboard.try_clone().unwrap(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                shown.lock().unwrap().process(&bytes[..length]);
            }
        });
        Self {
            keyboard,
            display,
            _shell: shell,
        }
    }

    fn screen(&self) -> vt100::Screen {
        self.display.lock().unwrap().screen().clone()
    }

    /// Types, waits until the screen shows the text, and returns the rest of that line.
    #[track_caller]
    fn enter(&mut self, keys: &str, expected: &str) -> String {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        wait_until(expected, || self.screen().contents().contains(expected));
        let contents = self.screen().contents();
        contents
            .split(expected)
            .nth(1)
            .unwrap()
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        println!("{}", self.screen().contents());
    }
}

#[test]
fn input_ctrl_z_fg_and_ctrl_c_work_as_without_the_sampler() {
    for options in ["-r 1000", "-d 0.1"] {
        let lab = Lab::new();
        let (counter, mut terminal) = (lab.build("harm/counts_signals", &[]), Terminal::open(&lab));
        let pid = terminal
            .enter(&format!("$SAMPLER run {options} -- {counter}\n"), "pid ")
            .parse()
            .unwrap();
        if options == "-d 0.1" {
            // Otherwise the summary could land in the middle of the command's answer.
            terminal.enter("", "flamegraph.svg");
        }
        terminal.enter("hello\n", "HELLO");
        terminal.enter("\x1a", "Stopped");
        assert!("tT".contains(&status_field(pid, "State")));
        terminal.enter("fg; echo status $?.\n", "echo status");
        terminal.enter("again\n", "AGAIN");
        terminal.enter("\x03", "signals: 1");
        terminal.enter("", "status 5.");
        // On a busy machine 0.1 s can be over before `main` begins.
        let expected = if options == "-d 0.1" {
            "</svg>"
        } else {
            "<title>main "
        };
        assert!(lab.read("flamegraph.svg").contains(expected));
    }
}

#[test]
fn a_command_that_suspends_itself_gives_the_shell_back() {
    let lab = Lab::new();
    let mut terminal = Terminal::open(&lab);
    terminal.enter(
        "$SAMPLER run -- sh -c 'kill -TSTP $$; echo $((6 * 7))!'\n",
        "Stopped",
    );
    terminal.enter("fg\n", "42!");
}

#[test]
fn ctrl_c_reaches_a_command_that_makes_its_own_group() {
    let lab = Lab::new();
    let mut terminal = Terminal::open(&lab);
    terminal.enter(
        "$SAMPLER run -- timeout 500 sh -c 'echo $((6 * 7))!; exec sleep 400'\n",
        "42!",
    );
    terminal.enter("\x03", "Wrote flamegraph");
}

#[test]
fn attach_shows_progress_and_takes_it_away() {
    let lab = Lab::new();
    let (mut target, mut terminal) = (lab.start(&["sleep", "1000"]), Terminal::open(&lab));
    terminal.enter(
        &format!("$SAMPLER attach -p {}\n", target.pid()),
        "Sampling: 1 s, 1 thread",
    );
    terminal.enter("\x03", "Wrote flamegraph");
    assert!(!terminal.screen().contents().contains("Sampling"));
    target.assert_untouched();
}

#[test]
fn top_shows_functions_and_threads_and_obeys_its_keys() {
    let lab = Lab::new();
    let mut target = lab.start_ready(&[&lab.build("cost/crowd", &[]), "3", "0", "600"]);
    let mut terminal = Terminal::open(&lab);
    terminal.enter(
        &format!("$SAMPLER top -p {}; echo status $?.\n", target.pid()),
        "parked",
    );
    terminal.enter("", "4 threads: crowd");
    terminal.enter("", "blocked   pause");
    terminal.enter("s", "TOTAL▼");
    terminal.enter("m", "CPU time");
    wait_until("waits are left out", || {
        !terminal.screen().contents().contains("parked")
    });
    terminal.enter("p", "PAUSED");
    terminal.enter("w", ".sampler");
    terminal.enter("q", "status 0.");
    let capture = lab
        .files()
        .into_iter()
        .find(|name| name.ends_with(".sampler"))
        .unwrap();
    let report = lab.sampler(&format!("report {capture} -q -o -")).ok();
    assert!(
        report.stdout.contains(";parked;") && report.stderr.is_empty(),
        "{}",
        report.stderr
    );
    target.assert_untouched();
}

#[test]
fn top_scrolls_and_says_who_is_waited_for() {
    let lab = Lab::new();
    let crowd = lab.build("cost/crowd", &[]);
    let target = lab.start_ready(&["sh", "-c", &format!("{crowd} 60 0 600 | cat")]);
    let mut terminal = Terminal::open(&lab);
    terminal.enter(&format!("$SAMPLER top -p {}\n", target.pid()), "63 threads");
    terminal.enter("", "child ");
    terminal.enter("\t\x1b[F", "blocked");
    wait_until("only the last thread is shown", || {
        terminal.screen().contents().matches("blocked").count() == 1
    });
    terminal.enter("\x1b[H", "child ");
}

#[test]
fn top_restores_the_terminal_however_it_ends() {
    let lab = Lab::new();
    for ending in ["key", "signal", "target"] {
        let (target, mut terminal) = (lab.start(&["sleep", "1000"]), Terminal::open(&lab));
        terminal.enter(
            &format!("$SAMPLER top -p {}; echo status $?.; cat\n", target.pid()),
            "FUNCTION",
        );
        let tracer = status_field(target.pid(), "TracerPid").parse().unwrap();
        match ending {
            "key" => terminal.keyboard.write_all(b"\x03").unwrap(),
            "signal" => kill(Pid::from_raw(tracer), Signal::SIGTERM).unwrap(),
            _ => target.signal(Signal::SIGKILL),
        }
        terminal.enter("", "status 0.");
        let modes = tcgetattr(&terminal.keyboard).unwrap().local_flags;
        assert!(modes.contains(LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG));
        assert!(!terminal.screen().alternate_screen() && !terminal.screen().hide_cursor());
    }
    lab.sampler("top -p 1").exits(2).says("needs a terminal");
}
