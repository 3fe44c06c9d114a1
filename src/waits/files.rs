//! A wait on a pipe, a socket or a file lock leads to a process that holds it, and to the thread of
//! that process for which there is evidence.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Link, Moment, Peer, Via, WaitGraph};
use crate::model::Tick;
use crate::model::recording::{Recording, Span};
use crate::model::waits::{
    Awaited, AwaitedFile, ChildWait, FileId, FileWait, Holder, OtherEnd, SocketRole,
};

/// Whether an event loop's peer is at work depends on that one's peers, down to this depth.
const DEEPEST_JUDGEMENT: u32 = 2;
/// A first answer that is revised within so many ticks was incomplete.
const SEARCH_TICKS: Tick = 3;

pub struct Files<'a> {
    histories: FxHashMap<AwaitedFile, Vec<Entry<'a>>>,
    /// By process: the thread that has waited for connections or requests, or `None` if several have.
    servers: FxHashMap<u32, Option<u32>>,
    /// The listeners that one of those has held or waited on.
    served: FxHashSet<FileId>,
}

struct Entry<'a> {
    tick: Tick,
    end: &'a OtherEnd,
    /// For each holder: its thread that used the file last, or else that uses it next.
    users: Vec<u32>,
    /// Over time, one holder has had several.
    users_vary: bool,
}

/// A holder that is a target.
#[derive(Clone, Copy)]
struct Candidate {
    process: u32,
    user: Option<u32>,
}

impl<'a> Files<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let mut histories = FxHashMap::<_, Vec<Entry>>::default();
        for end in &recording.other_ends {
            let history = histories.entry(end.file).or_default();
            history.pop_if(|last| last.tick >= end.tick);
            history.push(Entry {
                tick: history
                    .last()
                    .map_or(end.tick, |last| end.tick.max(last.tick)),
                end,
                users: end.holders.iter().map(|holder| holder.user).collect(),
                users_vary: false,
            });
        }
        for history in histories.values_mut() {
            let pairs = history.windows(2);
            let premature = pairs
                .take_while(|it| is_premature(it[0].end, it[1].end))
                .count();
            history.drain(..premature);
            fill_in_users(history);
        }
        let mut files = Self {
            histories,
            servers: FxHashMap::default(),
            served: FxHashSet::default(),
        };
        for span in &recording.spans {
            let awaited = recording.activity(span).awaited.as_ref();
            if let Some(awaited) = awaited.filter(|it| files.is_serving(it)) {
                if !awaited.is_set {
                    files.served.extend(awaited.files.iter().map(|it| it.id));
                }
                let process = recording.threads[span.thread as usize].process;
                let server = files.servers.entry(process).or_insert(Some(span.thread));
                server.take_if(|server| *server != span.thread);
            }
        }
        let is_server = |holder: &Holder| files.servers.contains_key(&holder.process);
        let served = (recording.other_ends.iter())
            .filter(|end| end.is_pending && end.holders.iter().any(is_server));
        files.served.extend(served.filter_map(|end| end.peer));
        files
    }

    /// Any process that a server has forked may hold its listener. Whether this is such a one, since
    /// somebody else is known to accept connections.
    fn is_bystander(&self, end: &OtherEnd, holder: &Holder, process: u32) -> bool {
        if !end.is_pending || holder.user != 0 || self.servers.contains_key(&process) {
            return false;
        }
        let last = self.histories.get(&end.file).and_then(|it| it.last());
        match last.filter(|it| !it.end.is_pending && !it.end.holders.is_empty()) {
            Some(accepted) => accepted.end.holders.iter().all(|it| it.pid != holder.pid),
            None => end.peer.is_some_and(|id| self.served.contains(&id)),
        }
    }

    /// The first look at a set comes before its sockets' roles are known.
    pub fn is_serving(&self, awaited: &Awaited) -> bool {
        let mut ends =
            (awaited.files.iter()).filter_map(|it| self.other_end(it, &mut Moment::at(0)));
        let serves =
            |end: &OtherEnd| matches!(end.role(), SocketRole::Accepted | SocketRole::Listening);
        awaited.is_serving || awaited.is_set && ends.any(serves)
    }

    fn entry(&self, file: &AwaitedFile, moment: &mut Moment) -> Option<&Entry<'a>> {
        moment.current(self.histories.get(file)?, |entry| entry.tick)
    }

    pub fn other_end(&self, file: &AwaitedFile, moment: &mut Moment) -> Option<&'a OtherEnd> {
        Some(self.entry(file, moment)?.end)
    }
}

/// The search finds the addresses first, and then one holder after another.
fn is_premature(first: &OtherEnd, next: &OtherEnd) -> bool {
    let is_early = first.file.is_socket() && next.tick.saturating_sub(first.tick) <= SEARCH_TICKS;
    let has_grown = first.peer != next.peer || first.holders.len() < next.holders.len();
    first.holders.is_empty() || is_early && has_grown && !next.holders.is_empty()
}

fn fill_in_users(history: &mut [Entry]) {
    let (mut next_users, mut users_vary) = (FxHashMap::default(), false);
    for entry in history.iter_mut().rev() {
        for (holder, user) in entry.end.holders.iter().zip(&mut entry.users) {
            let next = next_users.entry(holder.process).or_insert(*user);
            users_vary |= *user != 0 && *next != 0 && *user != *next;
            *user = if *user == 0 { *next } else { *user };
            *next = *user;
        }
    }
    (history.iter_mut()).for_each(|entry| entry.users_vary = users_vary);
}

impl<'a> WaitGraph<'a> {
    pub(super) fn file_link(
        &self,
        span: &Span,
        awaited: &Awaited,
        moment: &mut Moment,
        depth: u32,
    ) -> Option<Link<'a>> {
        if !awaited.is_set {
            return self.holder_link(span, awaited.files.first()?, moment);
        }
        (depth < DEEPEST_JUDGEMENT).then_some(())?;
        if let ([file], false) = (&awaited.files[..], awaited.has_other_sources) {
            // An event loop's own pair of sockets is there for its signal handlers.
            let own = Peer::Process(self.process_id(span.thread));
            return self
                .holder_link(span, file, moment)
                .filter(|link| link.peer != own);
        }
        let mut links = Vec::new();
        for file in &awaited.files {
            let link = self.holder_link(span, file, moment);
            let link = link.filter(|&it| self.may_owe_answer(span, it, moment, depth));
            let is_used = |entry: &Entry| entry.users.iter().any(|&user| user != 0);
            links.extend(link.map(|it| (it, self.files.entry(file, moment).is_some_and(is_used))));
        }
        let only = |links: &[(Link<'a>, bool)]| {
            let (first, _) = *links.first()?;
            links
                .iter()
                .all(|it| it.0.peer == first.peer)
                .then_some(first)
        };
        // An idle connection looks the same, if its peer is at work for somebody else.
        let is_clear = only(&links).is_some() && !self.files.is_serving(awaited);
        let link = only(&links).or_else(|| {
            links.retain(|&(_, is_used)| is_used);
            only(&links)
        })?;
        Some(Link {
            is_certain: link.is_certain && is_clear,
            ..link
        })
    }

    /// Of a server's event loop: the connections that it has made to processes that are not targets.
    pub fn outside_backends(&self, span: &Span) -> Vec<&'a OtherEnd> {
        let awaited = self
            .awaited(span)
            .filter(|it| it.is_set && self.files.is_serving(it));
        let files = awaited.into_iter().flat_map(|it| &it.files);
        let ends = files.filter_map(|it| self.files.other_end(it, &mut Moment::at(span.start)));
        let is_outside = |end: &OtherEnd| end.holders.iter().all(|it| it.process == 0);
        Vec::from_iter(ends.filter(|end| end.role() == SocketRole::Client && is_outside(end)))
    }

    /// For one member of a set: whether its peer is at work, and may be so for the waiter.
    fn may_owe_answer(&self, waiter: &Span, link: Link, moment: &mut Moment, depth: u32) -> bool {
        let (Via::File(end), Peer::Thread(peer)) = (link.via, link.peer) else {
            return false;
        };
        let own = self.process_id(waiter.thread);
        // A pipe from the process itself or its parent carries signals, tokens or news of a death.
        let is_kin = |it: &Holder| it.process == own || self.family.is_child(own, it.process);
        let is_signal = end.file.kind() == FileWait::PipeRead && end.holders.iter().any(is_kin);
        let span = self.span_at(peer, moment);
        let Some(span) = span.filter(|_| !is_signal && end.role() != SocketRole::Accepted) else {
            return false;
        };
        match self.link_at_depth(span, moment, depth + 1) {
            Some(next) => self.peer_process(next.peer) != Some(own),
            None => !self.is_idle(span) || !end.file.is_socket() && self.futex_name(span).is_some(),
        }
    }

    fn holder_link(
        &self,
        span: &Span,
        file: &AwaitedFile,
        moment: &mut Moment,
    ) -> Option<Link<'a>> {
        let entry = self.files.entry(file, moment)?;
        let (end, own) = (entry.end, self.process_id(span.thread));
        let link = |peer, is_certain| Link {
            via: Via::File(end),
            peer,
            is_certain,
        };
        let mut candidates = Vec::new();
        for (holder, &user) in end.holders.iter().zip(&entry.users) {
            let life = (holder.process != 0).then(|| self.family.life_id(holder.process));
            let process = life.and_then(|life| self.family.program(life, moment));
            let process = process.filter(|&it| !self.files.is_bystander(end, holder, it));
            let is_user = |&user: &u32| {
                user != 0 && user != span.thread && Some(self.process_id(user)) == process
            };
            let user = Some(user).filter(is_user);
            let user = user.filter(|&user| moment.is_within(self.family.thread_ticks(user)));
            let is_possible = |&process: &u32| process != own || user.is_some() || file.is_socket();
            candidates.extend(
                process
                    .filter(is_possible)
                    .map(|process| Candidate { process, user }),
            );
        }
        let has_outsiders = end.holders.iter().any(|holder| holder.process == 0);
        let is_far = end.holders.is_empty() && end.role() == SocketRole::Client;
        let are_several = candidates.len() > 1;
        let is_certain = self.narrow(&mut candidates, file, moment);
        match candidates[..] {
            [] => (has_outsiders || is_far).then(|| link(Peer::Holders, true)),
            [holder] => {
                let (peer, is_known) = self.thread_of(span, holder, entry, moment);
                let is_certain = is_known && (is_certain || !are_several);
                (!self.is_idle_connection(end, peer, moment)).then(|| link(peer, is_certain))
            }
            _ => Some(link(Peer::Holders, true)),
        }
    }

    /// Keeps the likeliest holders. Returns whether that took no guess.
    fn narrow(
        &self,
        candidates: &mut Vec<Candidate>,
        file: &AwaitedFile,
        moment: &mut Moment,
    ) -> bool {
        let mut prefer = |is_preferred: &dyn Fn(&Candidate, Option<&Span>) -> bool| {
            let main_span = |it: &Candidate, moment: &mut Moment| {
                self.span_at(self.family.main_thread(it.process)?, moment)
            };
            if candidates.len() > 1 {
                let preferred = candidates
                    .iter()
                    .filter(|it| is_preferred(it, main_span(it, moment)));
                let preferred = Vec::from_iter(preferred.copied());
                if !preferred.is_empty() {
                    *candidates = preferred;
                }
            }
            candidates.len() == 1
        };
        // A shell holds all that the command which it waits for does.
        let waits_for_child = |span: Option<&Span>| {
            let children = span
                .and_then(|span| self.awaited(span))
                .map(Awaited::children);
            matches!(children, Some(ChildWait::Reaps | ChildWait::AwaitsSignal))
        };
        if prefer(&|_, span| !waits_for_child(span)) || prefer(&|it, _| it.user.is_some()) {
            return true;
        }
        // Any process that a server has forked may hold its sockets, and one that runs is a bystander.
        let is_running = |span: &Span| self.recording.activity(span).state().is_running();
        prefer(&|_, span| file.is_socket() || span.is_some_and(is_running));
        false
    }

    /// Also says whether the thread is known, and not inferred.
    fn thread_of(
        &self,
        waiter: &Span,
        holder: Candidate,
        entry: &Entry,
        moment: &mut Moment,
    ) -> (Peer, bool) {
        let (Candidate { process, user }, file) = (holder, entry.end.file);
        let mut living = self
            .family
            .living_threads(process, moment)
            .unwrap_or_default();
        living.retain(|&thread| thread != waiter.thread);
        let is_own_process = process == self.process_id(waiter.thread);
        let is_own_child = self
            .family
            .is_child(process, self.process_id(waiter.thread));
        match (user, &living[..]) {
            (_, &[only]) if !is_own_process => return (Peer::Thread(only), true),
            // What a parent waits for is the end of its child's output.
            _ if is_own_child && file.kind() == FileWait::PipeRead => {
                return (self.leader(process, moment), true);
            }
            (Some(user), _) if !entry.users_vary => return (Peer::Thread(user), true),
            _ => {}
        }
        let server = self.files.servers.get(&process).copied().flatten();
        let server = server.filter(|&it| file.is_socket() && it != waiter.thread);
        let mut is_parked = |thread| {
            let span = self.span_at(thread, moment);
            span.is_none_or(|span| self.recording.activity(span).lock.is_some())
        };
        living.retain(|&thread| !is_parked(thread));
        let only_awake = Some(living).filter(|it| it.len() == 1).map(|it| it[0]);
        let is_at_work = |&thread: &u32| {
            let span = self.span_at(thread, moment);
            span.is_some_and(|span| !self.is_idle(span) || self.mutex_owner(span).is_some())
        };
        let inferred = user.or(server).or(only_awake).filter(is_at_work);
        inferred.map_or((Peer::Process(process), true), |it| {
            (Peer::Thread(it), false)
        })
    }

    /// Whether both ends of a connection are waiting to read from it.
    pub(super) fn is_idle_connection(
        &self,
        end: &OtherEnd,
        peer: Peer,
        moment: &mut Moment,
    ) -> bool {
        let (FileWait::SocketRead, Peer::Thread(thread), Some(id)) =
            (end.file.kind(), peer, end.peer)
        else {
            return false;
        };
        let awaited = self
            .span_at(thread, moment)
            .and_then(|span| self.awaited(span));
        awaited.is_some_and(|it| {
            it.files
                .contains(&AwaitedFile::new(FileWait::SocketRead, id))
        })
    }
}
