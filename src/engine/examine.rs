//! Looks at one thread through `/proc`: samples it there if it is blocked, and hands it to the
//! backend if it is running.

use super::copy::ROOT_FRAME;
use super::job::{Due, Job};
use super::{Backend, Kind, locks, waits};
use crate::arch::{CALL_ARGUMENTS, SP};
use crate::model::observation::{Stack, StackCopy, Wait};
use crate::model::record::{StackEnd, State};
use crate::model::registers::Registers;
use crate::model::{Pid, Tick};
use crate::sys::clock;
use crate::sys::proc::{Entry, Stat};

/// How often a thread that keeps waking during the copy is tried.
const ATTEMPTS: usize = 3;

const NOT_DUMPABLE: &str = "{} is not dumpable, so its blocked threads can't be read; \
    run the sampler as root or with CAP_SYS_PTRACE";

/// Gives a thread a snapshot that counts from `tick`.
pub fn examine(job: &mut Job, backend: &mut dyn Backend, tid: Pid, tick: Tick) {
    for attempt in 1..=ATTEMPTS {
        if try_examine(job, backend, tid, tick, attempt) != Some(Outcome::Moved) {
            break;
        }
    }
}

#[derive(PartialEq)]
enum Outcome {
    Done,
    /// The thread woke or blocked meanwhile.
    Moved,
}

fn try_examine(
    job: &mut Job,
    backend: &mut dyn Backend,
    tid: Pid,
    tick: Tick,
    attempt: usize,
) -> Option<Outcome> {
    let thread = job.thread(tid)?;
    let task = thread.task;
    let stat = task.stat(&mut thread.stat).ok();
    let Some(stat) = stat.filter(|stat| !matches!(stat.state, b'Z' | b'X')) else {
        backend.settle(job, tid);
        job.end_thread(tid);
        return None;
    };
    thread.rests_at = None;
    job.rename(tid, &stat.name);
    let took_long = attempt == 1 && prepare(job, tid, &stat)?;
    if stat.state == b'R' || stat.state == b't' && backend.holds(tid) {
        // The longer ago it was seen running, the likelier a stop lands in a call.
        if took_long {
            return Some(Outcome::Moved);
        }
        sample_running(job, backend, tid, tick, &stat);
        return Some(Outcome::Done);
    }
    if job.thread(tid)?.due.is_some() {
        backend.settle(job, tid);
    }
    let process = job.processes.get_mut(&task.pid)?;
    let thread = process.threads.get_mut(&tid)?;
    let since = match &thread.due {
        Some(due) => due.since,
        None if thread.latest.is_none() => thread.start.min(tick),
        None => tick,
    };
    let entry = match task.entry(&mut thread.syscall) {
        Ok(Some(entry)) if !process.is_foreign => entry,
        Ok(None) => return Some(Outcome::Moved),
        unreadable => {
            (thread.due, thread.rests_at) = (None, Some(thread.count));
            let wait = Wait::plain(waits::plain_state(stat.state));
            let end = match process.is_foreign {
                true => StackEnd::Unsupported,
                false => StackEnd::UnreadableStack,
            };
            job.snapshot(tid, since, wait, Stack::Missing(end));
            if unreadable.is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied) {
                job.warn("dumpable", task.pid, NOT_DUMPABLE);
            }
            return Some(Outcome::Done);
        }
    };
    sample_blocked(
        job,
        backend,
        tid,
        since,
        (entry, stat.state),
        attempt == ATTEMPTS,
    )
}

/// Does what must precede a snapshot, and says whether that took a while.
fn prepare(job: &mut Job, tid: Pid, stat: &Stat) -> Option<bool> {
    let process = job.processes.get_mut(job.pids.get(&tid)?)?;
    let thread = process.threads.get_mut(&tid)?;
    if thread.task.pid == tid && stat.stack_start != 0 {
        thread.top = Some(stat.stack_start.saturating_add(ROOT_FRAME));
    }
    let footprint = (stat.faults, stat.virtual_size);
    let before = std::mem::replace(&mut thread.footprint, footprint);
    let may_have_mapped = before != footprint && (thread.has_run || before != (0, 0));
    // The perf engine is told of each mapping.
    process.memory.is_stale |= may_have_mapped && job.settings.kind == Kind::Ptrace;
    let (memory, copier) = (&mut process.memory, &mut job.copier);
    Some(!process.is_foreign && copier.update_maps(memory, thread.task, &job.channel))
}

fn sample_running(job: &mut Job, backend: &mut dyn Backend, tid: Pid, tick: Tick, stat: &Stat) {
    let is_spared = job.settings.only_blocked || is_excluded(job, &stat.name);
    let Some(process) = job.process_of(tid) else {
        return;
    };
    let Some(thread) = process.threads.get_mut(&tid) else {
        return;
    };
    let due = Due {
        since: thread
            .latest
            .as_ref()
            .map_or(thread.start.min(tick), |_| tick),
        asked_at: clock::now(),
        blocked: None,
        is_prompt: thread.is_busy && nix::sched::sched_getcpu() != Ok(stat.cpu),
    };
    // On its way back into the call that a stop of ours took it out of.
    if std::mem::take(&mut thread.was_woken) {
        return;
    }
    let (task, is_foreign) = (thread.task, process.is_foreign);
    locks::note_wait(process, task, None);
    job.note_run(tid);
    let end = match (is_foreign, is_spared) {
        (true, _) => StackEnd::Unsupported,
        (_, true) => StackEnd::Spared,
        _ => return backend.sample_running(job, tid, due),
    };
    let running = Wait::plain(State::Running);
    job.snapshot(tid, due.since, running, Stack::Missing(end));
}

fn sample_blocked(
    job: &mut Job,
    backend: &mut dyn Backend,
    tid: Pid,
    since: Tick,
    (mut entry, state): (Entry, u8),
    is_last: bool,
) -> Option<Outcome> {
    let process = job.processes.get_mut(job.pids.get(&tid)?)?;
    let thread = process.threads.get_mut(&tid)?;
    let task = thread.task;
    let before = thread
        .entry
        .filter(|at| (at.sp, at.pc) == (entry.sp, entry.pc));
    if let Some((libc::SYS_restart_syscall, arguments)) = entry.call {
        let number = before.and_then(|before| before.call).map(|call| call.0);
        entry.call = Some((number.unwrap_or(libc::SYS_restart_syscall), arguments));
    }
    if !process.memory.has_code_at(entry.pc) {
        process.memory.is_stale = true;
        (job.copier).update_maps(&mut process.memory, task, &job.channel);
    }
    let switches = thread.count.switches;
    backend.note_asleep(task, &entry, waits::plain_state(state), switches);
    let given = backend.registers_in_call(tid);
    let registers = given.unwrap_or_else(|| registers_at(&entry));
    let (mut copy, scouted) = job.copier.copy(&process.memory, thread, registers);
    let mut lacks_registers =
        given.is_none() && scouted.is_some_and(|walk| walk.end == StackEnd::UnknownRegister);
    if lacks_registers
        && let Some(better) = job.copier.copy_as_taught(&process.memory, thread, &entry)
    {
        (copy, lacks_registers) = (better, false);
    }
    let mut wait = waits::describe(task, process.memory.remote(task), state, &entry);
    wait.owner = locks::note_wait(process, task, Some(&entry));

    let thread = process.threads.get_mut(&tid)?;
    let has_moved = process.census.recount(thread);
    let is_torn = !backend.confirm_asleep(task, has_moved);
    if is_torn && !is_last {
        return Some(Outcome::Moved);
    }
    let is_back = std::mem::take(&mut thread.was_woken) && before.is_some();
    if is_back && !thread.has_run {
        thread.ran_at = 0;
    }
    let (has_run, count, name) = (thread.ran_at != 0, thread.count, thread.name.clone());
    (thread.due, thread.entry) = (None, Some(entry));
    if has_run {
        job.note_run(tid);
    }
    let must_hurry = copy.is_unchecked;
    let is_kept = job.snapshot(tid, since, wait.clone(), stack_of(copy, is_torn));
    if must_hurry {
        job.channel.hurry();
    }
    let settings = &job.settings;
    let is_wanted = lacks_registers || given.is_none() && settings.suspend_always;
    let can_rest = is_kept && !has_moved && !settings.suspend_always;
    job.thread(tid)?.rests_at = can_rest.then_some(count);
    if is_wanted && !has_moved && !is_excluded(job, &name) {
        let due = Due {
            since,
            asked_at: clock::now(),
            blocked: Some((entry, wait)),
            is_prompt: false,
        };
        backend.stop_blocked(job, tid, due);
    }
    Some(Outcome::Done)
}

fn stack_of(copy: StackCopy, is_torn: bool) -> Stack {
    match is_torn {
        true => Stack::Missing(StackEnd::NotSampled),
        false => Stack::Copied(Box::new(copy)),
    }
}

fn is_excluded(job: &Job, name: &str) -> bool {
    let only = job.settings.only_threads.as_ref();
    only.is_some_and(|pattern| !pattern.is_match(name))
}

fn registers_at(entry: &Entry) -> Registers {
    let mut registers = Registers::at(entry.pc);
    registers.set(SP, Some(entry.sp));
    for (number, value) in (CALL_ARGUMENTS.into_iter()).zip(entry.call.iter().flat_map(|c| c.1)) {
        registers.set(number, Some(value));
    }
    registers
}
