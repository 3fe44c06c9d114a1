//! LLVM's symbolizer markup: each process's modules and mappings, then its raw backtraces.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::Format;
use crate::model::record::{Mapping, ModuleKind, Node, StackEnd, Symbol};
use crate::model::recording::Recording;
use crate::model::text::{hex, printable_bytes};
use crate::profile::{Interner, ProcessTracks, Profile, Slice};
use crate::runtime::{FrameFilter, Part, Shown};

pub const FORMAT: Format = Format {
    needs_timeline: true,
    ..Format::new("markup", &[".markup"], write)
};

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let mut filters = FxHashMap::default();
    for process in &profile.timeline.processes {
        let Some(recording) = process.recording.filter(|it| !it.is_imported) else {
            let problem = "markup needs addresses, which folded stacks and other imports lack; give the capture";
            return Err(io::Error::other(problem));
        };
        let filter = (filters.entry(std::ptr::from_ref(recording)))
            .or_insert_with(|| FrameFilter::new(recording, profile.view.frames()));
        let mut context = Context::new(recording, process, out)?;
        for track in &process.tracks {
            for slice in &track.slices {
                context.cover(slice, out)?;
                writeln!(
                    out,
                    "sample pid={} tid={} time={:.6} periods={} thread={}: {}",
                    process.pid,
                    track.tid,
                    track.time_ns(slice.start) as f64 / 1e9,
                    slice.periods,
                    inert(track.name),
                    inert(&profile.activity(slice.activity).description),
                )?;
                context.write_backtrace(filter.shown(slice.node, slice.end), out)?;
            }
        }
    }
    Ok(())
}

/// What the symbolizer has been told about one process.
struct Context<'p> {
    recording: &'p Recording,
    process: &'p ProcessTracks<'p>,
    /// By module and link-time start. Only modules with a build id, which is all that markup can name.
    mappings: BTreeMap<(u32, u64), &'p Mapping>,
    /// By run-time start. They may not overlap.
    declared: BTreeMap<u64, &'p Mapping>,
    declared_modules: Interner<u32>,
}

impl<'p> Context<'p> {
    fn new(
        recording: &'p Recording,
        process: &'p ProcessTracks,
        out: &mut dyn Write,
    ) -> io::Result<Self> {
        let mut context = Self {
            recording,
            process,
            mappings: BTreeMap::new(),
            declared: BTreeMap::new(),
            declared_modules: Interner::default(),
        };
        context.reset(out)?;
        for &mapping in &process.mappings {
            if mapping.start < mapping.end
                && !recording.modules[mapping.module as usize]
                    .build_id
                    .is_empty()
            {
                let key = (mapping.module, mapping.start.wrapping_sub(mapping.bias));
                let known = context.mappings.entry(key).or_insert(mapping);
                if mapping.end - mapping.start > known.end - known.start {
                    *known = mapping;
                }
                context.declare(mapping, out)?;
            }
        }
        Ok(context)
    }

    /// Declares what a stack needs, afresh if a library has taken the place of a declared one.
    fn cover(&mut self, slice: &Slice, out: &mut dyn Write) -> io::Result<()> {
        let frames = self.recording.frames(slice.node);
        let needed = Vec::from_iter(frames.filter_map(|node| self.find(node)));
        if needed
            .iter()
            .any(|it| self.declared_over(it).is_some_and(|other| other != *it))
        {
            self.reset(out)?;
        }
        needed.into_iter().try_for_each(|it| self.declare(it, out))
    }

    fn reset(&mut self, out: &mut dyn Write) -> io::Result<()> {
        (self.declared, self.declared_modules) = Default::default();
        element(out, format_args!("reset"))?;
        writeln!(
            out,
            "process pid={} {}",
            self.process.pid,
            inert(self.process.name)
        )
    }

    /// Does nothing if its place is taken.
    fn declare(&mut self, mapping: &'p Mapping, out: &mut dyn Write) -> io::Result<()> {
        if self.declared_over(mapping).is_some() {
            return Ok(());
        }
        self.declared.insert(mapping.start, mapping);
        let (id, is_new) = self.declared_modules.insert_full(mapping.module);
        if is_new {
            let module = &self.recording.modules[mapping.module as usize];
            let name = printable_bytes(&module.path).replace([':', '{', '}'], "_");
            element(
                out,
                format_args!("module:{id}:{name}:elf:{}", hex(&module.build_id)),
            )?;
        }
        let (start, size) = (mapping.start, mapping.end - mapping.start);
        let relative = start.wrapping_sub(mapping.bias);
        element(
            out,
            format_args!("mmap:{start:#x}:{size:#x}:load:{id}:rx:{relative:#x}"),
        )
    }

    fn declared_over(&self, mapping: &Mapping) -> Option<&'p Mapping> {
        let (_, &last) = self.declared.range(..mapping.end).next_back()?;
        (last.end > mapping.start).then_some(last)
    }

    fn find(&self, node: &Node) -> Option<&'p Mapping> {
        // A mapping that was split leaves a few that begin inside it.
        const MOST_NESTED: usize = 16;
        let before = self
            .mappings
            .range((node.module, 0)..=(node.module, node.address));
        let mut nearest = before.rev().take(MOST_NESTED).map(|(_, &mapping)| mapping);
        nearest.find(|it| (it.start..it.end).contains(&node.address.wrapping_add(it.bias)))
    }

    fn write_backtrace(
        &self,
        (nodes, end): (Vec<Shown>, StackEnd),
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let nodes = nodes.into_iter().filter(|it| it.part != Part::Inlined);
        for (depth, Shown { node, .. }) in nodes.enumerate() {
            if self.recording.module(node).kind() == ModuleKind::Runtime
                && let [Symbol { name, file, line }] = &*self.recording.symbols(node)
            {
                writeln!(out, "   #{depth}    {} {}:{line}", inert(name), inert(file))?;
                continue;
            }
            let Some(mapping) = self
                .find(node)
                .filter(|&it| self.declared_over(it) == Some(it))
            else {
                let module = self.recording.module_name(node);
                writeln!(out, "   #{depth}    {}+{:#x}", inert(&module), node.address)?;
                continue;
            };
            // A caller's address was recorded less one, and the symbolizer subtracts one again.
            let address = node.address.wrapping_add(mapping.bias);
            match depth {
                0 => element(out, format_args!("bt:0:{address:#x}:pc"))?,
                _ => element(out, format_args!("bt:{depth}:{:#x}:ra", address + 1))?,
            }
        }
        end.marker()
            .map_or(Ok(()), |marker| writeln!(out, "   {marker}"))
    }
}

fn element(out: &mut dyn Write, content: std::fmt::Arguments) -> io::Result<()> {
    writeln!(out, "{{{{{{{content}}}}}}}")
}

/// Keeps a target's text from opening an element.
fn inert(text: &str) -> String {
    text.replace("{{", "{ {")
}
