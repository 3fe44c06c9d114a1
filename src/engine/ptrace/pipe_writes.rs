//! Writes that a stop can cut only when their pipe is full. Most programs make them, too often to
//! be guarded for it, so the pipe is watched instead.

use super::transfers::{PAGE, Transfer};
use crate::sys::descriptor::{Descriptor, FileKind};
use crate::sys::pipe_fill::PipeFill;
use crate::sys::proc::TaskFiles;

/// The latest such write that a thread was seen to make.
pub struct PipeWrite {
    pipe: Descriptor,
    length: u64,
    last_queued: Option<u64>,
}

impl PipeWrite {
    /// `None` for a write that is atomic, or not to a pipe that it would wait for.
    fn new(pipe: Descriptor, length: u64) -> Option<Self> {
        let is_at_risk =
            length > PAGE && pipe.kind() == Some(FileKind::Pipe) && !pipe.is_nonblocking();
        is_at_risk.then_some(Self {
            pipe,
            length,
            last_queued: None,
        })
    }

    /// For a call that is about to be made.
    pub fn of(transfer: &Transfer) -> Option<Self> {
        Self::new(transfer.descriptor(), transfer.write_length()?)
    }

    /// For a thread of which only the totals are known. Standard output is the likeliest pipe.
    pub fn presumed(files: &mut TaskFiles) -> Option<Self> {
        let io = files.io()?;
        let length = io.bytes_written.checked_div(io.writes)?;
        Self::new(files.task.descriptor(libc::STDOUT_FILENO), length)
    }

    /// Whether one of the next few writes may have to wait. Pages that are partly used can fill a
    /// pipe at half its capacity. One whose level stands still is no longer written to.
    pub fn is_filling_pipe(&mut self) -> bool {
        PipeFill::of(self.pipe).is_some_and(|PipeFill { queued, capacity }| {
            let has_changed = self.last_queued.replace(queued) != Some(queued);
            has_changed && queued > 0 && self.length > (capacity / 2).saturating_sub(queued)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsRawFd;

    use super::*;
    use crate::sys::proc::Task;

    #[test]
    fn a_pipe_is_filling_while_it_is_half_full_and_its_level_moves() {
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let pipe = Task::leader(std::process::id() as _).descriptor(writer.as_raw_fd());
        assert!(PipeWrite::new(pipe, PAGE).is_none());
        let mut write = PipeWrite::new(pipe, 2 * PAGE).unwrap();
        let Some(fill) = PipeFill::of(pipe) else {
            let refusal = crate::sys::socket::Socket::borrow(pipe.task, pipe.number);
            return assert!(refusal.is_err() && !write.is_filling_pipe());
        };
        let mut quarter = vec![0; fill.capacity as usize / 4];
        writer.write_all(&quarter).unwrap();
        assert!(!write.is_filling_pipe());
        writer.write_all(&quarter).unwrap();
        assert!(write.is_filling_pipe());
        assert!(!write.is_filling_pipe());
        reader.read_exact(&mut quarter).unwrap();
        assert!(!write.is_filling_pipe());
    }
}
