//! The small files of `/proc`, read as bytes: names in them need not be UTF-8.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::str::FromStr;
use std::sync::LazyLock;

use super::files::{Allowance, note_failure};
use crate::arch::{CALL_INSTRUCTION, Call};
use crate::model::Pid;
use crate::model::text::printable_bytes;

/// A thread's files. Each is kept open between reads while descriptors are plentiful.
pub struct TaskFiles {
    pub task: Task,
    open: [Option<(File, Allowance)>; 5],
}

#[derive(Clone, Copy)]
enum Name {
    Schedstat,
    Stat,
    Syscall,
    Status,
    Io,
}

/// A thread of a process.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub pid: Pid,
    pub tid: Pid,
}

/// The fields of a thread's `stat` that the engine uses.
#[derive(Clone, Debug, PartialEq)]
pub struct Stat {
    pub name: String,
    pub state: u8,
    pub parent: Pid,
    pub is_kernel_thread: bool,
    pub is_exiting: bool,
    /// It has forked and not called exec.
    pub is_copy_of_parent: bool,
    pub faults: u64,
    pub user_ticks: u64,
    pub system_ticks: u64,
    pub virtual_size: u64,
    pub resident_pages: u64,
    /// The main thread's first sp; 0 if hidden.
    pub stack_start: u64,
    pub cpu: usize,
}

/// A thread has not run for as long as this stays equal.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RunCount {
    pub run_ns: u64,
    pub queued_ns: u64,
    pub switches: u64,
}

/// Where a thread that is not running entered the kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelEntry {
    /// The number and the arguments; `None` outside a system call, as in a page fault.
    pub call: Option<(i64, [u64; 6])>,
    pub sp: u64,
    pub pc: u64,
}

/// From a thread's `io`. A read or a write counts once it has returned; `send` and `recv` never do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct IoCount {
    pub reads: u64,
    pub writes: u64,
    pub bytes_written: u64,
}

/// A `status` file.
pub struct Status(String);

/// `/proc/loadavg`.
pub struct RunQueue(Option<File>);

impl RunQueue {
    pub fn open() -> Self {
        Self(File::open("/proc/loadavg").ok())
    }

    /// How many threads of the whole machine are running or waiting for a CPU, the caller included.
    pub fn length(&self) -> Option<usize> {
        let mut buffer = [0; 128];
        let length = self.0.as_ref()?.read_at(&mut buffer, 0).ok()?;
        let text = str::from_utf8(&buffer[..length]).ok()?;
        // A sandbox may give zeros.
        text.split([' ', '/'])
            .nth(3)?
            .parse()
            .ok()
            .filter(|&it| it > 0)
    }
}

impl RunCount {
    /// Time on a CPU or waiting for one.
    pub fn runnable_ns(self) -> u64 {
        self.run_ns.saturating_add(self.queued_ns)
    }
}

impl KernelEntry {
    pub fn is_at_same_place(&self, other: &Self) -> bool {
        (self.sp, self.pc) == (other.sp, other.pc)
    }

    /// A call that will be restarted may have its pc set back already.
    pub fn fits_stop_at(&self, sp: u64, pc: u64) -> bool {
        sp == self.sp && self.pc.wrapping_sub(pc) <= CALL_INSTRUCTION.len() as u64
    }

    pub fn as_call(&self) -> Option<Call> {
        let (number, arguments) = self.call?;
        Some(Call {
            number,
            arguments,
            pc: self.pc,
            sp: self.sp,
            result: 0,
        })
    }
}

impl Task {
    pub fn leader(pid: Pid) -> Self {
        Self { pid, tid: pid }
    }

    /// The sampler's main thread.
    pub fn own() -> Self {
        Self::leader(std::process::id() as Pid)
    }

    pub fn path(self, name: &str) -> String {
        format!("/proc/{}/task/{}/{name}", self.pid, self.tid)
    }

    pub fn stat(self) -> io::Result<Stat> {
        TaskFiles::new(self).stat()
    }

    pub fn status(self) -> io::Result<Status> {
        Status::read(&self.path("status"))
    }

    /// The start of its command line, with a zero after each word.
    pub fn command_line(self, most: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; most];
        let length = File::open(self.path("cmdline"))?.read(&mut bytes)?;
        bytes.truncate(length);
        Ok(bytes)
    }
}

impl TaskFiles {
    pub fn new(task: Task) -> Self {
        let open = Default::default();
        Self { task, open }
    }

    pub fn stat(&mut self) -> io::Result<Stat> {
        parse_stat(self.read(Name::Stat, &mut [0; 1024])?).ok_or_else(malformed)
    }

    pub fn schedstat(&mut self) -> io::Result<RunCount> {
        parse_schedstat(self.read(Name::Schedstat, &mut [0; 80])?).ok_or_else(malformed)
    }

    /// `None` if the thread is running.
    pub fn entry(&mut self) -> io::Result<Option<KernelEntry>> {
        Ok(parse_syscall(self.read(Name::Syscall, &mut [0; 256])?))
    }

    pub fn status(&mut self) -> io::Result<Status> {
        const USUAL_LIMIT: usize = 4096;
        match self.read(Name::Status, &mut [0; USUAL_LIMIT])? {
            cut if cut.len() == USUAL_LIMIT => self.task.status(),
            whole => Ok(Status::of(whole)),
        }
    }

    pub fn io(&mut self) -> Option<IoCount> {
        let fields = Status::of(self.read(Name::Io, &mut [0; 256]).ok()?);
        Some(IoCount {
            reads: fields.number("syscr")?,
            writes: fields.number("syscw")?,
            bytes_written: fields.number("wchar")?,
        })
    }

    /// For a thread that is not expected to run soon.
    pub fn keep_only_schedstat(&mut self) {
        self.open[1..].fill_with(|| None);
    }

    fn read<'a>(&mut self, name: Name, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let length = match &mut self.open[name as usize] {
            Some((file, _)) => file.read_at(buffer, 0)?,
            closed => {
                let name = ["schedstat", "stat", "syscall", "status", "io"][name as usize];
                let file = File::open(self.task.path(name)).inspect_err(note_failure)?;
                let length = file.read_at(buffer, 0)?;
                *closed = Allowance::take().map(|allowance| (file, allowance));
                length
            }
        };
        Ok(&buffer[..length])
    }
}

impl Status {
    /// Reads any file of `Name: value` lines.
    pub fn read(path: &str) -> io::Result<Self> {
        read_bytes(path).map(|bytes| Self::of(&bytes))
    }

    fn of(bytes: &[u8]) -> Self {
        Self(String::from_utf8_lossy(bytes).into_owned())
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        let mut lines = self.0.rsplit('\n');
        lines.find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
    }

    /// The first number of a field.
    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.field(name)?.split_whitespace().next()?.parse().ok()
    }

    /// Whether a bit is set in a hexadecimal mask such as `CapEff`.
    pub fn has_bit(&self, name: &str, bit: u32) -> bool {
        let mask = self.field(name).map(|hex| u64::from_str_radix(hex, 16));
        matches!(mask, Some(Ok(mask)) if mask.checked_shr(bit).unwrap_or(0) & 1 == 1)
    }

    /// The letter that `stat` gives too.
    pub fn state(&self) -> Option<u8> {
        self.field("State")?.bytes().next()
    }

    /// How often the thread has left a CPU: to sleep or stop, and because it was preempted.
    pub fn switches(&self) -> (u64, u64) {
        let count = |name| self.number(name).unwrap_or(0);
        (
            count("voluntary_ctxt_switches"),
            count("nonvoluntary_ctxt_switches"),
        )
    }

    /// The thread's id as its own pid namespace numbers it.
    pub fn inner_id(&self) -> Option<Pid> {
        self.field("NSpid")?.split_whitespace().last()?.parse().ok()
    }

    /// The same for its process.
    pub fn inner_pid(&self) -> Option<Pid> {
        self.field("NStgid")?
            .split_whitespace()
            .last()?
            .parse()
            .ok()
    }

    /// Stands in for `schedstat` on a kernel without it.
    pub fn run_count(&self) -> RunCount {
        let (sleeps, preemptions) = self.switches();
        RunCount {
            switches: (sleeps + preemptions) * 2 + u64::from(self.state() == Some(b'R')),
            ..RunCount::default()
        }
    }
}

/// The threads that a process has now.
pub fn threads(pid: Pid) -> Vec<Pid> {
    numbered_entries(&format!("/proc/{pid}/task")).collect()
}

/// The processes that exist now.
pub fn processes() -> Vec<Pid> {
    numbered_entries("/proc").collect()
}

/// Whether `schedstat` exists and counts.
pub fn has_schedstat() -> bool {
    static HAS: LazyLock<bool> = LazyLock::new(|| {
        (TaskFiles::new(Task::own()).schedstat()).is_ok_and(|count| count.switches > 0)
    });
    *HAS
}

/// A number from `/proc/sys/kernel`.
pub fn kernel_setting(name: &str) -> Option<i64> {
    let text = read_text(&format!("/proc/sys/kernel/{name}")).ok()?;
    text.trim().parse().ok()
}

pub(super) fn numbered_entries(directory: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = std::fs::read_dir(directory)
        .inspect_err(note_failure)
        .into_iter()
        .flatten()
        .flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn read_bytes(path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)
        .inspect_err(note_failure)?
        .take(1 << 16)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn read_text(path: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(path)?).into_owned())
}

fn malformed() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

fn parse_stat(bytes: &[u8]) -> Option<Stat> {
    const EXITING: u64 = 0x4;
    const FORKED_WITHOUT_EXEC: u64 = 0x40;
    const KERNEL_THREAD: u64 = 0x0020_0000;
    let open = bytes.iter().position(|&byte| byte == b'(')?;
    let close = bytes.iter().rposition(|&byte| byte == b')')?;
    let rest = str::from_utf8(&bytes[close + 1..]).ok()?;
    let mut fields = [""; 37];
    for (slot, field) in fields.iter_mut().zip(rest.split_ascii_whitespace()) {
        *slot = field;
    }
    // Numbered as in proc_pid_stat(5).
    let number = |field: usize| fields[field - 3].parse::<u64>().ok();
    Some(Stat {
        name: printable_bytes(bytes.get(open + 1..close)?),
        state: *fields[0].as_bytes().first()?,
        parent: number(4)? as Pid,
        is_kernel_thread: number(9)? & KERNEL_THREAD != 0,
        is_exiting: number(9)? & EXITING != 0,
        is_copy_of_parent: number(9)? & FORKED_WITHOUT_EXEC != 0,
        faults: number(10)?.wrapping_add(number(12)?),
        user_ticks: number(14)?,
        system_ticks: number(15)?,
        virtual_size: number(23)?,
        resident_pages: number(24)?,
        stack_start: number(28)?,
        cpu: number(39)? as usize,
    })
}

fn parse_schedstat(bytes: &[u8]) -> Option<RunCount> {
    let mut fields = str::from_utf8(bytes).ok()?.split_ascii_whitespace();
    let mut next = || fields.next()?.parse().ok();
    Some(RunCount {
        run_ns: next()?,
        queued_ns: next()?,
        switches: next()?,
    })
}

fn parse_syscall(bytes: &[u8]) -> Option<KernelEntry> {
    let mut fields = str::from_utf8(bytes).ok()?.split_ascii_whitespace();
    let number: i64 = fields.next()?.parse().ok()?;
    let mut next = || u64::from_str_radix(fields.next()?.strip_prefix("0x")?, 16).ok();
    let call = match number {
        ..0 => None,
        _ => Some((
            number,
            [next()?, next()?, next()?, next()?, next()?, next()?],
        )),
    };
    let (sp, pc) = (next()?, next()?);
    Some(KernelEntry { call, sp, pc })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all_damage;

    const STAT: &[u8] =
        b"7 (a) R\xff (b) S 1 7 7 0 -1 4194560 90 0 2 0 5 6 0 0 20 0 1 0 99 8192 3 \
        18446744073709551615 1 2 4096 0 0 0 0 0 0 0 0 0 17 1 0 0 0 0 0\n";

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let stat = parse_stat(STAT).unwrap();
        assert_eq!((stat.name.as_str(), stat.state), ("a) R\\xff (b", b'S'));
        assert_eq!((stat.faults, stat.stack_start, stat.cpu), (92, 4096, 1));
    }

    #[test]
    fn the_three_shapes_of_syscall() {
        assert_eq!(parse_syscall(b"running\n"), None);
        let outside = parse_syscall(b"-1 0x10 0x20\n").unwrap();
        assert_eq!((outside.call, outside.sp, outside.pc), (None, 16, 32));
        let inside = parse_syscall(b"7 0x1 0x2 0x3 0x4 0x5 0x6 0x10 0x20\n").unwrap();
        assert_eq!(inside.call, Some((7, [1, 2, 3, 4, 5, 6])));
    }

    #[test]
    fn damaged_text_gives_only_printable_names() {
        for_all_damage(STAT, |bytes| {
            let _ = (parse_schedstat(bytes), parse_syscall(bytes));
            assert!(parse_stat(bytes).is_none_or(|stat| !stat.name.contains(char::is_control)));
        });
    }
}
