//! Which descriptors hold a lock that is in a waiter's way.

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;

use super::descriptors::Opening;
use crate::model::waits::FileId;
use crate::sys::clock;
use crate::sys::descriptor::Descriptor;
use crate::sys::memory::Remote;
use crate::sys::proc::Task;

/// The locks on each file, and when they were read. All of a file's waiters have it open, so one
/// reading must serve them all.
#[derive(Default)]
pub struct HeldLocks(FxHashMap<FileId, (u64, Vec<(Opening, FileLock)>)>);

impl HeldLocks {
    /// `/proc/locks` names the process that took a lock, which may be gone. `fdinfo` shows who has it.
    pub fn read_unless_newer(&mut self, id: FileId, openings: &[Opening], time: u64) {
        if self.0.get(&id).is_some_and(|(read_at, _)| *read_at >= time) {
            return;
        }
        let (read_at, mut held) = (clock::now(), Vec::new());
        for &opening in openings {
            let text = Task::leader(opening.pid).descriptor(opening.fd).info_text();
            let locks = text.iter().flat_map(|it| it.lines());
            held.extend(locks.filter_map(|line| Some((opening, FileLock::parse(line)?))));
        }
        self.0.insert(id, (read_at, held));
    }

    pub fn in_the_way(&self, id: FileId, wanted: &FileLock, own: Descriptor) -> Vec<Opening> {
        let held = self.0.get(&id).into_iter().flat_map(|(_, held)| held);
        let is_in_the_way = |(opening, lock): &&(Opening, FileLock)| {
            let is_own_process = opening.pid == own.task.pid;
            !(is_own_process && opening.fd == own.number)
                && wanted.conflicts_with(lock, is_own_process)
        };
        held.filter(is_in_the_way).map(|it| it.0).collect()
    }

    pub fn forget(&mut self, id: FileId) {
        self.0.remove(&id);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// A lock that is held or asked for.
#[derive(Clone, Debug, PartialEq)]
pub struct FileLock {
    family: Family,
    is_exclusive: bool,
    bytes: RangeInclusive<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Family {
    Flock,
    Posix,
    OpenFile,
}

impl FileLock {
    /// What a call that blocks asks for.
    pub fn requested(number: i64, arguments: &[u64; 6], remote: Remote) -> Option<Self> {
        let family = match (number, arguments[1] as i32) {
            (libc::SYS_flock, operation) => {
                return Some(Self {
                    family: Family::Flock,
                    is_exclusive: operation & libc::LOCK_EX != 0,
                    bytes: 0..=u64::MAX,
                });
            }
            (libc::SYS_fcntl, libc::F_SETLKW) => Family::Posix,
            (libc::SYS_fcntl, libc::F_OFD_SETLKW) => Family::OpenFile,
            _ => return None,
        };
        let [kind_and_whence, start, length] = remote.words(arguments[2])?;
        let is_absolute = i32::from((kind_and_whence >> 16) as u16) == libc::SEEK_SET;
        Some(Self {
            family,
            is_exclusive: i32::from(kind_and_whence as u16) == libc::F_WRLCK,
            bytes: match length as i64 {
                0 if is_absolute => start..=u64::MAX,
                1.. if is_absolute => start..=start.saturating_add(length - 1),
                _ => 0..=u64::MAX,
            },
        })
    }

    fn conflicts_with(&self, held: &Self, is_own_process: bool) -> bool {
        let may_meet = match (self.family, held.family) {
            (Family::Flock, _) | (_, Family::Flock) => self.family == held.family,
            (Family::Posix, Family::Posix) => !is_own_process,
            _ => true,
        };
        let overlap =
            self.bytes.start() <= held.bytes.end() && held.bytes.start() <= self.bytes.end();
        may_meet && overlap && (self.is_exclusive || held.is_exclusive)
    }

    /// Such as `lock: 1: POSIX ADVISORY WRITE 4711 08:01:1234 0 EOF`.
    fn parse(line: &str) -> Option<Self> {
        let words = Vec::from_iter(line.strip_prefix("lock:")?.split_whitespace());
        let [_, family, _, kind, _, _, first, last] = words[..] else {
            return None;
        };
        Some(Self {
            family: match family {
                "FLOCK" => Family::Flock,
                "POSIX" => Family::Posix,
                "OFDLCK" => Family::OpenFile,
                _ => return None,
            },
            is_exclusive: kind == "WRITE",
            bytes: first.parse().ok()?..=last.parse().unwrap_or(u64::MAX),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all_damage;

    #[test]
    fn a_damaged_line_is_a_lock_or_nothing() {
        let line = b"lock:\t1: OFDLCK ADVISORY  WRITE -1 08:01:1234 18446744073709551615 EOF";
        let sound = FileLock::parse(str::from_utf8(line).unwrap()).unwrap();
        for_all_damage(line, |bytes| {
            if let Some(lock) = FileLock::parse(&String::from_utf8_lossy(bytes)) {
                assert_eq!(
                    lock.conflicts_with(&sound, true),
                    sound.conflicts_with(&lock, true)
                );
            }
        });
    }

    #[test]
    fn only_a_lock_that_is_in_the_way_counts() {
        let lock = |text: &str| {
            let [family, kind, bytes] = text.splitn(3, ' ').collect::<Vec<_>>()[..] else {
                unreachable!()
            };
            FileLock::parse(&format!(
                "lock:\t1: {family}  ADVISORY  {kind} 7 0:1:2 {bytes}"
            ))
            .unwrap()
        };
        for (wanted, held, is_own, expected) in [
            ("FLOCK WRITE 0 EOF", "FLOCK READ 0 EOF", true, true),
            ("FLOCK READ 0 EOF", "FLOCK READ 0 EOF", false, false),
            ("FLOCK WRITE 0 EOF", "POSIX WRITE 0 EOF", false, false),
            ("POSIX WRITE 5 9", "POSIX WRITE 9 EOF", false, true),
            ("POSIX WRITE 5 9", "POSIX WRITE 10 EOF", false, false),
            ("POSIX WRITE 5 9", "POSIX WRITE 0 EOF", true, false),
            ("POSIX READ 5 9", "OFDLCK WRITE 0 5", true, true),
        ] {
            assert_eq!(
                lock(wanted).conflicts_with(&lock(held), is_own),
                expected,
                "{wanted}, {held}"
            );
        }
    }
}
