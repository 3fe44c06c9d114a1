//! Single-steps a program, and holds each walk against the calls that were seen to be made.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, Module, Unwinder};
use iced_x86::{Decoder, FlowControl};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::wait::{WaitStatus, waitpid};

use super::{AddressSpace, CodeRange, Image, Method, Walker};
use crate::arch::{FP, SP, UserRegisters};
use crate::binary::Binary;
use crate::model::observation::{Memory, Region};
use crate::model::record::StackEnd;
use crate::model::registers::Registers;
use crate::sys::memory::Remote;
use crate::sys::proc::Task;
use crate::sys::{maps, ptrace, spawn};

impl Memory for Remote<'_> {
    fn word(&mut self, address: u64) -> Result<u64, StackEnd> {
        self.words(address)
            .map(|[word]| word)
            .ok_or(StackEnd::UnreadableStack)
    }

    fn code(&mut self, address: u64, length: usize) -> Vec<u8> {
        self.bytes(address, length)
    }
}

/// Calls `check` at each instruction with the true stack, innermost first.
fn step_through(flags: &[&str], mut check: impl FnMut(&AddressSpace, &Registers, Remote, &[u64])) {
    let directory = tempfile::tempdir().unwrap();
    let (source, program) = (
        "fixtures/workloads/stacks/stepped.c",
        directory.path().join("stepped"),
    );
    assert!(
        Command::new("cc")
            .args(flags)
            .args([source, "-o"])
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    // Where the two are on different CPUs and those are busy, each step can take milliseconds.
    let mut one_cpu = CpuSet::new();
    one_cpu.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(nix::unistd::Pid::from_raw(0), &one_cpu).unwrap();
    // The loader's search through this path would be most of the steps.
    let (child, gate) = spawn::spawn(&["env".into(), "-i".into(), program.into()]).unwrap();
    let (pid, remote) = (nix::unistd::Pid::from_raw(child.pid), Remote::of(child.pid));
    ptrace::seize(child.pid, false).unwrap();
    gate.open();
    assert!(matches!(
        waitpid(pid, None),
        Ok(WaitStatus::PtraceEvent(..))
    ));
    ptrace::release(child.pid, ptrace::Release::Continue(0)).unwrap();

    let (mut regions, mut space) = (Vec::new(), AddressSpace::new(Vec::new()));
    // Where each return address lies, and its value.
    let (mut calls, mut called): (Vec<(u64, u64)>, _) = (Vec::new(), None);
    while !matches!(waitpid(pid, None).unwrap(), WaitStatus::Exited(..)) {
        let mut words = UserRegisters([0; 27]);
        ptrace::read_registers(child.pid, &mut words.0).unwrap();
        let (pc, sp) = (words.pc(), words.sp());
        calls.retain(|&(slot, _)| slot >= sp);
        calls.extend(called.take().map(|address| (sp, address)));
        if space.position(pc).is_none() {
            regions = maps::executable(Task::leader(child.pid)).unwrap();
            space = AddressSpace::new(
                regions
                    .iter()
                    .map(|region| code_range(region, remote))
                    .collect(),
            );
        }
        let truth: Vec<u64> = [pc]
            .into_iter()
            .chain(calls.iter().rev().map(|call| call.1 - 1))
            .collect();
        check(&space, &words.for_unwinding(), remote, &truth);
        let instruction = Decoder::with_ip(64, &remote.bytes(pc, 15), pc, 0).decode();
        let is_call = matches!(
            instruction.flow_control(),
            FlowControl::Call | FlowControl::IndirectCall
        );
        called =
            (is_call && instruction.stack_pointer_increment() != 0).then(|| instruction.next_ip());
        nix::sys::ptrace::step(pid, None).unwrap();
    }
    assert!(!regions.is_empty());
}

fn code_range(region: &Region, remote: Remote) -> CodeRange {
    let range = region.range.clone();
    let binary = match &region.path[..] {
        b"[vdso]" => {
            Binary::from_bytes(remote.bytes(range.start, (range.end - range.start) as usize))
        }
        path => File::open(Path::new(std::ffi::OsStr::from_bytes(path))).and_then(Binary::open),
    };
    let binary = binary.ok();
    CodeRange {
        is_runtime: false,
        bias: binary
            .as_ref()
            .and_then(|it| it.bias(&range, region.file_offset))
            .unwrap_or(0),
        image: binary.map(|binary| Arc::new(Image::new(Arc::new(binary)))),
        range,
    }
}

#[test]
fn the_stack_is_right_at_every_instruction() {
    let builds: [&[&str]; 3] = [
        &["-O2", "-fomit-frame-pointer", "-Wl,-z,lazy"],
        &["-O0", "-fno-omit-frame-pointer", "-static"],
        &[
            "-O2",
            "-fno-asynchronous-unwind-tables",
            "-fno-omit-frame-pointer",
            "-static",
        ],
    ];
    for flags in builds {
        let (mut walker, mut steps, mut broken) = (Walker::new(Method::Auto, 100), 0, 0);
        step_through(flags, |space, registers, mut memory, truth| {
            let walk = walker.walk(space, registers, &[], &mut memory);
            let is_right = match walk.end {
                StackEnd::Root => walk.frames == truth,
                _ => truth.starts_with(&walk.frames),
            };
            assert!(is_right, "{flags:?}: {walk:x?} is not {truth:x?}");
            steps += 1;
            broken += u32::from(walk.end != StackEnd::Root);
        });
        assert!(
            steps > 5000 && broken * 100 < steps,
            "{flags:?}: {broken} of {steps} are broken"
        );
    }
}

#[test]
fn framehop_finds_the_same_callers() {
    let (mut walker, mut cache) = (Walker::new(Method::Tables, 100), CacheX86_64::new());
    let (mut other, mut compared, mut agreed) = (None, 0, 0);
    step_through(&["-O2", "-static"], |space, registers, mut memory, _| {
        let other = other.get_or_insert_with(|| framehop_for(&space.ranges()[0]));
        let ours = walker.walk(space, registers, &[], &mut memory);
        let (sp, fp) = (registers.get(SP).unwrap(), registers.get(FP).unwrap());
        let mut read = |address| memory.word(address).map_err(drop);
        let start = UnwindRegsX86_64::new(registers.pc, sp, fp);
        let mut frames = other.iter_frames(registers.pc, start, &mut cache, &mut read);
        let theirs =
            std::iter::from_fn(|| frames.next().ok()?).map(|frame| frame.address_for_lookup());
        // It has been given only the program, and it can't follow the realigned frame.
        if ours.end == StackEnd::Root && space.position(registers.pc) == Some(0) {
            compared += 1;
            agreed += u32::from(theirs.take(2).eq(ours.frames.into_iter().take(2)));
        }
    });
    assert!(
        compared > 5000 && agreed * 100 > compared * 95,
        "{agreed} of {compared}"
    );
}

fn framehop_for(code: &CodeRange) -> UnwinderX86_64<Vec<u8>> {
    let binary = &code.image.as_ref().unwrap().binary;
    let section = binary.section(".eh_frame").unwrap();
    let sections = ExplicitModuleSectionInfo {
        eh_frame_svma: Some(section.address..section.address + section.size),
        eh_frame: binary.data(section),
        ..Default::default()
    };
    let mut unwinder = UnwinderX86_64::new();
    unwinder.add_module(Module::new(
        String::new(),
        code.range.clone(),
        code.bias,
        sections,
    ));
    unwinder
}
