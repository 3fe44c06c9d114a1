//! Says what a thread waits for, and for whom.

use serde::Serialize;

use super::{Link, Moment, Peer, Via, WaitGraph, or_unnamed};
use crate::model::record::State;
use crate::model::recording::Span;
use crate::model::waits::{ChildWait, FileWait, Holder, OtherEnd};
use crate::model::{Pid, Tick};

const MOST_NAMED: usize = 3;

/// What to call another process.
#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    Command,
    /// A child goes by its name, so that waits for the thousands of a build add up.
    Summed,
}

/// Somebody who can end a wait. The fields are keys of `dump --json`.
#[derive(Serialize, PartialEq)]
pub struct Party {
    pub pid: Pid,
    /// Where the thread is known.
    pub tid: Option<Pid>,
    pub name: String,
    pub is_target: bool,
}

fn relation(kind: FileWait) -> &'static str {
    match kind {
        FileWait::PipeRead => "written by",
        FileWait::PipeWrite => "read by",
        FileWait::Lock => "held by",
        _ => "served by",
    }
}

fn file_in_words(end: &OtherEnd) -> String {
    match end.file.kind() {
        FileWait::PipeRead | FileWait::PipeWrite => "pipe".to_owned(),
        FileWait::Lock => format!("file lock {}", end.name),
        _ => format!("socket {}", end.name),
    }
}

impl WaitGraph<'_> {
    /// Such as `read pipe:[4711]`, `futex journal_lock held by main` or `running`.
    pub fn describe(&self, span: &Span) -> String {
        let target = match (self.futex_name(span), self.mutex_owner(span)) {
            (Some(name), Some(owner)) => format!("{name} held by {}", self.thread_name(owner)),
            (Some(name), None) => name,
            (None, _) => self.target_with_addresses(span),
        };
        format!("{} {target}", self.call_in_words(span))
            .trim_end()
            .to_owned()
    }

    /// The same without what differs between the runs of one call: addresses and sockets' inodes.
    pub fn describe_alike(&self, span: &Span) -> String {
        let file = self
            .awaited(span)
            .filter(|it| it.files.len() == 1)
            .map(|it| it.files[0]);
        let end = file.and_then(|file| self.files.other_end(&file, &mut Moment::at(span.start)));
        match end.filter(|end| end.file.is_socket() && !end.name.is_empty()) {
            Some(end) => format!("{} {}", self.call_in_words(span), file_in_words(end)),
            None if self.recording.activity(span).lock.is_some()
                && self.futex_variable(span).is_none() =>
            {
                self.call_in_words(span)
            }
            None => self.describe(span),
        }
    }

    /// The same by its peer, such as `read pipe written by gzip`.
    pub fn describe_link(&self, span: &Span, link: Link, moment: &mut Moment) -> String {
        let call = self.call_in_words(span);
        let peer = self.link_in_words(span, link, Naming::Summed, moment);
        match link.via {
            Via::Mutex => self.describe(span),
            Via::Wake => format!("{} {peer}", self.describe_alike(span)),
            Via::File(_) | Via::Child => format!("{call} {peer}"),
        }
    }

    /// What stands between the brackets of its frame.
    pub fn link_in_words(
        &self,
        span: &Span,
        link: Link,
        naming: Naming,
        moment: &mut Moment,
    ) -> String {
        let peer = self.peer_name(span, link, naming, moment);
        let doubt = if link.is_certain { "" } else { "probably " };
        match link.via {
            Via::Mutex => format!(
                "lock {} held by {peer}",
                self.futex_name(span).unwrap_or_default()
            ),
            Via::File(end) if peer.is_empty() => file_in_words(end),
            Via::File(end) => format!(
                "{} {doubt}{} {peer}",
                file_in_words(end),
                relation(end.file.kind())
            ),
            Via::Child => format!("{doubt}child {peer}"),
            Via::Wake => format!("{doubt}woken by {peer}"),
        }
    }

    /// Empty for a peer on another machine.
    pub fn peer_name(
        &self,
        span: &Span,
        link: Link,
        naming: Naming,
        moment: &mut Moment,
    ) -> String {
        let own = self.process_id(span.thread);
        match (link.peer, self.peer_process(link.peer), link.via) {
            (Peer::Thread(thread), Some(process), _) if process == own => {
                self.thread_name(thread).to_owned()
            }
            (_, Some(process), Via::Child) if naming == Naming::Summed => {
                self.family.name(process).to_owned()
            }
            (_, Some(process), _) => self.family.label(process, moment).to_owned(),
            (_, None, Via::File(end)) => {
                let others = end.holders.iter().filter(|holder| holder.process != own);
                let names =
                    indexmap::IndexSet::<String>::from_iter(others.map(
                        |holder| match holder.process {
                            0 => format!("{} ({})", or_unnamed(&holder.name), holder.pid),
                            process => self.family.name(process).to_owned(),
                        },
                    ));
                let more = if names.len() > MOST_NAMED || end.has_more_holders {
                    " and others"
                } else {
                    ""
                };
                Vec::from_iter(names.into_iter().take(MOST_NAMED)).join(", ") + more
            }
            _ => String::new(),
        }
    }

    /// What is waited for, and the words that join it to whoever has it.
    pub fn awaited_in_words(&self, span: &Span, moment: &mut Moment) -> (String, &'static str) {
        let file = self.awaited(span).and_then(|awaited| awaited.files.first());
        match (self.futex_name(span), file) {
            _ if self.joined_thread(span).is_some() => ("a thread".to_owned(), "namely"),
            (Some(name), _) => (name, "held by"),
            (_, Some(file)) => {
                let end = self
                    .files
                    .other_end(file, moment)
                    .filter(|it| !it.name.is_empty());
                let words = match (file.kind(), end) {
                    (FileWait::PipeRead | FileWait::PipeWrite, Some(fifo)) => fifo.name.clone(),
                    (_, Some(end)) => file_in_words(end),
                    (_, None) => format!("pipe:[{}]", file.id.inode),
                };
                (words, relation(file.kind()))
            }
            _ if self
                .awaited(span)
                .is_some_and(|it| it.children() == ChildWait::AwaitsSignal) =>
            {
                ("a signal".to_owned(), "perhaps from")
            }
            _ => ("a child".to_owned(), "namely"),
        }
    }

    /// Everybody who is known to be able to end a wait.
    pub fn parties(&self, span: &Span, moment: &mut Moment) -> Vec<Party> {
        let thread = match self.link(span, moment).filter(|link| link.is_certain) {
            Some(Link {
                peer: Peer::Thread(thread),
                ..
            }) => Some(&self.recording.threads[thread as usize]),
            _ => None,
        };
        let mut holders = Vec::<Holder>::new();
        let holder = |process| Holder {
            process,
            pid: self.recording.processes[process as usize].pid,
            ..Holder::default()
        };
        if let Some(awaited) = self.awaited(span) {
            let ends = awaited
                .files
                .iter()
                .filter_map(|file| self.files.other_end(file, moment));
            holders.extend(ends.flat_map(|end| end.holders.iter().cloned()));
            let own = self.process_id(span.thread);
            holders.retain(|holder| holder.process != own || !awaited.is_set);
            if awaited.children() != ChildWait::Polls {
                let children = self.awaited_children(span, awaited, moment).into_iter();
                holders.extend(
                    children
                        .filter_map(|it| self.family.program(it, moment))
                        .map(holder),
                );
            }
        }
        holders.extend(thread.map(|thread| holder(thread.process)));
        holders.sort_by_key(|holder| holder.pid);
        holders.dedup_by_key(|holder| holder.pid);
        Vec::from_iter(holders.into_iter().map(|holder| {
            let thread = thread.filter(|thread| thread.process == holder.process);
            let is_own = holder.process == self.process_id(span.thread);
            Party {
                pid: holder.pid,
                tid: thread.map(|thread| thread.tid),
                name: match (holder.process, thread) {
                    (0, _) => holder.name,
                    (_, Some(thread)) if is_own => thread.name.clone(),
                    (process, _) => self.family.label(process, moment).to_owned(),
                },
                is_target: holder.process != 0,
            }
        }))
    }

    /// The command that would sample these processes too.
    pub fn command_to_include(&self, verb: &str, outsiders: &[Pid]) -> String {
        const MOST_PIDS: usize = 8;
        let roots = self.family.lives[1..]
            .iter()
            .filter(|it| it.parent.is_none());
        let living = roots.filter(|life| life.ticks.end == Tick::MAX);
        let own = living.map(|life| self.recording.processes[life.programs[0] as usize].pid);
        let pids = own
            .take(MOST_PIDS)
            .chain(outsiders.iter().copied().take(MOST_PIDS));
        let pids = Vec::from_iter(pids.map(|pid| pid.to_string()));
        format!("`sampler {verb} --pid {}`", pids.join(","))
    }

    pub fn thread_name(&self, thread: u32) -> &str {
        or_unnamed(&self.recording.threads[thread as usize].name)
    }

    pub fn thread_name_at(&self, thread: u32, tick: Tick) -> &str {
        match self.span_at(thread, &mut Moment::at(tick)) {
            Some(span) => or_unnamed(&self.recording.thread_names[span.thread_name as usize]),
            None => self.thread_name(thread),
        }
    }

    pub fn call_in_words(&self, span: &Span) -> String {
        let activity = self.recording.activity(span);
        match (activity.state(), activity.call.as_str()) {
            (State::Blocked, call) if !call.is_empty() => call.to_owned(),
            (State::DiskWait, call) if !call.is_empty() => format!("disk wait in {call}"),
            (state, _) => state.name().to_owned(),
        }
    }

    /// A socket's addresses are found after its sample has been written.
    fn target_with_addresses(&self, span: &Span) -> String {
        let files = self.awaited(span).map_or(&[][..], |awaited| &awaited.files);
        let ends = files
            .iter()
            .filter_map(|it| self.files.other_end(it, &mut Moment::at(span.start)));
        let with_addresses = ends.filter(|end| !end.addresses.is_empty());
        with_addresses.fold(
            self.recording.activity(span).target.clone(),
            |target, end| {
                let socket = format!("socket:[{}]", end.file.id.inode);
                target.replacen(&socket, &format!("{socket} {}", end.addresses), 1)
            },
        )
    }
}
