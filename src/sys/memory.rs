//! Reads another process's memory.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};

use super::files::Allowance;
use super::proc::Task;
use crate::model::Pid;

/// `/proc/PID/mem`. It goes on working where `process_vm_readv` is refused: under some seccomp
/// filters, and once a process has made itself non-dumpable.
pub struct MemoryFile {
    file: File,
    _allowance: Allowance,
}

impl MemoryFile {
    pub fn open(task: Task) -> Option<Self> {
        Some(Self {
            _allowance: Allowance::take()?,
            file: File::open(task.path("mem")).ok()?,
        })
    }
}

/// The memory that a thread sees.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub tid: Pid,
    pub fallback: Option<&'a MemoryFile>,
}

/// Memory that can be read, for what is to be tested without a process.
pub trait ReadMemory: Copy {
    /// Up to `length` bytes, in `buffer` if that has room.
    fn bytes_in(self, buffer: Vec<u8>, address: u64, length: usize) -> Vec<u8>;
}

impl ReadMemory for Remote<'_> {
    fn bytes_in(self, mut buffer: Vec<u8>, address: u64, length: usize) -> Vec<u8> {
        buffer.resize(length, 0);
        let read = self.read(address, &mut buffer);
        buffer.truncate(read);
        buffer
    }
}

impl Remote<'_> {
    pub fn of(tid: Pid) -> Self {
        let fallback = None;
        Self { tid, fallback }
    }

    /// Fills `buffer` up to the first page that can't be read, and returns how much that was.
    pub fn read(self, address: u64, buffer: &mut [u8]) -> usize {
        let remote = RemoteIoVec {
            base: address as usize,
            len: buffer.len(),
        };
        let tid = nix::unistd::Pid::from_raw(self.tid);
        let result = process_vm_readv(tid, &mut [IoSliceMut::new(buffer)], &[remote]);
        match (result, self.fallback) {
            (Err(Errno::EPERM | Errno::ENOSYS), Some(memory)) => {
                memory.file.read_at(buffer, address).unwrap_or(0)
            }
            _ => result.unwrap_or(0),
        }
    }

    /// Fills `buffer` with blocks of one size, in one call. Returns how many of them, from the
    /// first on, could be read.
    pub fn read_blocks(self, starts: &[u64], size: usize, buffer: &mut [u8]) -> usize {
        let runs = starts.chunk_by(|one, next| one.wrapping_add(size as u64) == *next);
        let remote = Vec::from_iter(runs.map(|run| RemoteIoVec {
            base: run[0] as usize,
            len: run.len() * size,
        }));
        let tid = nix::unistd::Pid::from_raw(self.tid);
        process_vm_readv(tid, &mut [IoSliceMut::new(buffer)], &remote).unwrap_or(0) / size
    }

    /// The bytes at each address, with few calls. Those that can't be read whole are empty.
    pub fn read_each(self, ranges: &[(u64, usize)]) -> Vec<Vec<u8>> {
        const MOST_IN_A_CALL: usize = 1024;
        let (tid, mut next) = (nix::unistd::Pid::from_raw(self.tid), 0);
        let mut all = Vec::from_iter(ranges.iter().map(|&(_, length)| vec![0; length]));
        while next < ranges.len() {
            let batch = next..ranges.len().min(next + MOST_IN_A_CALL);
            let remote = ranges[batch.clone()]
                .iter()
                .map(|&(base, len)| RemoteIoVec {
                    base: base as usize,
                    len,
                });
            let mut local =
                Vec::from_iter(all[batch.clone()].iter_mut().map(|it| IoSliceMut::new(it)));
            let mut left = process_vm_readv(tid, &mut local, &Vec::from_iter(remote)).unwrap_or(0);
            while next < batch.end && ranges[next].1 <= left {
                (left, next) = (left - ranges[next].1, next + 1);
            }
            if next < batch.end {
                all[next] = Vec::new();
                next += 1;
            }
        }
        all
    }

    /// Up to `length` bytes.
    pub fn bytes(self, address: u64, length: usize) -> Vec<u8> {
        self.bytes_in(vec![0; length], address, length)
    }

    /// Exactly `N` words.
    pub fn words<const N: usize>(self, address: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        let read = self.read(address, words.as_flattened_mut());
        (read == N * 8).then(|| words.map(u64::from_le_bytes))
    }
}
