//! For tests: the parts of a process's memory that a runtime's reader has used, saved in a file.
//!
//! The tests on live interpreters write them to `fixtures/images` if `SAVE_IMAGES` is set.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::sample::Index;
use prost::Message;
use tempfile::TempDir;

use super::memory::BLOCK;
use super::{Instance, ProcessMemory, Standstill};
use crate::binary::Binary;
use crate::model::Pid;
use crate::model::record::{StackEnd, Symbol};
use crate::model::registers::Registers;
use crate::model::runtime::MOST_FRAMES;
use crate::sys::maps;
use crate::sys::memory::Remote;
use crate::sys::proc::Task;
use crate::testing::for_all;

#[derive(Clone, Message)]
pub struct Image {
    /// What the program printed about itself.
    #[prost(string, tag = "1")]
    pub truth: String,
    /// What the runtime's loader would get from its file.
    #[prost(uint64, repeated, tag = "2")]
    pub facts: Vec<u64>,
    #[prost(btree_map = "uint64, bytes", tag = "3")]
    blocks: BTreeMap<u64, Vec<u8>>,
}

/// A program that has printed a line and stands still. What is read of it goes into an image.
pub struct Live {
    child: Child,
    /// A program may read its own source again, or print more.
    _kept: (TempDir, BufReader<ChildStdout>),
    pub image: RefCell<Image>,
}

pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from_iter([env!("CARGO_MANIFEST_DIR"), "fixtures", name])
}

/// Whether scripts/test-with-tools has installed a version. The saved images stand in for the others.
pub fn is_tested(version: &str, oldest_and_newest: &[&str]) -> bool {
    oldest_and_newest.contains(&version) || std::env::var_os("ALL_RUNTIMES").is_some()
}

impl Image {
    pub fn load(name: &str) -> Self {
        let (path, mut bytes) = (fixture(&format!("images/{name}.gz")), Vec::new());
        let mut file = GzDecoder::new(std::fs::File::open(path).unwrap());
        file.read_to_end(&mut bytes).unwrap();
        Self::decode(&bytes[..]).unwrap()
    }

    /// Checks copies in which some of the words that are read hold garbage, or another such word.
    pub fn for_all_damage(&self, check: impl Fn(&Self)) {
        let words = self.blocks.iter().flat_map(|(&start, bytes)| {
            let used = (0..BLOCK)
                .step_by(8)
                .filter(|&at| bytes[at..at + 8] != [0; 8]);
            used.map(move |at| (start, at))
        });
        let words = Vec::from_iter(words);
        let garbage = prop_oneof![any::<u64>(), 0..300u64, Just(u64::MAX), Just(1 << 40)];
        let changes = prop::collection::vec((any::<(Index, Option<Index>)>(), garbage), 1..300);
        for_all(changes, |changes| {
            let mut damaged = self.clone();
            for ((place, other), garbage) in changes {
                let other = other.map(|it| it.get(&words));
                let garbage = garbage.to_le_bytes();
                let word =
                    other.map_or(&garbage[..], |(start, at)| &self.blocks[start][*at..][..8]);
                let (start, at) = place.get(&words);
                damaged.blocks.get_mut(start).unwrap()[*at..][..8].copy_from_slice(word);
            }
            check(&damaged);
        });
    }

    pub fn set_word(&mut self, address: u64, word: u64) {
        let at = address as usize % BLOCK;
        let block = self.blocks.get_mut(&(address - at as u64)).unwrap();
        block[at..at + 8].copy_from_slice(&word.to_le_bytes());
    }
}

impl ProcessMemory for Image {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < buffer.len() {
            let next = address.wrapping_add(filled as u64);
            let Some(block) = self.blocks.get(&(next - next % BLOCK as u64)) else {
                break;
            };
            filled += (&mut buffer[filled..])
                .write(&block[next as usize % BLOCK..])
                .unwrap();
        }
        filled
    }

    fn read_blocks(&self, starts: &[u64], buffer: &mut [u8]) -> usize {
        let blocks = starts.iter().zip(buffer.chunks_mut(BLOCK));
        blocks
            .map(|(&start, block)| self.read(start, block))
            .take_while(|&it| it == BLOCK)
            .count()
    }
}

impl Live {
    /// `runtime` is a folder in `RUNTIMES`, which scripts/test-with-tools fills, or an absolute one.
    pub fn start(runtime: &str, program: &str, workload: &str) -> Self {
        Self::start_with(runtime, program, &[], workload, &[])
    }

    pub fn start_with(
        runtime: &str,
        program: &str,
        options: &[&str],
        workload: &str,
        arguments: &[&str],
    ) -> Self {
        let root = std::env::var("RUNTIMES").expect("RUNTIMES");
        let workload = fixture(&format!("workloads/{workload}"));
        let scratch = tempfile::tempdir().unwrap();
        let name = workload.file_name().unwrap();
        std::fs::copy(&workload, scratch.path().join(name)).unwrap();
        let mut command = Command::new(PathBuf::from_iter([&root, runtime, "bin", program]));
        command
            .args(options)
            .arg(name)
            .args(arguments)
            .current_dir(&scratch)
            .env_clear();
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let (mut out, mut image) = (
            BufReader::new(child.stdout.take().unwrap()),
            Image::default(),
        );
        out.read_line(&mut image.truth).unwrap();
        let image = image.into();
        Self {
            child,
            _kept: (scratch, out),
            image,
        }
    }

    pub fn pid(&self) -> Pid {
        self.child.id() as Pid
    }

    /// Each file that it runs, with its bias.
    pub fn binaries(&self) -> impl Iterator<Item = (Binary, u64)> {
        let regions = maps::executable(Task::leader(self.pid())).unwrap();
        regions.into_iter().filter_map(|region| {
            let file = std::fs::File::open(str::from_utf8(&region.path).ok()?).ok()?;
            let binary = Binary::open(file).ok()?;
            let bias = binary.bias(&region.range, region.file_offset)?;
            Some((binary, bias))
        })
    }

    pub fn wait_until_in_call(&self, number: i64) {
        let (path, start) = (
            format!("/proc/{}/syscall", self.child.id()),
            format!("{number} "),
        );
        while !std::fs::read_to_string(&path).unwrap().starts_with(&start) {
            std::thread::yield_now();
        }
    }

    /// Keeps what has been read so far out of the image.
    pub fn forget_blocks(&self) {
        self.image.borrow_mut().blocks.clear();
    }

    pub fn save_if_asked(&self, name: &str) {
        if std::env::var_os("SAVE_IMAGES").is_some() {
            let file = std::fs::File::create(fixture(&format!("images/{name}.gz"))).unwrap();
            let mut out = GzEncoder::new(file, flate2::Compression::best());
            out.write_all(&self.image.borrow().encode_to_vec()).unwrap();
        }
    }

    fn fetch(&self, address: u64, length: usize) {
        let first = address - address % BLOCK as u64;
        for start in (first..address.saturating_add(length as u64)).step_by(BLOCK) {
            let block = Remote::of(self.pid()).bytes(start, BLOCK);
            if block.len() == BLOCK {
                self.image.borrow_mut().blocks.insert(start, block);
            }
        }
    }
}

impl ProcessMemory for Live {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.fetch(address, buffer.len());
        self.image.borrow().read(address, buffer)
    }

    fn read_blocks(&self, starts: &[u64], buffer: &mut [u8]) -> usize {
        starts.iter().for_each(|&start| self.fetch(start, BLOCK));
        self.image.borrow().read_blocks(starts, buffer)
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A thread's frames by name, innermost first. Checks that they are bounded and safe to print.
pub fn stack_of(
    instance: &mut dyn Instance,
    tid: Pid,
    memory: &dyn ProcessMemory,
) -> (Vec<Symbol>, StackEnd) {
    let stack = instance.stack(Standstill {
        tid,
        is_leader: true,
        registers: &Registers::at(0),
        copied: &[],
        memory,
        native: &mut NoNativeCode,
    });
    let stack = stack.unwrap();
    let symbols = Vec::from_iter(stack.frames.iter().map(|it| it.code.symbol(it.instruction)));
    assert!(symbols.len() <= MOST_FRAMES);
    for symbol in &symbols {
        assert!(symbol.name.len() < 20_000 && !symbol.name.contains(char::is_control));
    }
    (symbols, stack.end)
}

pub struct NoNativeCode;

impl crate::model::runtime::NativeCode for NoNativeCode {}
