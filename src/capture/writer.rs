//! Appends records to a capture.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::chunk::{self, Position};
use crate::model::record::{Name, Record, Sink};

const CHUNK_SIZE: usize = 256 << 10;

/// After an error it writes nothing more, so the file is sound up to where it ends.
pub struct Writer {
    file: Arc<File>,
    position: Position,
    pending: Vec<u8>,
    error: Option<io::Error>,
}

impl Writer {
    /// The file must be empty.
    pub fn new(file: Arc<File>) -> Self {
        let mut writer = Self::resume(file, Position::default());
        writer.append(&chunk::preamble());
        writer
    }

    pub(super) fn resume(file: Arc<File>, position: Position) -> Self {
        Self {
            file,
            position,
            pending: Vec::new(),
            error: None,
        }
    }

    /// Where the next chunk will be.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Hands everything to the kernel, and reports any error so far.
    pub fn flush(&mut self) -> io::Result<()> {
        self.close_chunk();
        let copy = |error: &io::Error| io::Error::new(error.kind(), error.to_string());
        self.error.as_ref().map(copy).map_or(Ok(()), Err)
    }

    /// Completes the file.
    pub(super) fn finish(mut self, names: impl Iterator<Item = Name>) -> io::Result<()> {
        let mut names: Vec<_> = names.collect();
        names.sort_unstable_by_key(|name| (name.module, name.address));
        (names.into_iter()).for_each(|name| self.write(Record::Name(name)));
        self.write(Record::End(true));
        self.flush()
    }

    fn close_chunk(&mut self) {
        if !self.pending.is_empty() {
            self.append(&chunk::pack(self.position.chunk, &self.pending));
            self.position.chunk = self.position.chunk.wrapping_add(1);
            self.pending.clear();
        }
    }

    fn append(&mut self, bytes: &[u8]) {
        if self.error.is_none() {
            self.error = self.file.write_all_at(bytes, self.position.offset).err();
            self.position.offset += bytes.len() as u64;
        }
    }
}

impl Sink for Writer {
    fn write(&mut self, record: Record) {
        if record.encoded_len() < chunk::LARGEST_CHUNK / 2 {
            record.encode(&mut self.pending);
        }
        if self.pending.len() >= CHUNK_SIZE {
            self.close_chunk();
        }
    }
}
