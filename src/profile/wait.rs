//! Says what a thread waits for.

use super::FrameKind;
use super::groups::or_unnamed;
use crate::model::record::{Activity, ModuleKind, State};
use crate::model::recording::{Recording, Span};

/// Parts of the names that C libraries give to the functions that wait for a pthread mutex.
const MUTEX_LOCKERS: [&str; 4] = [
    "pthread_mutex_lock",
    "pthread_mutex_timedlock",
    "pthread_mutex_clocklock",
    "pthread_mutex_cond_lock",
];
/// A locker further out than this is not what waits: a signal handler has interrupted it.
const LOCKER_DEPTH: usize = 4;
/// Bounds the search for the first frame outside the kernel.
const KERNEL_DEPTH: usize = 128;

/// The futex that a thread waits on.
#[derive(Clone, Debug, PartialEq)]
pub struct LockWait {
    /// The variable, if it is a global; otherwise its address.
    pub name: String,
    /// The id of the thread that holds it, where that is certain.
    pub owner: Option<u32>,
}

pub fn lock_of(recording: &Recording, span: &Span) -> Option<LockWait> {
    let lock = activity(recording, span).lock?;
    let global = recording.names.get(&(lock.module, lock.module_address));
    let symbol = global
        .filter(|name| lock.module != 0 && !name.nameless)
        .and_then(|name| name.symbols.first());
    Some(LockWait {
        name: symbol.map_or_else(|| format!("{:#x}", lock.address), |it| it.name.clone()),
        owner: owner_of(recording, span),
    })
}

/// Such as `read pipe:[4711]`, `futex journal_lock held by main` or `running`.
pub fn describe_wait(recording: &Recording, span: &Span) -> String {
    let activity = activity(recording, span);
    let mut words = match (activity.state(), activity.call.as_str()) {
        (State::Blocked, call) if !call.is_empty() => call.to_owned(),
        (State::DiskWait, call) if !call.is_empty() => format!("disk wait in {call}"),
        (state, _) => state.name().to_owned(),
    };
    if let Some(lock) = lock_of(recording, span) {
        words = format!("{words} {}", lock.name);
        if let Some(owner) = lock.owner {
            words = format!("{words} held by {}", thread_name(recording, owner));
        }
    } else if !activity.target.is_empty() {
        words = format!("{words} {}", activity.target);
    }
    words
}

/// Any futex word can look like a held mutex, so the stack has to agree.
pub(super) fn owner_of(recording: &Recording, span: &Span) -> Option<u32> {
    let owner = activity(recording, span).lock?.owner;
    if owner == 0 || owner as usize >= recording.threads.len() {
        return None;
    }
    let in_kernel = |module: u32| recording.modules[module as usize].kind() == ModuleKind::Kernel;
    recording
        .frames(span.node)
        .take(KERNEL_DEPTH)
        .skip_while(|node| in_kernel(node.module))
        .take(LOCKER_DEPTH)
        .filter_map(|node| recording.names.get(&(node.module, node.address)))
        .flat_map(|name| &name.symbols)
        .any(|symbol| MUTEX_LOCKERS.iter().any(|it| symbol.name.contains(it)))
        .then_some(owner)
}

pub(super) fn thread_name(recording: &Recording, thread: u32) -> &str {
    or_unnamed(&recording.threads[thread as usize].name)
}

pub(super) fn activity<'a>(recording: &'a Recording, span: &Span) -> &'a Activity {
    &recording.activities[span.activity as usize]
}

/// The innermost frame of a thread that is doing this.
pub(super) fn marker(activity: &Activity) -> Option<(String, FrameKind)> {
    let name = activity.state().name();
    match activity.state() {
        State::Running => None,
        State::Kernel => Some(("[kernel]".to_owned(), FrameKind::Marker)),
        State::Blocked | State::DiskWait if !activity.call.is_empty() => {
            Some((format!("[{name}: {}]", activity.call), FrameKind::Wait))
        }
        _ => Some((format!("[{name}]"), FrameKind::Wait)),
    }
}
