//! Finds the thread that ends a wait on a futex which records no owner.
//!
//! The waker's call is seen if that thread is guarded. Otherwise there is this much: a private futex
//! that didn't time out was woken by a thread of its process, which must have run at that time. If
//! only one did, it was that one. That time can be well before the waiter is seen to have run: it may
//! have waited for a CPU, and so may each thread in a chain of wakes.

use std::collections::VecDeque;

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::model::observation::Woken;
use crate::model::{Pid, Tick};
use crate::sys::clock::{self, SECOND};
use crate::sys::futex::FutexCall;
use crate::sys::memory::Remote;
use crate::sys::proc::{KernelEntry, RunCount, Task};

/// What a lock's word holds while it has waiters, in Rust, glibc and others.
const CONTENDED: u32 = 2;
/// A woken thread may wait so many ticks for a CPU before it is seen to have run.
const SIGHTING_TICKS: Tick = 5;
/// A wake that may be older than so many ticks is not inferred.
const REMEMBERED_TICKS: Tick = 12;
/// The threads that might wake a word are watched so often, unless one is seen to three times.
const MOST_WATCHES: u8 = 8;
const MOST_WATCHED: usize = 8;
const MOST_WORDS: usize = 1 << 14;

/// A futex. A shared one has no process, and is taken to have one address in all of them.
type Word = (Option<Pid>, u64);

#[derive(Default)]
pub struct Wakes {
    period_ns: u64,
    /// The latest tick whose looks are all done.
    settled: Tick,
    waits: FxHashMap<Pid, FutexWait>,
    sightings: FxHashMap<Word, (Pid, Tick)>,
    /// Each is explained a tick later, when all who ran at its time are known.
    ended: Vec<EndedWait>,
    runs: VecDeque<Run>,
    histories: FxHashMap<Word, History>,
    /// The last tick at which not all the runs of a process were seen.
    unseen: FxHashMap<Pid, Tick>,
    /// Processes of which that can't be told yet.
    unsurveyed: FxHashSet<Pid>,
    /// Threads whose calls would tell who wakes a word.
    pub suspects: IndexSet<Pid>,
}

#[derive(Clone, Copy)]
struct FutexWait {
    task: Task,
    word: Word,
    since: Tick,
    /// The earliest time at which it can time out.
    deadline: u64,
    is_for_lock: bool,
    /// It stays while the wait lasts.
    count: RunCount,
}

struct EndedWait {
    wait: FutexWait,
    tick: Tick,
    /// The waker was seen to have run at this tick or a later one.
    earliest: Tick,
    seen_waker: Option<Pid>,
    /// Of a lock: the last waiter to have taken it.
    taker: Option<Pid>,
}

struct Run {
    task: Task,
    tick: Tick,
    kind: RunKind,
}

#[derive(Clone, Copy, PartialEq)]
enum RunKind {
    /// No thread of its process made it run.
    Independent,
    /// It is at most a link in a chain of wakes.
    Woken,
    Exit,
}

/// One process's runs, the latest first.
#[derive(Default)]
struct Runs<'a> {
    woken: Vec<&'a Run>,
    others: Vec<&'a Run>,
}

impl<'a> Runs<'a> {
    /// Those that can have begun the chain which ended a wait, and the earliest tick of one.
    fn origins(&self, ended: &EndedWait) -> (Vec<&'a Run>, Tick) {
        let is_other = |run: &&Run| run.task.tid != ended.wait.task.tid;
        let woken = self.woken.iter().copied();
        let is_chain = (woken.take_while(|run| run.tick >= ended.earliest)).any(|it| is_other(&it));
        let earliest = (ended.earliest).saturating_sub(if is_chain { SIGHTING_TICKS } else { 0 });
        let recent = (self.others.iter().copied()).take_while(|run| run.tick >= earliest);
        // The waiter may have woken the one that woke it.
        let origins = recent.filter(|run| is_chain || is_other(run));
        (origins.take(4 * MOST_WATCHED).collect(), earliest)
    }
}

#[derive(Default)]
struct History {
    watches: u8,
    /// The last waiter to have taken the lock, and when.
    taker: Option<(Pid, Tick)>,
}

fn word_of(pid: Pid, call: FutexCall) -> Word {
    (call.is_private().then_some(pid), call.word)
}

impl Wakes {
    pub fn new(period_ns: u64) -> Self {
        Self {
            period_ns,
            ..Self::default()
        }
    }

    /// A guarded thread is entering `futex`.
    pub fn note_call(&mut self, task: Task, call: FutexCall, tick: Tick) {
        use libc::*;
        let wakes = matches!(
            call.command(),
            FUTEX_WAKE | FUTEX_WAKE_BITSET | FUTEX_WAKE_OP | FUTEX_REQUEUE | FUTEX_CMP_REQUEUE
        );
        if wakes && self.sightings.len() < MOST_WORDS {
            let word = word_of(task.pid, call);
            let first = self.sightings.entry(word).or_insert((task.tid, tick));
            if first.1 != tick {
                *first = (task.tid, tick);
            }
        }
    }

    /// A thread has run, and is now blocked at `entry` or still running. `began_after` is the last
    /// time at which it was seen elsewhere.
    pub fn note_look(
        &mut self,
        task: Task,
        blocked: Option<(&KernelEntry, Remote)>,
        count: RunCount,
        (tick, began_after): (Tick, u64),
    ) {
        let wait = blocked.and_then(|(entry, remote)| {
            let call = FutexCall::of(entry.call)?;
            Some(FutexWait {
                task,
                word: word_of(task.pid, call),
                since: tick,
                deadline: deadline(call, remote, began_after),
                is_for_lock: call.expected == CONTENDED,
                count,
            })
        });
        let before = self.waits.get(&task.tid).copied();
        if wait.is_some() && before.is_some_and(|old| old.count.switches == count.switches) {
            return;
        }
        let is_woken = before.is_some_and(|before| {
            let queued_ns = count.queued_ns.saturating_sub(before.count.queued_ns);
            self.end(before, tick, queued_ns, wait.map(|it| it.word))
        });
        match wait {
            Some(wait) => self.waits.insert(task.tid, wait),
            None => self.waits.remove(&task.tid),
        };
        // One that is new came too late.
        if began_after != 0 {
            let kind = if is_woken {
                RunKind::Woken
            } else {
                RunKind::Independent
            };
            self.runs.push_back(Run { task, tick, kind });
        }
    }

    /// A thread that was running has run on.
    pub fn note_run(&mut self, task: Task, tick: Tick) {
        let kind = RunKind::Independent;
        self.runs.push_back(Run { task, tick, kind });
    }

    /// Some threads of a process may have run without being looked at.
    pub fn note_unseen(&mut self, pid: Pid, tick: Tick) {
        self.unseen.insert(pid, tick);
    }

    pub fn set_unsurveyed(&mut self, pid: Pid, is_unsurveyed: bool) {
        match is_unsurveyed {
            true => self.unsurveyed.insert(pid),
            false => self.unsurveyed.remove(&pid),
        };
    }

    /// Whether a wait has just been ended by a thread that has yet to be found.
    pub fn is_seeking_waker(&self) -> bool {
        self.ended.iter().any(|it| it.seen_waker.is_none())
    }

    /// A stop of ours has given a waiting thread a turn.
    pub fn note_stop(&mut self, tid: Pid, count: RunCount) {
        (self.waits.get_mut(&tid).into_iter()).for_each(|wait| wait.count = count);
    }

    pub fn note_exit(&mut self, task: Task, tick: Tick) {
        // The end of its process may be what woke it.
        let is_killed = |it: &EndedWait| it.wait.task.tid == task.tid && it.seen_waker.is_none();
        self.ended
            .retain(|it| !is_killed(it) || task.tid == task.pid);
        match self.waits.remove(&task.tid) {
            None => {
                let kind = RunKind::Exit;
                self.runs.push_back(Run { task, tick, kind });
            }
            Some(wait) if task.tid == task.pid => drop(self.end(wait, tick, 0, None)),
            Some(wait) => drop(self.end(
                FutexWait {
                    deadline: 0,
                    ..wait
                },
                tick,
                0,
                None,
            )),
        }
    }

    /// Returns whether somebody woke the thread.
    fn end(
        &mut self,
        wait: FutexWait,
        tick: Tick,
        queued_ns: u64,
        next_word: Option<Word>,
    ) -> bool {
        let sighting = self.sightings.get(&wait.word);
        let is_early = clock::now() < wait.deadline;
        // An older call may have woken another, while this wait timed out.
        let earliest = if is_early { 0 } else { tick.saturating_sub(1) }.max(wait.since + 1);
        let sighting = sighting.filter(|(tid, seen)| *tid != wait.task.tid && *seen >= earliest);
        let seen_waker = sighting.map(|it| it.0);
        let mut taker = None;
        if wait.is_for_lock {
            let history = self.histories.entry(wait.word).or_default();
            let may_hold = |&(tid, since): &(Pid, Tick)| {
                tid != wait.task.tid && since.saturating_add(REMEMBERED_TICKS) >= wait.since
            };
            taker = history.taker.filter(may_hold).map(|it| it.0);
            if next_word != Some(wait.word) {
                history.taker = Some((wait.task.tid, tick));
            }
        }
        let is_woken = seen_waker.is_some() || is_early;
        let queued_ticks = Tick::try_from(queued_ns.div_ceil(self.period_ns.max(1)));
        self.ended.extend(
            is_woken.then_some(EndedWait {
                wait,
                tick,
                earliest: (self.settled.saturating_add(1))
                    .saturating_sub(queued_ticks.unwrap_or(Tick::MAX).max(1)),
                seen_waker,
                taker,
            }),
        );
        is_woken
    }

    /// Explains the waits that ended before this tick.
    pub fn settle(&mut self, tick: Tick) -> Vec<Woken> {
        let ended = Vec::from_iter(self.ended.extract_if(.., |ended| ended.tick < tick));
        let mut runs = FxHashMap::<Pid, Runs>::default();
        for run in self.runs.iter().rev().filter(|_| !ended.is_empty()) {
            let runs = runs.entry(run.task.pid).or_default();
            match run.kind {
                RunKind::Woken => runs.woken.push(run),
                _ => runs.others.push(run),
            }
        }
        let oldest = self.settled.saturating_sub(REMEMBERED_TICKS);
        let woken = Vec::from_iter(ended.into_iter().map(|ended| {
            let FutexWait {
                task, word, since, ..
            } = ended.wait;
            let (origins, earliest) = runs.entry(task.pid).or_default().origins(&ended);
            // The two words of a condition variable are neighbours.
            let history = self.histories.entry((word.0, word.1 & !7)).or_default();
            if ended.seen_waker.is_some() {
                history.watches = history.watches.saturating_add(MOST_WATCHES / 3 + 1);
            } else if history.watches < MOST_WATCHES {
                history.watches += 1;
                let tids = origins.iter().map(|run| run.task.tid).chain(ended.taker);
                let tids = tids.filter(|&tid| tid != task.tid);
                self.suspects
                    .extend(IndexSet::<Pid>::from_iter(tids).iter().take(MOST_WATCHED));
            }
            let are_all_seen = self.unseen.get(&task.pid).is_none_or(|&it| it < earliest)
                && !self.unsurveyed.contains(&task.pid);
            let only = word.0.and(only_waker(&origins)).filter(|_| are_all_seen);
            let inferred = ended
                .taker
                .or(only.filter(|&tid| tid != task.tid && earliest >= oldest));
            Woken {
                waiter: task.tid,
                ticks: since..ended.tick,
                waker: ended.seen_waker.or(inferred),
                is_seen: ended.seen_waker.is_some(),
            }
        }));
        self.settled = tick;
        let oldest = tick.saturating_sub(REMEMBERED_TICKS);
        while self.runs.pop_front_if(|run| run.tick < oldest).is_some() {}
        self.unseen.retain(|_, &mut tick| tick >= oldest);
        (self.sightings).retain(|_, (_, seen)| seen.saturating_add(SIGHTING_TICKS) > tick);
        if self.histories.len() > MOST_WORDS {
            self.histories.clear();
        }
        woken
    }
}

/// The one thread that ran, or else the one that ended: a last act is often to hand over a result.
fn only_waker(runs: &[&Run]) -> Option<Pid> {
    let only = |is_wanted: fn(&Run) -> bool| {
        let mut tids = runs
            .iter()
            .filter(|run| is_wanted(run))
            .map(|run| run.task.tid);
        tids.next().filter(|first| tids.all(|tid| tid == *first))
    };
    let are_all_known = runs.len() < 4 * MOST_WATCHED;
    (only(|_| true).or_else(|| only(|run| run.kind == RunKind::Exit))).filter(|_| are_all_known)
}

fn deadline(call: FutexCall, remote: Remote, began_after: u64) -> u64 {
    if call.timeout == 0 {
        return u64::MAX;
    }
    let [seconds, ns] = remote.words(call.timeout).unwrap_or_default();
    let time = seconds.saturating_mul(SECOND).saturating_add(ns);
    match (call.command(), call.uses_real_time()) {
        (libc::FUTEX_WAIT, _) => began_after.saturating_add(time),
        (_, false) => time,
        _ => (time.saturating_add(clock::now())).saturating_sub(clock::unix_now()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRIVATE: u64 = libc::FUTEX_PRIVATE_FLAG as u64;

    /// Each step is a tick. `1w` has thread 1 wait, `1l` on a lock, `1t` with a timeout that has
    /// passed; `1r` has it run, `1q` after three ticks of waiting for a CPU, `1k` wake the word, `1u` go
    /// without a look, and `1x` exit.
    fn wakers(steps: &str) -> Vec<(Pid, Option<Pid>, bool)> {
        let (mut wakes, mut woken, no_time) = (Wakes::new(10), Vec::new(), [0u64; 2]);
        for (step, tick) in steps.split('|').zip(0..) {
            for action in step.split_whitespace().map(str::as_bytes) {
                let task = Task {
                    pid: 1,
                    tid: Pid::from(action[0] - b'0'),
                };
                let entry = |expected, timeout| KernelEntry {
                    call: Some((libc::SYS_futex, [64, PRIVATE, expected, timeout, 0, 0])),
                    sp: 0,
                    pc: 0,
                };
                let entry = match action[1] {
                    b'w' => Some(entry(0, 0)),
                    b'l' => Some(entry(2, 0)),
                    b't' => Some(entry(0, no_time.as_ptr() as u64)),
                    _ => None,
                };
                let blocked = entry.as_ref().map(|it| (it, Remote::of(Task::own().pid)));
                let count = RunCount {
                    run_ns: 0,
                    queued_ns: if action[1] == b'q' { 30 } else { 0 },
                    switches: tick.into(),
                };
                match action[1] {
                    b'k' => {
                        wakes.note_call(task, FutexCall::new([64, PRIVATE | 1, 0, 0, 0, 0]), tick)
                    }
                    b'u' => wakes.note_unseen(task.pid, tick),
                    b'x' => wakes.note_exit(task, tick),
                    _ => wakes.note_look(task, blocked, count, (tick, 1)),
                }
            }
            woken.extend(wakes.settle(tick));
        }
        woken.extend(wakes.settle(Tick::MAX));
        Vec::from_iter(woken.iter().map(|it| (it.waiter, it.waker, it.is_seen)))
    }

    #[test]
    #[rustfmt::skip]
    fn a_waker_is_seen_or_inferred_and_never_guessed() {
        for (what, steps, expected) in [
            ("a call that is seen",        "1w|||2r 3r 2k 1w",           vec![(1, Some(2), true)]),
            ("the only one that ran",      "1w|||2r 1r",                 vec![(1, Some(2), false)]),
            ("a bystander",                "1w|||2r 3r 1r",              vec![(1, None, false)]),
            ("one that ran a tick before", "1w||2r|3r 1r",               vec![(1, None, false)]),
            ("one that was not looked at", "1w|||2u 3r 1r",              vec![(1, None, false)]),
            ("one that ended",             "1w|||2x 3r 1r",              vec![(1, Some(2), false)]),
            ("a waiter that is queued",    "1w||2r||3r 1q",              vec![(1, None, false)]),
            ("the same, with one that ran", "1w||2r||1q",                vec![(1, Some(2), false)]),
            ("all woken by one",           "1w 2w||||||||3r 1r 2r",      vec![(1, Some(3), false), (2, Some(3), false)]),
            ("two that wake each other",   "1w||||||||2w||3r 1r 2r",     vec![(1, None, false), (2, None, false)]),
            ("a timeout",                  "1t|||2r 1t",                 vec![]),
            ("one that took it long ago",  "1l|||3r 1r||||||||||||||2l|||3r 2r", vec![(1, Some(3), false), (2, Some(3), false)]),
            ("the last to take a lock",    "1l 2l|||3r 4r 1r|||4r 1r 2r", vec![(1, None, false), (2, Some(1), false)]),
        ] {
            assert_eq!(wakers(steps), expected, "{what}");
        }
    }
}
