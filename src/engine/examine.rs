//! Looks at one thread through `/proc`: samples it there if it is blocked, and hands it to the
//! backend if it is running.

use super::backend::Backend;
use super::blocked;
use super::targets::{Job, SampleRequest, refusal};
use crate::arch::{CALL_ARGUMENTS, SP};
use crate::model::observation::{Observation, Stack, StackCopy, Wait};
use crate::model::record::{CounterKind, StackEnd, State};
use crate::model::registers::Registers;
use crate::model::{Pid, Tick};
use crate::sys::memory::Remote;
use crate::sys::proc::{KernelEntry, Stat, Task};
use crate::sys::{clock, files};

/// How often a thread that keeps waking during the copy is tried.
const ATTEMPTS: usize = 3;

/// One look at one thread.
struct Look<'a> {
    job: &'a mut Job,
    backend: &'a mut dyn Backend,
    task: Task,
    tick: Tick,
}

#[derive(PartialEq)]
enum Outcome {
    Done,
    /// The thread woke or blocked meanwhile.
    Moved,
}

/// Gives a thread a snapshot that counts from `tick`.
pub fn examine(job: &mut Job, backend: &mut dyn Backend, tid: Pid, tick: Tick) {
    let Some(task) = job.task(tid) else {
        return;
    };
    let mut look = Look {
        job,
        backend,
        task,
        tick,
    };
    (1..=ATTEMPTS).find(|&attempt| look.attempt(attempt) != Some(Outcome::Moved));
}

impl Look<'_> {
    /// `None` if the thread has ended.
    fn attempt(&mut self, attempt: usize) -> Option<Outcome> {
        let Task { pid, tid } = self.task;
        let stat = self.job.thread(tid)?.files.stat();
        if stat.as_ref().is_err_and(files::is_shortage) {
            self.snapshot(
                Wait::plain(State::Running),
                Stack::Missing(StackEnd::NotSampled),
            );
            return Some(Outcome::Done);
        }
        let Some(stat) = stat.ok().filter(|stat| !matches!(stat.state, b'Z' | b'X')) else {
            self.backend.settle(self.job, tid);
            self.job.end_thread(tid);
            return None;
        };
        self.job.account(tid)?.set_resting(false);
        (self.job.thread(tid)?.steady_run).note_look(&stat, clock::now());
        self.job.look_for_runtime(self.task);
        self.job.read_runtime_name(self.task);
        self.job.rename(tid, &stat.name);
        self.job.peers.end_wait(tid);
        self.report_memory(&stat);
        let took_long = attempt == 1 && self.prepare(&stat)?;
        if stat.state == b'R' || stat.state == b't' && self.backend.holds(tid) {
            // The longer ago it was seen running, the likelier a stop lands in a call.
            return match took_long {
                true => Some(Outcome::Moved),
                false => self.sample_running(&stat),
            };
        }
        if self.job.request(tid).is_some() {
            self.backend.settle(self.job, tid);
        }
        let (state, is_foreign) = (
            blocked::plain_state(stat.state),
            self.job.process(pid)?.is_foreign,
        );
        let end = match self.job.thread(tid)?.files.entry() {
            Ok(None) => return Some(Outcome::Moved),
            _ if is_foreign => StackEnd::Unsupported,
            Ok(Some(entry)) => return self.sample_blocked(entry, state, attempt == ATTEMPTS),
            Err(error) => {
                if error.kind() == std::io::ErrorKind::PermissionDenied {
                    self.job
                        .warn("unreadable", pid, &refusal::explain_unreadable(self.task));
                }
                StackEnd::UnreadableStack
            }
        };
        self.job.account(tid)?.set_resting(true);
        self.snapshot(Wait::plain(state), Stack::Missing(end))?;
        Some(Outcome::Done)
    }

    fn report_memory(&mut self, stat: &Stat) -> Option<()> {
        let (pid, value) = (
            self.task.pid,
            stat.resident_pages.saturating_mul(procfs::page_size()),
        );
        self.job.process(pid)?.counters.is_new_peak(value).then(|| {
            self.job.channel.send(Observation::Counter {
                pid,
                time_ns: self.job.elapsed(),
                kind: CounterKind::ResidentBytes,
                value,
            });
        })
    }

    /// Tells `wakes` where the thread is now, if it is blocked.
    fn note_look(&mut self, entry: Option<&KernelEntry>) -> Option<()> {
        let (job, tid) = (&mut *self.job, self.task.tid);
        let (count, unchanged_at) = job.account(tid).map(|it| (it.count(), it.unchanged_at()))?;
        let is_first = job.thread(tid)?.snapshots.latest().is_none();
        // It had not run by the tick before, unless it was not asked then.
        let tick_before = job.schedule.time_of(self.tick.saturating_sub(1));
        let last_seen = if is_first {
            0
        } else {
            tick_before.min(unchanged_at.max(1))
        };
        let blocked = entry.map(|entry| (entry, Remote::of(tid)));
        (job.wakes).note_look(self.task, blocked, count, (self.tick, last_seen));
        Some(())
    }

    /// Does what must precede a snapshot, and says whether that took a while.
    fn prepare(&mut self, stat: &Stat) -> Option<bool> {
        let thread = self.job.thread(self.task.tid)?;
        if self.task.pid == self.task.tid && stat.stack_start != 0 {
            thread.stack.note_first_sp(stat.stack_start);
        }
        let has_run = thread.has_run();
        if thread.stack.may_have_mapped(stat, has_run) && !self.backend.abilities().reports_mappings
        {
            self.job.process(self.task.pid)?.mappings.mark_stale();
        }
        Some(self.job.update_maps(self.task))
    }

    fn sample_running(&mut self, stat: &Stat) -> Option<Outcome> {
        // On its way back into the call that a stop of ours took it out of.
        if self.job.thread(self.task.tid)?.last_call.take_woken() {
            return Some(Outcome::Done);
        }
        if !stat.is_exiting {
            self.note_look(None);
        }
        let (job, tid) = (&mut *self.job, self.task.tid);
        let request = job.request_for_running(tid, self.tick, stat.cpu)?;
        job.note_run(tid);
        job.note_runtime_wait(self.task, None);
        let is_spared = job.settings.only_blocked || job.is_excluded(tid);
        let process = job.process_of(tid)?;
        process.locks.note_running(tid);
        let end = match (process.is_foreign, is_spared) {
            (true, _) => StackEnd::Unsupported,
            (_, true) => StackEnd::Spared,
            _ => {
                self.backend.sample_running(job, tid, request);
                return Some(Outcome::Done);
            }
        };
        self.snapshot(Wait::plain(State::Running), Stack::Missing(end))?;
        Some(Outcome::Done)
    }

    fn sample_blocked(
        &mut self,
        mut entry: KernelEntry,
        state: State,
        is_last: bool,
    ) -> Option<Outcome> {
        let (task, tid) = (self.task, self.task.tid);
        self.job.thread(tid)?.last_call.restore_number(&mut entry);
        self.job.find_code(task, entry.pc);
        self.backend.note_asleep(self.job, tid, &entry, state);
        let (copy, wants_stop) = self.copy_blocked(&entry)?;
        let must_hurry = self.job.may_lack_runtime(task.pid, &copy) || copy.is_unchecked;
        let in_runtime = self.job.note_runtime_wait(task, entry.call);
        let process = self.job.process(task.pid)?;
        let remote = process.mappings.remote(task);
        let named = process.locks.note_wait(task, remote, &entry);
        let is_settled = !named.is_join_unsettled;
        let mut wait = blocked::describe(task, remote, state, &entry, in_runtime.unwrap_or(named));

        let has_moved = process.recount(tid);
        let is_torn = !self.backend.confirm_asleep(self.job, tid, has_moved);
        if is_torn && !is_last {
            return Some(Outcome::Moved);
        }
        let thread = self.job.thread(tid)?;
        if entry.call.is_none() {
            thread.steady_run.note_sleep_without_call();
        }
        let is_same = (thread.last_call.entry()).is_some_and(|last| last.is_at_same_place(&entry));
        let (is_back, has_run) = (thread.last_call.replace(entry), thread.has_run());
        let may_take_turns = !self.job.settings.suspend_always;
        let account = self.job.account(tid)?;
        if may_take_turns {
            account.note_wait(is_same);
        }
        if is_back {
            let count = account.count();
            if !has_run {
                account.forget_run();
            }
            self.job.wakes.note_stop(tid, count);
        }
        self.note_look(Some(&entry));
        if let Some(call) = entry.call.filter(|_| state == State::Blocked) {
            wait.awaited = self.job.peers.note_wait(task, Remote::of(tid), call);
        }
        if self.job.account(tid)?.has_run() {
            self.job.note_run(tid);
        }
        let stack = match is_torn {
            true => Stack::Missing(StackEnd::NotSampled),
            false => Stack::Copied(Box::new(copy)),
        };
        let (since, is_kept) = self.snapshot(wait, stack)?;
        if must_hurry {
            self.job.channel.hurry();
        }
        let can_rest = is_kept && is_settled && !has_moved && !self.job.settings.suspend_always;
        self.job.account(tid)?.set_resting(can_rest);
        if wants_stop && !has_moved {
            let request = SampleRequest {
                since,
                asked_at: clock::now(),
                runnable_ns: self.job.account(tid)?.count().runnable_ns(),
                blocked: Some(entry),
                is_prompt: false,
            };
            self.backend.stop_blocked(self.job, tid, request);
        }
        Some(Outcome::Done)
    }

    /// Also says whether the thread should be stopped for a better copy.
    fn copy_blocked(&mut self, entry: &KernelEntry) -> Option<(StackCopy, bool)> {
        let tid = self.task.tid;
        let given = self.backend.registers_in_call(tid);
        let mut reader = self.job.stack_reader(tid)?;
        let (mut copy, prewalk) = reader.copy(given.unwrap_or_else(|| registers_at(entry)));
        let mut lacks_registers =
            given.is_none() && prewalk.is_some_and(|walk| walk.end == StackEnd::UnknownRegister);
        if lacks_registers && let Some(better) = reader.copy_with_known_registers(entry) {
            (copy, lacks_registers) = (better, false);
        }
        let is_wanted = lacks_registers || given.is_none() && self.job.settings.suspend_always;
        Some((copy, is_wanted && !self.job.is_excluded(tid)))
    }

    /// Returns the tick that it counts from, and whether the stack was kept.
    fn snapshot(&mut self, wait: Wait, stack: Stack) -> Option<(Tick, bool)> {
        let snapshots = &mut self.job.thread(self.task.tid)?.snapshots;
        let since = snapshots.next_since(self.tick);
        snapshots.request = None;
        Some((since, self.job.snapshot(self.task.tid, since, wait, stack)))
    }
}

fn registers_at(entry: &KernelEntry) -> Registers {
    let mut registers = Registers::at(entry.pc);
    registers.set(SP, Some(entry.sp));
    for (number, value) in (CALL_ARGUMENTS.into_iter()).zip(entry.call.iter().flat_map(|c| c.1)) {
        registers.set(number, Some(value));
    }
    registers
}
