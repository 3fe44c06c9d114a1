//! Finds what a stripped Ruby doesn't export: the VM, the table of symbols, and `rb_vm_exec`.

use std::ops::Range;
use std::sync::OnceLock;

use super::objects::{Objects, T_ARRAY, T_HASH};
use super::threads::{MAIN_RACTOR, MAIN_THREAD, RACTOR, VM};
use crate::binary::bytes::{u32_at, u64_at};
use crate::binary::{Binary, CallFrames, RawSymbols};
use crate::runtime::memory::Reader;
use crate::runtime::{ProcessMemory, find_symbols};

/// Of a section that is searched. Ruby's own take under 100 KB.
const LARGEST_SECTION: u64 = 4 << 20;
const LARGEST_CALLER: u64 = 4096;
const POINTERS: Range<u64> = 1 << 16..1 << 48;

/// Link-time addresses. What is found in one process holds for all that have the file.
#[derive(Default)]
pub struct Globals {
    data: Range<u64>,
    bss: Range<u64>,
    pub vm: OnceLock<u64>,
    pub symbols: OnceLock<u64>,
}

impl Globals {
    pub fn of(binary: &Binary) -> Option<Self> {
        let [data, bss] = [".data", ".bss"].map(|name| {
            let section = binary.sections.iter().find(|it| it.name == name)?;
            Some(
                section.address
                    ..section
                        .address
                        .checked_add(section.size.min(LARGEST_SECTION))?,
            )
        });
        Some(Self::within(data?, bss?))
    }

    pub fn within(data: Range<u64>, bss: Range<u64>) -> Self {
        Self {
            data,
            bss,
            ..Self::default()
        }
    }

    /// `None` until Ruby has started. It is the one structure whose main thread points back to it.
    pub fn vm(&self, bias: u64, memory: &dyn ProcessMemory) -> Option<u64> {
        let is_known = |&at: &u64| vm_among(at..at + 8, bias, memory);
        let found = match self.vm.get() {
            Some(at) => is_known(at)?,
            None => vm_among(self.bss.clone(), bias, memory)?,
        };
        self.vm.get_or_init(|| found.0);
        Some(found.1)
    }

    /// The field `ids` of `ruby_global_symbols`: an array, with a hash after it, that names the operators.
    pub fn symbols(
        &self,
        bias: u64,
        memory: &dyn ProcessMemory,
        objects: &mut Objects,
    ) -> Option<u64> {
        if let Some(at) = self.symbols.get() {
            return Some(at.wrapping_add(bias));
        }
        let found = pointers(self.data.clone(), bias, memory)
            .windows(2)
            .find_map(|pair| {
                objects.flags(pair[0].1, T_ARRAY)?;
                objects.flags(pair[1].1, T_HASH)?;
                objects.symbols = Some(pair[0].0.wrapping_add(bias));
                (objects.name_of(b'+'.into())? == b"+").then_some(pair[0].0)
            })?;
        Some(self.symbols.get_or_init(|| found).wrapping_add(bias))
    }
}

/// The words that may be pointers, each after its link-time address.
fn pointers(range: Range<u64>, bias: u64, memory: &dyn ProcessMemory) -> Vec<(u64, u64)> {
    let start = range.start & !7;
    let bytes = memory.read_each(&[(start.wrapping_add(bias), (range.end - start) as usize)]);
    let bytes = bytes.concat();
    let words = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let placed = (start..range.end).step_by(8).zip(words);
    placed
        .filter(|(_, it)| it % 8 == 0 && POINTERS.contains(it))
        .collect()
}

/// The address of a variable in the range that points to the VM, and that of the VM.
fn vm_among(range: Range<u64>, bias: u64, memory: &dyn ProcessMemory) -> Option<(u64, u64)> {
    let candidates = pointers(range, bias, memory);
    let fields = Vec::from_iter(candidates.iter().map(|it| (it.1 + MAIN_THREAD, 8)));
    let with_thread = candidates.into_iter().zip(memory.read_each(&fields));
    let (candidates, fields): (Vec<_>, Vec<_>) = with_thread
        .filter_map(|(candidate, thread)| {
            let thread = u64_at(&thread, 0).filter(|it| POINTERS.contains(it))?;
            Some((candidate, (thread + VM, 8)))
        })
        .unzip();
    let reader = &mut Reader::new(memory, &[]);
    let mut with_vm = candidates.into_iter().zip(memory.read_each(&fields));
    with_vm.find_map(|((variable, vm), found)| {
        (u64_at(&found, 0)? == vm).then_some(())?;
        let (ractor, thread) = (
            reader.pointer(vm, MAIN_RACTOR)?,
            reader.word(vm, MAIN_THREAD)?,
        );
        (reader.word(thread, RACTOR)? == ractor).then_some((variable, vm))
    })
}

/// From 3.3 on `rb_vm_exec` is not exported, but it is by far the longest function that `rb_iseq_eval` calls.
pub fn evaluator(binary: &Binary, iseq_eval: Range<u64>) -> Option<Range<u64>> {
    let exported = find_symbols(&RawSymbols::dynamic(binary)?, ["rb_vm_exec"]);
    if let [Some(exported)] = exported {
        return Some(exported);
    }
    let length = (iseq_eval.end - iseq_eval.start).min(LARGEST_CALLER);
    let (code, frames) = (
        binary.read_address(iseq_eval.start, length)?,
        CallFrames::load(binary),
    );
    let targets = (0..code.len()).filter_map(|at| {
        let distance = branch_distance(&code, at, binary.is_aarch64)?;
        Some((iseq_eval.start + at as u64).wrapping_add_signed(distance))
    });
    let functions =
        targets.filter_map(|it| Some(frames.find(it)?.range()).filter(|found| found.start == it));
    functions.max_by_key(|it| it.end.saturating_sub(it.start))
}

/// If these bytes can be a direct call or jump.
fn branch_distance(code: &[u8], at: usize, is_aarch64: bool) -> Option<i64> {
    if is_aarch64 {
        let word =
            u32_at(code, at).filter(|word| at.is_multiple_of(4) && word >> 26 & 0x1f == 0b101)?;
        return Some(i64::from((word << 6) as i32 >> 4));
    }
    matches!(code[at], 0xe8 | 0xe9).then_some(i64::from(u32_at(code, at + 1)? as i32) + 5)
}
