//! Parses the records of the events that `events.rs` opens.

use perf_event_open_sys::bindings as abi;

use crate::arch::{self, SP};
use crate::model::Pid;
use crate::model::observation::{Region, StackCopy};
use crate::model::runtime::RuntimeStack;
use crate::model::text::printable_bytes;
use crate::sys::proc::Task;

/// Every record but a sample ends with a pid, a tid and a time.
const TRAILER: usize = 16;

#[derive(Debug)]
pub enum Record {
    Sample {
        tid: Pid,
        period_ns: u64,
        /// `None` if the thread has no 64-bit user state, as when it is exiting.
        copy: Option<Box<StackCopy>>,
    },
    Mapped(Pid, Region),
    Named {
        task: Task,
        name: String,
        is_exec: bool,
    },
    Born {
        task: Task,
        parent: Task,
    },
    Ended(Task),
    Lost(u64),
    Throttled,
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    fn word(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes(8)?.first_chunk()?))
    }

    fn words(&mut self, count: u64) -> Option<Vec<u64>> {
        (0..count).map(|_| self.word()).collect()
    }

    fn halves(&mut self) -> Option<(u32, u32)> {
        self.word().map(|word| (word as u32, (word >> 32) as u32))
    }

    fn task(&mut self) -> Option<Task> {
        let (pid, tid) = self.halves()?;
        Some(Task {
            pid: pid as Pid,
            tid: tid as Pid,
        })
    }

    fn text(&self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

/// A record and its time; `None` for one of no interest.
pub fn parse(bytes: &[u8]) -> Option<(u64, Record)> {
    let mut fields = Fields(bytes);
    let (kind, flags) = fields.halves()?;
    if kind == abi::PERF_RECORD_SAMPLE {
        let (tid, time, period_ns) = (fields.task()?.tid, fields.word()?, fields.word()?);
        let copy = parse_stack(fields);
        return Some((
            time,
            Record::Sample {
                tid,
                period_ns,
                copy,
            },
        ));
    }
    let mut trailer = Fields(fields.0.split_off(fields.0.len().checked_sub(TRAILER)?..)?);
    let (_, time) = (trailer.task()?, trailer.word()?);
    let record = match kind {
        abi::PERF_RECORD_MMAP2 => Record::Mapped(fields.task()?.pid, parse_region(fields)?),
        abi::PERF_RECORD_COMM => Record::Named {
            task: fields.task()?,
            name: printable_bytes(fields.text()),
            is_exec: flags & abi::PERF_RECORD_MISC_COMM_EXEC != 0,
        },
        abi::PERF_RECORD_FORK | abi::PERF_RECORD_EXIT => {
            let ((pid, parent_pid), (tid, parent_tid)) = (fields.halves()?, fields.halves()?);
            let [task, parent] = [(pid, tid), (parent_pid, parent_tid)].map(|(pid, tid)| Task {
                pid: pid as Pid,
                tid: tid as Pid,
            });
            match kind {
                abi::PERF_RECORD_FORK => Record::Born { task, parent },
                _ => Record::Ended(task),
            }
        }
        abi::PERF_RECORD_LOST => Record::Lost(*fields.words(2)?.last()?),
        abi::PERF_RECORD_THROTTLE => Record::Throttled,
        _ => return None,
    };
    Some((time, record))
}

fn parse_region(mut fields: Fields) -> Option<Region> {
    let (start, length, file_offset) = (fields.word()?, fields.word()?, fields.word()?);
    let (device, inode) = (fields.halves()?, fields.word()?);
    // The inode's generation, the protection and the flags.
    fields.bytes(16)?;
    Some(Region {
        range: start..start.checked_add(length)?,
        file_offset: if inode == 0 { 0 } else { file_offset },
        device,
        inode,
        path: Vec::from(if fields.text() == b"//anon" {
            &[]
        } else {
            fields.text()
        }),
    })
}

fn parse_stack(mut fields: Fields) -> Option<Box<StackCopy>> {
    let count = fields.word()?;
    let mut kernel_frames = fields.words(count)?;
    kernel_frames.retain(|&address| address < abi::PERF_CONTEXT_MAX);
    if fields.word()? != u64::from(abi::PERF_SAMPLE_REGS_ABI_64) {
        return None;
    }
    let registers = arch::from_perf(&fields.words(arch::PERF_REGISTERS.count_ones().into())?)?;
    let reserved = fields.word()?;
    let stack = fields.bytes(reserved)?;
    let filled = stack
        .get(..fields.word()? as usize)
        .filter(|stack| !stack.is_empty())?;
    let mut copy = StackCopy::new(registers, vec![(registers.get(SP)?, filled.to_vec())]);
    copy.is_from_kernel = true;
    (copy.kernel_frames, copy.is_unchecked) = (kernel_frames, true);
    // By now they are those of another moment.
    copy.runtime = Some(RuntimeStack::NOT_READ);
    Some(Box::new(copy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all_damage;

    fn sample() -> Vec<u8> {
        let registers = vec![0x5000; arch::PERF_REGISTERS.count_ones() as usize];
        let chain = [2, abi::PERF_CONTEXT_KERNEL, 0xffff_ffff_8100_0000];
        let head = [abi::PERF_RECORD_SAMPLE.into(), 8 << 32 | 7, 99, 10];
        let words = [&head[..], &chain, &[2], &registers, &[16, 1, 2, 8]].concat();
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    #[test]
    fn a_sample_keeps_only_the_stack_that_was_filled() {
        let Some((
            99,
            Record::Sample {
                tid: 8,
                period_ns: 10,
                copy: Some(copy),
            },
        )) = parse(&sample())
        else {
            panic!("not a sample");
        };
        assert_eq!(copy.pieces, [(0x5000, 1u64.to_le_bytes().to_vec())]);
        assert_eq!(copy.kernel_frames, [0xffff_ffff_8100_0000]);
    }

    #[test]
    fn damage_gives_no_more_than_was_there() {
        for_all_damage(&sample(), |bytes| {
            if let Some((
                _,
                Record::Sample {
                    copy: Some(copy), ..
                },
            )) = parse(bytes)
            {
                assert!(copy.size() < bytes.len());
            }
        });
    }
}
