//! A wait on a futex leads to a mutex's owner, a joined thread, or the thread that wakes it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Link, Moment, Peer, Via, WaitGraph};
use crate::model::record::{Lock, LockKind, ModuleKind};
use crate::model::recording::{Recording, Span};
use crate::model::waits::Wake;

/// Parts of the names of the functions that wait. The first to match decides.
const WAITERS: [(&str, FutexUse); 13] = [
    ("pthread_mutex_lock", FutexUse::PthreadMutex),
    ("pthread_mutex_timedlock", FutexUse::PthreadMutex),
    ("pthread_mutex_clocklock", FutexUse::PthreadMutex),
    ("pthread_mutex_cond_lock", FutexUse::PthreadMutex),
    ("pthread_cond_", FutexUse::PthreadCondition),
    ("pthread_rwlock_", FutexUse::OtherLock),
    ("lock_contended", FutexUse::OtherLock),
    ("read_contended", FutexUse::OtherLock),
    ("write_contended", FutexUse::OtherLock),
    ("lock_slow", FutexUse::OtherLock),
    ("runtime.lock2", FutexUse::OtherLock),
    ("sem_", FutexUse::Semaphore),
    ("pthread_barrier", FutexUse::Semaphore),
];
/// A function further out than this is not what waits: a signal handler has interrupted it.
const WAITER_DEPTH: usize = 4;
/// Bounds the search for the first frame outside the kernel.
const KERNEL_DEPTH: usize = 128;
/// Of the threads that take a lock before the waiter does, so many are gone through.
const MOST_TURNS: usize = 64;

/// What a waiter's stack says of its futex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FutexUse {
    PthreadMutex,
    PthreadCondition,
    /// One that records no owner.
    OtherLock,
    Semaphore,
    Unknown,
}

/// A process, and an address in it.
type Word = (u32, u64);

#[derive(Default)]
pub struct Futexes {
    /// By the waiter's innermost node.
    uses: FxHashMap<u32, FutexUse>,
    /// By waiter, in time order.
    wakes: FxHashMap<u32, Vec<Wake>>,
    /// The thread that has been seen to wake a word, or `None` if several have.
    usual_wakers: FxHashMap<Word, Option<u32>>,
    /// Each thread with each word that it ever waits on.
    waiters: FxHashSet<(u32, Word)>,
}

impl Futexes {
    pub fn new(recording: &Recording) -> Self {
        let mut futexes = Self::default();
        for wake in &recording.wakes {
            futexes.wakes.entry(wake.waiter).or_default().push(*wake);
        }
        (futexes.wakes.values_mut()).for_each(|wakes| wakes.sort_by_key(|wake| wake.since));
        for span in (recording.spans.iter()).filter(|span| recording.activity(span).lock.is_some())
        {
            (futexes.uses.entry(span.node)).or_insert_with(|| futex_use(recording, span.node));
            let word = futexes.word(recording, span).unwrap_or_default();
            futexes.waiters.insert((span.thread, word));
            let wakes = futexes
                .wakes
                .get(&span.thread)
                .map_or(&[][..], Vec::as_slice);
            let first = wakes.partition_point(|wake| wake.since < span.start);
            let during = wakes[first..]
                .iter()
                .take_while(|it| it.since < span.ticks().end);
            for wake in during.filter(|wake| wake.is_seen && wake.waker != 0) {
                let usual = futexes.usual_wakers.entry(word).or_insert(Some(wake.waker));
                usual.take_if(|usual| *usual != wake.waker);
            }
        }
        futexes
    }

    fn use_by(&self, span: &Span) -> FutexUse {
        (self.uses.get(&span.node).copied()).unwrap_or(FutexUse::Unknown)
    }

    fn word(&self, recording: &Recording, span: &Span) -> Option<Word> {
        let address = recording.activity(span).lock?.address;
        let is_pair = self.use_by(span) == FutexUse::PthreadCondition;
        let process = recording.threads[span.thread as usize].process;
        Some((process, if is_pair { address & !7 } else { address }))
    }
}

fn futex_use(recording: &Recording, node: u32) -> FutexUse {
    let in_kernel = |module: u32| recording.modules[module as usize].kind() == ModuleKind::Kernel;
    let names = || {
        (recording.frames(node).take(KERNEL_DEPTH))
            .skip_while(|node| in_kernel(node.module))
            .take(WAITER_DEPTH)
            .take_while(|node| recording.module(node).kind() != ModuleKind::Runtime)
            .filter_map(|node| recording.name(node))
            .flat_map(|name| &name.symbols)
    };
    let found = (WAITERS.iter()).find(|(part, _)| names().any(|it| it.name.contains(part)));
    found.map_or(FutexUse::Unknown, |(_, kind)| *kind)
}

impl<'a> WaitGraph<'a> {
    pub fn futex_use(&self, span: &Span) -> FutexUse {
        self.futexes.use_by(span)
    }

    /// The variable, if it is a global; otherwise its address.
    pub fn futex_name(&self, span: &Span) -> Option<String> {
        let address = || Some(format!("{:#x}", self.futexes.word(self.recording, span)?.1));
        self.futex_variable(span)
            .map(str::to_owned)
            .or_else(address)
    }

    pub fn futex_variable(&self, span: &Span) -> Option<&'a str> {
        let lock = self.recording.activity(span).lock?;
        if let Some(kind) = lock.kind().name() {
            let class = &self.recording.activity(span).target;
            return Some(if class.is_empty() { kind } else { class });
        }
        let name_at = |address| {
            let name = self.recording.names.get(&(lock.module, address));
            let name = name.filter(|name| lock.module != 0 && !name.nameless)?;
            Some(name.symbols[0].name.as_str())
        };
        let is_condition = self.futex_use(span) == FutexUse::PthreadCondition;
        let [new, old, pair] =
            (lock.condition_addresses()).map(|at| name_at(at).filter(|_| is_condition));
        let whole = [new, old]
            .into_iter()
            .flatten()
            .find(|name| !name.contains("+0x"));
        whole.or(pair).or_else(|| name_at(lock.module_address))
    }

    /// Any futex word can look like a held mutex, so the stack has to agree.
    pub fn mutex_owner(&self, span: &Span) -> Option<u32> {
        let owner = self.recording.activity(span).lock?.owner;
        let is_mutex = self.futex_use(span) == FutexUse::PthreadMutex;
        (owner != 0 && (is_mutex || self.runtime_lock(span).is_some())).then_some(owner)
    }

    /// If the span waits for one of a runtime's own locks.
    pub fn runtime_lock(&self, span: &Span) -> Option<Lock> {
        let lock = self.recording.activity(span).lock;
        lock.filter(|lock| lock.kind() != LockKind::Futex)
    }

    /// Threads are read one after another, so the holder of a runtime's lock may have been seen
    /// before it took that, or after it gave that up.
    pub(super) fn is_changing_hands(&self, span: &Span, moment: &mut Moment) -> bool {
        self.runtime_lock(span).is_some_and(|lock| {
            let holder = (lock.owner != 0).then(|| self.span_at(lock.owner, moment));
            let wanted = holder.flatten().map(|it| self.runtime_lock(it));
            wanted.is_none_or(|it| it.is_some_and(|it| it.address == lock.address))
        })
    }

    pub(super) fn joined_thread(&self, span: &Span) -> Option<u32> {
        let joined = self.recording.activity(span).lock?.joined;
        (joined != 0 && self.futex_use(span) == FutexUse::Unknown).then_some(joined)
    }

    pub(super) fn futex_link(&self, span: &Span, moment: &mut Moment) -> Option<Link<'a>> {
        let (via, (thread, is_certain)) = match (self.mutex_owner(span), self.joined_thread(span)) {
            _ if self.is_changing_hands(span, moment) => return None,
            (Some(owner), _) => (Via::Mutex, (owner, true)),
            (_, Some(joined)) => (Via::Child, (joined, true)),
            _ => (Via::Wake, self.first_waker(span, moment)?),
        };
        let peer = Peer::Thread(thread);
        Some(Link {
            via,
            peer,
            is_certain,
        })
    }

    /// The waker may itself be waiting its turn at the same lock. Then it is the one before that counts.
    fn first_waker(&self, span: &Span, moment: &mut Moment) -> Option<(u32, bool)> {
        let word = self.futexes.word(self.recording, span)?;
        let (mut waker, mut is_certain) = self.waker(span, word, moment)?;
        for _ in 0..MOST_TURNS {
            let may_wait = self.futexes.waiters.contains(&(waker, word));
            let waiting = may_wait.then(|| self.span_at(waker, moment)).flatten();
            let Some(span) =
                waiting.filter(|it| self.futexes.word(self.recording, it) == Some(word))
            else {
                return Some((waker, is_certain));
            };
            let (next, is_seen) = self.waker(span, word, moment)?;
            (waker, is_certain) = (next, is_certain && is_seen);
        }
        None
    }

    fn waker(&self, span: &Span, word: Word, moment: &mut Moment) -> Option<(u32, bool)> {
        match self.wake(span, moment) {
            Some(wake) if wake.waker != 0 => return Some((wake.waker, wake.is_seen)),
            None if self.awaited(span)?.has_timeout => return None,
            _ => {}
        }
        let usual = (*self.futexes.usual_wakers.get(&word)?)?;
        let is_alive = moment.is_within(self.family.thread_ticks(usual));
        (is_alive && usual != span.thread).then_some((usual, false))
    }

    /// Whether its timeout is what ends a wait on a futex. Of a thread's last wait that is unknown,
    /// since the end of its process may have.
    pub fn times_out(&self, span: &Span, moment: &mut Moment) -> bool {
        let is_main = self.family.main_thread(self.process_id(span.thread)) == Some(span.thread);
        self.recording.activity(span).lock.is_some()
            && self.awaited(span).is_some_and(|it| it.has_timeout)
            && (is_main || !self.is_last(span))
            && self.wake(span, moment).is_none()
    }

    /// What ended the wait, if it was not its timeout.
    pub(super) fn wake(&self, span: &Span, moment: &mut Moment) -> Option<&Wake> {
        let wakes = self.futexes.wakes.get(&span.thread)?;
        let wake = &wakes[moment
            .count_reached(wakes, |wake| wake.since)
            .checked_sub(1)?];
        (!moment.has_reached(wake.tick)).then_some(wake)
    }
}
