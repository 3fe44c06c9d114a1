//! Work that others wait for: a stage of a pipeline, a lock's holder, a server, or a producer.

use std::ops::Range;
use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};

use super::{Evidence, Finding, Kind, covered, in_function};
use crate::model::Tick;
use crate::model::record::LockKind;
use crate::model::recording::Span;
use crate::model::waits::{FileWait, SocketRole};
use crate::runtime::RuntimeWait;
use crate::waits::{FutexUse, Link, Moment, Naming, Peer, Via};

/// Beyond this, the findings rest on the earlier part of the recording.
const MOST_PIECES: usize = 2_000_000;

/// All the waits for one thing.
#[derive(Default)]
struct Cause<'a> {
    waiters: IndexSet<u32>,
    pipe_ends: IndexSet<FileWait>,
    places: IndexMap<Place, Waits<'a>>,
}

/// Those that lead to one place.
struct Waits<'a> {
    longest: Wait<'a>,
    ticks: Vec<Range<Tick>>,
}

/// The function in which a chain ends, or else in which it begins.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Place {
    function: Option<Rc<str>>,
    is_peers: bool,
}

#[derive(Clone)]
struct Wait<'a> {
    kind: Kind,
    /// The span and the link that the finding is about.
    waiter: &'a Span,
    link: Link<'a>,
    /// Where the chain ends, if at a thread.
    cause: Option<&'a Span>,
    ticks: Range<Tick>,
}

impl<'a> Evidence<'_, 'a> {
    pub(super) fn peers(&self) -> Vec<Finding> {
        let (graph, mut causes) = (self.graph, IndexMap::<_, Cause>::new());
        let is_of_interest = |span: &&Span| {
            let activity = graph.recording.activity(span);
            activity.lock.is_some()
                || activity
                    .awaited
                    .as_ref()
                    .is_some_and(|it| !it.files.is_empty())
        };
        let waits = graph
            .recording
            .spans
            .iter()
            .filter(is_of_interest)
            .flat_map(|span| {
                Moment::split(self.clip(span.ticks()), move |moment| {
                    (span, self.wait(span, moment))
                })
            });
        for (count, (ticks, (span, wait))) in waits.enumerate() {
            if count == MOST_PIECES && self.window.len() > 1 {
                return self.peers_before(ticks.start);
            }
            let Some(wait) = wait.map(|wait| Wait { ticks, ..wait }) else {
                continue;
            };
            let cause = causes.entry((wait.kind, self.subject(&wait))).or_default();
            cause.waiters.insert(span.thread);
            if let Via::File(end) = wait.link.via {
                cause.pipe_ends.insert(end.file.kind());
            }
            let place = Place {
                function: self.function(wait.cause.unwrap_or(span)),
                is_peers: wait.cause.is_some(),
            };
            let waits = cause.places.entry(place).or_insert_with(|| Waits {
                longest: wait.clone(),
                ticks: Vec::new(),
            });
            waits.ticks.push(wait.ticks.clone());
            if wait.ticks.len() > waits.longest.ticks.len() {
                waits.longest = wait;
            }
        }
        causes
            .into_values()
            .filter_map(|it| self.explain(it))
            .collect()
    }

    /// Shares are then of that part, and the sentences say so.
    fn peers_before(&self, reached: Tick) -> Vec<Finding> {
        let Range { start, end } = self.window;
        let length = reached
            .saturating_sub(start)
            .clamp((end - start).div_ceil(16), (end - start) / 2);
        let earlier = Evidence {
            window: start..start + length,
            ..self.clone()
        };
        let (mut findings, note) = (
            earlier.peers(),
            " Only the start of the recording was gone through.",
        );
        for finding in findings.iter_mut().filter(|it| !it.text.ends_with(note)) {
            finding.text += note;
        }
        findings
    }

    fn wait(&self, span: &'a Span, moment: &mut Moment) -> Option<Wait<'a>> {
        let graph = self.graph;
        let kind = self.kind(span, graph.link(span, moment)?)?;
        let chain = graph.chain(span, moment);
        // Whoever waits for an idle thread has nothing to do either.
        chain
            .cause
            .is_none_or(|it| !graph.is_idle(it) || self.waits_in(it, RuntimeWait::Sleep))
            .then_some(())?;
        let is_stage = |(span, link): &&(&Span, Link)| self.kind(span, *link) == Some(Kind::Stage);
        let &(waiter, link) = match kind {
            Kind::Stage => chain.links.iter().rfind(is_stage)?,
            _ => chain.links.first()?,
        };
        let is_outside = matches!(chain.links.last()?.1.peer, Peer::Holders | Peer::Process(_));
        (chain.cause.is_some() || is_outside).then_some(Wait {
            kind,
            waiter,
            link,
            cause: chain.cause,
            ticks: 0..0,
        })
    }

    /// `None` for a wait that is no news: a parent's for its child, a server's for a request, or one
    /// whose other end lies unused in the same process.
    fn kind(&self, span: &Span, link: Link) -> Option<Kind> {
        let (graph, own) = (self.graph, self.graph.process_id(span.thread));
        let is_root =
            || graph.family.life_id(own) == 1 && graph.family.main_thread(own) == Some(span.thread);
        let is_for_child = graph
            .peer_process(link.peer)
            .is_some_and(|it| graph.family.is_child(it, own));
        match link.via {
            Via::Mutex => Some(match graph.runtime_lock(span).map(|lock| lock.kind()) {
                Some(LockKind::Gil | LockKind::Gvl) => Kind::Gil,
                _ => Kind::Lock,
            }),
            Via::File(end) => match (end.file.kind(), end.role()) {
                (FileWait::Lock, _) => Some(Kind::Lock),
                (FileWait::SocketRead, SocketRole::Accepted) => None,
                _ if link.peer == Peer::Process(own) => None,
                (FileWait::SocketRead | FileWait::SocketWrite, _) => Some(Kind::Peer),
                (FileWait::PipeRead, _) if is_for_child => None,
                _ if link.peer == Peer::Holders && end.holders.iter().any(|it| it.process != 0) => {
                    None
                }
                _ => Some(Kind::Stage),
            },
            Via::Wake => match graph.futex_use(span) {
                FutexUse::PthreadMutex | FutexUse::OtherLock => Some(Kind::Lock),
                _ if self.waits_in(span, RuntimeWait::Lock) => Some(Kind::Lock),
                _ => is_root().then_some(Kind::Handoff),
            },
            Via::Child => None,
        }
    }

    /// What the waits of one finding have in common.
    fn subject(&self, wait: &Wait) -> (String, Option<Peer>) {
        let process = self.graph.peer_process(wait.link.peer).map(Peer::Process);
        match (wait.kind, wait.link.via) {
            (Kind::Stage, Via::File(end)) if process.is_none() => {
                (end.file.id.inode.to_string(), None)
            }
            (Kind::Stage, _) => (String::new(), process),
            (_, Via::File(end)) => (
                end.name.clone(),
                process.filter(|_| end.role() == SocketRole::None && end.file.is_socket()),
            ),
            _ => {
                let own = Peer::Process(self.graph.process_id(wait.waiter.thread));
                // Each waiter for such a lock has a futex of its own.
                let name = match self.waits_in(wait.waiter, RuntimeWait::Lock) {
                    true => self.function(wait.waiter).map(|it| it.to_string()),
                    false => self.graph.futex_name(wait.waiter),
                };
                (name.unwrap_or_default(), Some(own))
            }
        }
    }

    fn explain(&self, cause: Cause) -> Option<Finding> {
        let all = cause.places.values().flat_map(|it| &it.ticks);
        let periods = covered(all.cloned().collect());
        self.is_notable(periods).then_some(())?;
        // The example is from the place that the sentence names, or its peer might be another.
        let places = (cause.places.into_iter())
            .map(|(place, waits)| ((covered(waits.ticks), place), waits.longest));
        let ((spent, Place { function, is_peers }), example) =
            places.max_by(|a, b| a.0.cmp(&b.0))?;
        let Wait {
            kind,
            waiter,
            link,
            ticks,
            ..
        } = example;
        let function = function.as_deref();
        let (place, share) = (in_function(function), self.share(periods));
        let (waits, caller) = match cause.waiters.len() {
            1 => (
                format!("{} waits", self.who(cause.waiters[0], ticks.start)),
                self.function(waiter),
            ),
            count => (
                format!("{count} threads wait"),
                self.function(waiter).filter(|_| kind != Kind::Stage),
            ),
        };
        let waits = format!("{waits} {share}{}", in_function(caller.as_deref()));
        let peer = self.peer_in_words(waiter, link, ticks.start);
        let doubt = if link.is_certain { "" } else { "probably " };
        let is_direct = matches!((link.peer, example.cause), (Peer::Thread(peer), Some(end)) if peer == end.thread);
        let spends = match (is_peers, is_direct) {
            (false, _) => self.advice(link),
            (true, true) => format!(", which spends {}{place}", self.time(spent)),
            (true, false) => format!(
                "; {} of that goes to the end of the chain of waits{}{place}",
                self.time(spent),
                if place.is_empty() { "" } else { "," }
            ),
        };
        let text = match (kind, link.via) {
            (Kind::Stage, _) if cause.pipe_ends.len() > 1 && is_direct && is_peers => format!(
                "both ends of the pipeline wait for {peer}, which spends {}{place}",
                self.share(spent)
            ),
            (Kind::Lock | Kind::Gil, via) => {
                let lock = match (via, self.graph.futex_variable(waiter)) {
                    (_, Some(name)) if kind == Kind::Gil => format!("the {name}"),
                    (Via::File(end), _) => format!("the lock on {}", end.name),
                    (_, Some(name)) => format!("the lock {name}"),
                    _ => "a lock".to_owned(),
                };
                let holder = match link.peer {
                    Peer::Thread(it) => self.graph.span_at(it, &mut Moment::at(ticks.start)),
                    _ => None,
                };
                let rest = match (is_peers, holder) {
                    (true, _) if is_direct => {
                        format!(", whose holder {doubt}spends {}{place}", self.time(spent))
                    }
                    (true, _) => spends,
                    (false, Some(holder)) => format!(
                        ", whose holder {doubt}waits too{}",
                        in_function(self.function(holder).as_deref())
                    ),
                    (false, None) => format!(", held by {peer}{spends}"),
                };
                format!("{waits} for {lock}{rest}")
            }
            (Kind::Peer, Via::File(end)) if peer.is_empty() => format!("{waits} for {}", end.name),
            (Kind::Peer, Via::File(end)) if end.role() == SocketRole::Client => {
                format!("{waits} for {}, {doubt}served by {peer}{spends}", end.name)
            }
            (Kind::Handoff, _) if spent * 5 < periods * 2 => return None,
            _ => format!("{waits} {doubt}for {peer}{spends}"),
        };
        self.finding(kind, periods, function, text)
    }

    fn peer_in_words(&self, waiter: &Span, link: Link, tick: Tick) -> String {
        let (graph, family, moment) = (self.graph, &self.graph.family, &mut Moment::at(tick));
        let (Some(process), own) = (
            graph.peer_process(link.peer),
            graph.process_id(waiter.thread),
        ) else {
            return graph.peer_name(waiter, link, Naming::Command, moment);
        };
        let label = family.label(process, moment);
        // A fork has its parent's command line.
        let kin = match process != own && label == family.label(own, moment) {
            true if family.is_child(process, own) => "its child ",
            true if family.is_child(own, process) => "its parent ",
            true => "another ",
            false => "",
        };
        let process = format!("{kin}`{label}`");
        match link.peer {
            Peer::Thread(thread) => self.thread_of(thread, tick, &process),
            _ => process,
        }
    }

    /// How to see what a peer does that is not a target.
    pub(super) fn advice(&self, link: Link) -> String {
        let Via::File(end) = link.via else {
            return String::new();
        };
        let outside = end.holders.iter().filter(|holder| holder.process == 0);
        let pids = Vec::from_iter(outside.take(3).map(|holder| holder.pid));
        match pids.is_empty() {
            true => String::new(),
            false => format!(
                ", which {} would include",
                self.graph.command_to_include("attach", &pids)
            ),
        }
    }
}
