//! The lifecycle against scripted and random orders of events.

use proptest::prelude::*;

use super::event::Event::{self, *};
use super::lifecycle::{Actions, Edit, Facts, Limit, State};
use super::transfers::Shortfall;
use crate::arch;
use crate::model::record::DisturbanceKind;
use crate::sys::ptrace::Release::{self, *};
use crate::testing::for_all;

const HANDLED: i32 = libc::SIGUSR1;
const IGNORED: i32 = libc::SIGCHLD;
const EINTR: i64 = -libc::EINTR as i64;
const SHORT: i64 = 65536;
const TIMED_OUT: i64 = -libc::EAGAIN as i64;

/// Where the thread is at a stop.
#[derive(Clone, Copy, Debug, PartialEq)]
enum At {
    UserCode,
    Entry,
    Exit(i64),
}

struct Scripted {
    call: arch::Call,
    limit: Limit,
    now: u64,
    at: At,
    shortfall: Option<Shortfall>,
    has_seccomp: bool,
}

impl Facts for Scripted {
    fn now(&mut self) -> u64 {
        self.now
    }
    fn call(&mut self) -> Option<(arch::Call, bool)> {
        let result = match self.at {
            At::Exit(result) => result,
            _ => self.call.result,
        };
        let call = arch::Call {
            result,
            ..self.call
        };
        Some((call, self.at == At::Entry))
    }
    fn interrupted_call(&mut self) -> Option<arch::Call> {
        (self.at == At::Exit(EINTR)).then_some(self.call)
    }
    fn short_transfer(&mut self) -> Option<(arch::Call, Shortfall)> {
        Some(self.call).zip(self.shortfall.filter(|_| self.at == At::Exit(SHORT)))
    }
    fn restarting_call(&mut self) -> Option<arch::Call> {
        None
    }
    fn is_ignored(&mut self, signal: i32) -> bool {
        signal == IGNORED
    }
    fn has_handler(&mut self, signal: i32) -> bool {
        signal == HANDLED
    }
    fn limit(&mut self, _: &arch::Call) -> Limit {
        self.limit
    }
    fn may_skip_calls(&mut self) -> bool {
        !self.has_seccomp
    }
}

fn thread_in(number: i64, limit: Limit) -> Scripted {
    let call = arch::Call {
        number,
        result: EINTR,
        ..Default::default()
    };
    Scripted {
        call,
        limit,
        now: 0,
        at: At::UserCode,
        shortfall: None,
        has_seccomp: false,
    }
}

fn guarded(guards: bool) -> State {
    let mut state = State::default();
    state.guards = guards;
    state
}

/// The time, the event, where the thread is; then the edit and the release expected.
type Step = (u64, Event, At, Option<Edit>, Release);

fn check(state: &mut State, thread: &mut Scripted, steps: &[Step]) {
    for &(now, event, at, edit, release) in steps {
        (thread.now, thread.at) = (now, at);
        let actions = state.on(event, thread);
        let done = (actions.edit, actions.release);
        assert_eq!(done, (edit, release), "{event:?} at {now}");
    }
}

/// How a thread goes on after an EINTR that it is meant to see.
fn after_genuine(signal: i32) -> Release {
    match arch::REMEMBERS_CALL {
        true => Continue(signal),
        false => ToCall(signal),
    }
}

#[test]
#[rustfmt::skip]
fn a_timeout_fires_once_its_first_deadline_is_due() {
    let (mut state, mut thread) = (State::default(), thread_in(libc::SYS_read, Limit::After(100, TIMED_OUT)));
    let (restart, expire) = (Some(Edit::Restart(thread.call)), Some(Edit::Finish(thread.call, TIMED_OUT)));
    check(&mut state, &mut thread, &[
        (10, Trap,            At::Exit(EINTR), restart, ToCall(0)),
        (11, Call,            At::Entry,       None,    ToCall(0)),
        (60, Call,            At::Exit(EINTR), None,    ToCall(0)),
        (61, Trap,            At::Exit(EINTR), restart, ToCall(0)),
        (62, Signal(IGNORED), At::UserCode,    None,    ToCall(IGNORED)),
        (63, Call,            At::Entry,       None,    ToCall(0)),
    ]);
    assert_eq!(state.deadline(), Some(110));
    check(&mut state, &mut thread, &[
        (110, Call, At::Exit(EINTR), None,   ToCall(0)),
        (111, Trap, At::Exit(EINTR), expire, Continue(0)),
    ]);
    assert_eq!(state, State::default());
}

#[test]
#[rustfmt::skip]
fn a_handler_or_a_group_stop_takes_a_restart_back() {
    for (event, release) in [(Signal(HANDLED), after_genuine(HANDLED)), (GroupStop(libc::SIGSTOP), Listen)] {
        let mut thread = thread_in(libc::SYS_epoll_pwait, Limit::Forever);
        let (restart, fail) = (Some(Edit::Restart(thread.call)), Some(Edit::Finish(thread.call, EINTR)));
        check(&mut State::default(), &mut thread, &[
            (0, Trap,  At::Exit(EINTR), restart, ToCall(0)),
            (1, event, At::UserCode,    fail,    release),
        ]);
    }
}

#[test]
#[rustfmt::skip]
fn a_restarted_connect_times_out_as_a_first_one_would() {
    let mut thread = thread_in(libc::SYS_connect, Limit::Forever);
    let (call, already) = (thread.call, At::Exit(-libc::EALREADY as i64));
    check(&mut State::default(), &mut thread, &[
        (0, Trap, At::Exit(EINTR), Some(Edit::Restart(call)),                            ToCall(0)),
        (1, Call, At::Entry,       None,                                                 ToCall(0)),
        (2, Call, already,         Some(Edit::Finish(call, -libc::EINPROGRESS as i64)), Continue(0)),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_timeout_that_cannot_be_read_is_renewed_only_once() {
    let mut thread = thread_in(libc::SYS_recvfrom, Limit::Unknown);
    let call = thread.call;
    check(&mut State::default(), &mut thread, &[
        (0, Signal(IGNORED), At::Exit(EINTR), Some(Edit::Restart(call)), ToCall(IGNORED)),
        (1, Call,            At::Entry,       None,                      ToCall(0)),
        (2, Call,            At::Exit(EINTR), None,                      ToCall(0)),
        (3, Trap,            At::Exit(EINTR), Some(Edit::Concede(call)), after_genuine(0)),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_guarded_transfer_that_raced_with_an_interrupt_starts_over() {
    let (mut state, mut thread) = (guarded(true), thread_in(libc::SYS_write, Limit::Forever));
    let skip = Some(Edit::Skip(thread.call));
    state.is_interrupted = true;
    check(&mut state, &mut thread, &[
        (0, Call, At::Entry,   skip, ToCall(0)),
        (1, Call, At::Exit(1), None, ToCall(0)),
        (2, Call, At::Entry,   None, ToCall(0)),
    ]);
    assert!(state.is_inside_call());
}

#[test]
#[rustfmt::skip]
fn under_seccomp_it_is_made_to_fail_and_then_made_again() {
    let (mut state, mut thread) = (State::default(), thread_in(libc::SYS_write, Limit::Forever));
    let (spoil, repeat) = (Some(Edit::Spoil(thread.call, 1)), Some(Edit::Repeat(thread.call, 0)));
    (state.is_interrupted, thread.has_seccomp) = (true, true);
    check(&mut state, &mut thread, &[
        (0, Call, At::Entry,                      spoil,  ToCall(0)),
        (1, Call, At::Exit(-libc::EFAULT as i64), repeat, Continue(0)),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_wait_at_whose_entry_the_guard_is_lifted_is_followed_to_its_end() {
    let (mut state, mut thread) = (State::default(), thread_in(libc::SYS_epoll_pwait, Limit::Forever));
    let restart = Some(Edit::Restart(thread.call));
    check(&mut state, &mut thread, &[
        (0, Call, At::Entry,       None,    ToCall(0)),
        (1, Call, At::Exit(EINTR), None,    Continue(0)),
        (2, Trap, At::Exit(EINTR), restart, ToCall(0)),
        (3, Call, At::Entry,       None,    ToCall(0)),
        (4, Call, At::Exit(0),     None,    Continue(0)),
    ]);
    thread.call.number = libc::SYS_getpid;
    check(&mut state, &mut thread, &[(5, Call, At::Entry, None, Continue(0))]);
}

#[test]
#[rustfmt::skip]
fn a_file_call_is_restarted_only_if_tracing_made_it_fail() {
    let (mut state, mut thread) = (guarded(true), thread_in(libc::SYS_statx, Limit::Forever));
    let restart = Some(Edit::Restart(thread.call));
    thread.has_seccomp = true;
    for is_ours in [false, true] {
        state.is_interrupted = is_ours;
        check(&mut state, &mut thread, &[
            (0, Call, At::Entry,       None, ToCall(0)),
            (1, Call, At::Exit(EINTR), None, ToCall(0)),
        ]);
        assert_eq!(state.is_interrupted, is_ours);
    }
    check(&mut state, &mut thread, &[(2, Trap, At::Exit(EINTR), restart, ToCall(0))]);
}

#[test]
#[rustfmt::skip]
fn a_read_that_only_fills_a_buffer_is_repeated_and_followed_to_its_end() {
    let (mut state, mut thread) = (State::default(), thread_in(libc::SYS_read, Limit::Forever));
    let repeat = Some(Edit::Repeat(thread.call, 7));
    (state.is_interrupted, thread.shortfall) = (true, Some(Shortfall::Repeatable(7)));
    check(&mut state, &mut thread, &[
        (0, Trap,            At::Exit(SHORT),     repeat, ToCall(0)),
        (1, Call,            At::Entry,           None,   ToCall(0)),
        (2, Call,            At::Exit(SHORT),     None,   Continue(0)),
        (3, Signal(IGNORED), At::Exit(SHORT),     repeat, ToCall(IGNORED)),
        (4, Call,            At::Entry,           None,   ToCall(0)),
        (5, Call,            At::Exit(2 * SHORT), None,   Continue(0)),
    ]);
}

#[test]
#[rustfmt::skip]
fn what_cannot_be_undone_is_reported_once_and_only_if_tracing_did_it() {
    use DisturbanceKind::*;
    let (write, close) = ((libc::SYS_write, SHORT), (libc::SYS_close, EINTR));
    for ((number, result), events, expected) in [
        (write, &[Trap, Signal(IGNORED)][..],                       vec![CutByStop]),
        (write, &[Signal(IGNORED)],                                 vec![CutByIgnoredSignal]),
        (write, &[Signal(HANDLED)],                                 vec![]),
        (write, &[Signal(libc::SIGTERM)],                           vec![]),
        (write, &[GroupStop(libc::SIGTSTP), Trap, Signal(IGNORED)], vec![]),
        (close, &[Trap],                                            vec![Failed]),
        (close, &[Signal(HANDLED)],                                 vec![]),
    ] {
        let (mut state, mut thread) = (State::default(), thread_in(number, Limit::Forever));
        (thread.at, thread.shortfall) = (At::Exit(result), Some(Shortfall::Final));
        state.is_interrupted = true;
        let actions = events.iter().map(|&event| state.on(event, &mut thread));
        let reported = actions.inspect(|it| assert_eq!(it.edit, None)).filter_map(|it| it.disturbance);
        assert_eq!(Vec::from_iter(reported.map(|it| it.0)), expected, "{events:?}");
    }
}

#[test]
fn a_stop_is_not_blamed_for_a_transfer_that_had_returned_before_it() {
    let by_signal = Some(DisturbanceKind::CutByIgnoredSignal);
    for (signal, expected) in [(libc::SIGTERM, None), (IGNORED, by_signal)] {
        let (mut state, mut thread) = (guarded(true), thread_in(libc::SYS_write, Limit::Forever));
        thread.shortfall = Some(Shortfall::Final);
        for at in [At::Entry, At::Exit(SHORT)] {
            thread.at = at;
            state.on(Call, &mut thread);
        }
        state.is_interrupted = true;
        let reported =
            [Trap, Signal(signal)].map(|it| Some(state.on(it, &mut thread).disturbance?.0));
        assert_eq!(reported, [None, expected]);
    }
}

#[test]
fn in_any_order_each_stop_has_one_release_and_no_timeout_is_early() {
    use prop::sample::select;
    let events = [Trap, Call, Call, Fork, Exec, GroupStop(libc::SIGTSTP)];
    let events = [&events[..], &[Signal(HANDLED), Signal(IGNORED), Signal(40)]].concat();
    let places = vec![At::UserCode, At::Entry, At::Exit(0), At::Exit(EINTR)];
    let step = (select(events), select(places), 0..40u64, any::<bool>());
    let runs = (any::<bool>(), prop::collection::vec(step, 0..60));
    for_all(runs, |(guards, steps)| {
        let mut state = guarded(guards);
        let mut thread = thread_in(libc::SYS_read, Limit::After(100, TIMED_OUT));
        let mut first_restart = None;
        for (event, at, delay, interrupted) in steps {
            (thread.now, thread.at) = (thread.now + delay, at);
            state.is_interrupted |= interrupted;
            let Actions { edit, release, .. } = state.on(event, &mut thread);
            let signal = if let Signal(signal) = event {
                signal
            } else {
                0
            };
            match event {
                GroupStop(_) => assert_eq!(release, Listen),
                _ if guards => assert_eq!(release, ToCall(signal)),
                _ => assert!([Continue(signal), ToCall(signal)].contains(&release)),
            }
            match edit {
                Some(Edit::Restart(_)) => {
                    assert_ne!(event, Signal(HANDLED));
                    first_restart.get_or_insert(thread.now);
                }
                Some(Edit::Finish(_, TIMED_OUT)) => {
                    assert!(thread.now >= first_restart.take().unwrap() + 100);
                }
                _ => {}
            }
        }
    });
}
