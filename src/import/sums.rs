//! Another tool's profile, as sums by stack.

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use crate::model::frame::FrameKind;
use crate::model::record::{Module, State, TRUNCATED};
use crate::model::text::printable_bytes;
use crate::model::trie::{Interner, Trie};

/// With the trie's capacity, these bound what a small file can make us hold.
const MOST_NAME_BYTES: usize = 256 << 20;
const MOST_FRAMES: usize = 4 << 20;
const MOST_MODULES: usize = 100_000;
const MOST_DEPTH: usize = 1_000_000;
const TOO_MANY: &str = "too many different stacks; split the file";

#[derive(Clone, Debug)]
pub struct Imported {
    pub name: String,
    /// What a count stands for, if that is a time.
    pub period_ns: Option<u64>,
    /// 0 if unknown, as is the next.
    pub duration_ns: u64,
    pub start_unix_ns: u64,
    /// That of a stack which has no marker of a wait.
    pub state: State,
    pub warnings: Vec<String>,
    /// The first stands for none.
    pub modules: Vec<Module>,
    pub frames: Interner<ImportedFrame>,
    /// The names of a process and its thread. The first has none.
    pub owners: Interner<(String, String)>,
    pub trie: Trie,
    /// By owner and node of the trie.
    counts: IndexMap<(u32, u32), f64, FxBuildHasher>,
    module_paths: Interner<Vec<u8>>,
    name_bytes: usize,
}

/// Its text is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ImportedFrame {
    pub name: String,
    pub kind: FrameKind,
    pub is_inlined: bool,
    pub file: String,
    pub line: u32,
    pub module: u32,
}

impl Imported {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            period_ns: None,
            duration_ns: 0,
            start_unix_ns: 0,
            state: State::Running,
            warnings: Vec::new(),
            modules: vec![Module::default()],
            frames: Interner::default(),
            owners: Interner::from_iter([Default::default()]),
            trie: Trie::default(),
            counts: IndexMap::default(),
            module_paths: Interner::from_iter([Vec::new()]),
            name_bytes: 0,
        }
    }

    pub(super) fn module(&mut self, path: &[u8]) -> Result<u32> {
        let (id, is_new) = self.module_paths.insert_full(path.to_vec());
        if is_new {
            self.hold(path.len(), id < MOST_MODULES)?;
            self.modules.push(Module {
                id: id as u32,
                path: path.to_vec(),
                ..Module::default()
            });
        }
        Ok(id as u32)
    }

    pub(super) fn frame(&mut self, frame: ImportedFrame) -> Result<u32> {
        let length = frame.name.len() + frame.file.len();
        let (id, is_new) = self.frames.insert_full(frame);
        self.hold(if is_new { length } else { 0 }, id < MOST_FRAMES)?;
        Ok(id as u32)
    }

    pub(super) fn owner(&mut self, process: &[u8], thread: &[u8]) -> Result<u32> {
        let length = process.len() + thread.len();
        let names = (printable_bytes(process), printable_bytes(thread));
        let (id, is_new) = self.owners.insert_full(names);
        self.hold(if is_new { length } else { 0 }, id < MOST_FRAMES)?;
        Ok(id as u32)
    }

    fn hold(&mut self, bytes: usize, has_room: bool) -> Result<()> {
        self.name_bytes += bytes;
        ensure!(has_room && self.name_bytes <= MOST_NAME_BYTES, TOO_MANY);
        Ok(())
    }

    /// Takes frames, outermost first, and gives their node.
    pub(super) fn stack(&mut self, frames: &[u32]) -> Result<u32> {
        ensure_depth(frames.len())?;
        let node = (frames.iter()).fold(Trie::ROOT, |node, &frame| self.trie.child(node, frame));
        ensure!(!self.trie.is_full(), TOO_MANY);
        Ok(node)
    }

    pub(super) fn add(&mut self, owner: u32, node: u32, count: f64) -> Result<()> {
        *self.counts.entry((owner, node)).or_default() += count;
        ensure!(self.counts.len() <= Trie::CAPACITY, TOO_MANY);
        Ok(())
    }

    /// Each owner and node that has a count.
    pub fn counts(&self) -> impl Iterator<Item = (u32, u32, f64)> {
        let counts = self.counts.iter().filter(|(_, count)| **count > 0.0);
        counts.map(|(&(owner, node), &count)| (owner, node, count))
    }

    /// The least power of ten that makes every count whole, up to a million.
    pub fn whole_factor(&self) -> u64 {
        let is_whole = |count: f64| (count - count.round()).abs() <= count * 1e-9;
        let mut factors = (0..6).map(|power| 10u64.pow(power));
        let fits = |&factor: &u64| self.counts().all(|(.., it)| is_whole(it * factor as f64));
        factors.find(fits).unwrap_or(1_000_000)
    }
}

pub(super) fn ensure_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= MOST_DEPTH,
        "a stack is deeper than the limit of {MOST_DEPTH} frames; record with a lower depth"
    );
    Ok(())
}

impl ImportedFrame {
    /// A name in brackets is a marker, as in our own exports.
    pub(super) fn named(name: &[u8]) -> Self {
        let name = printable_bytes(name);
        Self {
            kind: match in_brackets(&name) {
                Some(marker) if read_wait(marker).is_some() => FrameKind::Wait,
                Some(marker) if marker.starts_with("unwind error") || name == TRUNCATED => {
                    FrameKind::End
                }
                Some(_) => FrameKind::Marker,
                None => FrameKind::User,
            },
            name,
            is_inlined: false,
            file: String::new(),
            line: 0,
            module: 0,
        }
    }

    /// The state that it stands for, and the wait in words.
    pub fn wait(&self) -> Option<(State, &str)> {
        read_wait(in_brackets(&self.name).filter(|_| self.kind == FrameKind::Wait)?)
    }
}

fn in_brackets(name: &str) -> Option<&str> {
    name.strip_prefix('[')?.strip_suffix(']')
}

fn read_wait(marker: &str) -> Option<(State, &str)> {
    let links = [
        "lock ",
        "pipe",
        "socket ",
        "file lock ",
        "child ",
        "woken by ",
        "probably ",
    ];
    if links.iter().any(|start| marker.starts_with(start)) {
        return Some((State::Blocked, marker));
    }
    let (name, call) = marker.split_once(": ").unwrap_or((marker, marker));
    let mut waits = [State::Blocked, State::DiskWait, State::Stopped].into_iter();
    Some((waits.find(|state| state.name() == name)?, call))
}
