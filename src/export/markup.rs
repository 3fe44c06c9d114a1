//! LLVM's symbolizer markup: each process's modules and mappings, then its raw backtraces.

use std::io::{self, Write};

use super::Format;
use crate::model::record::{Mapping, Node};
use crate::model::recording::Recording;
use crate::model::text::{hex, printable_bytes};
use crate::profile::{Interner, ProcessTracks, Profile, Slice};

pub const FORMAT: Format = Format {
    needs_timeline: true,
    ..Format::new("markup", &[".markup"], write)
};

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    for process in &profile.timeline.processes {
        let Some(recording) = process.recording else {
            let problem = "markup needs addresses, which folded stacks lack; give the capture";
            return Err(io::Error::other(problem));
        };
        let mut context = Context::new(recording, process);
        context.declare(&[], out)?;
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
                context.write_backtrace(slice, out)?;
            }
        }
    }
    Ok(())
}

/// What the symbolizer has been told about one process.
struct Context<'p> {
    recording: &'p Recording,
    process: &'p ProcessTracks<'p>,
    /// Of the modules that have a build id, which is all that markup can name.
    mappings: Vec<&'p Mapping>,
    declared: Vec<&'p Mapping>,
}

impl<'p> Context<'p> {
    fn new(recording: &'p Recording, process: &'p ProcessTracks) -> Self {
        let mut mappings = process.mappings.clone();
        mappings.retain(|it| {
            it.start < it.end && !recording.modules[it.module as usize].build_id.is_empty()
        });
        Self {
            recording,
            process,
            mappings,
            declared: Vec::new(),
        }
    }

    /// Declares afresh if the stack is in a library that took the place of a declared one.
    fn cover(&mut self, slice: &Slice, out: &mut dyn Write) -> io::Result<()> {
        let frames = || self.recording.frames(slice.node);
        let is_hidden =
            |node| find(&self.declared, node).is_none() && find(&self.mappings, node).is_some();
        if !frames().any(is_hidden) {
            return Ok(());
        }
        let needed: Interner<_> = frames()
            .filter_map(|node| find(&self.mappings, node))
            .collect();
        self.declare(&Vec::from_iter(needed), out)
    }

    /// Mappings may not overlap, so those in `first` win over the others.
    fn declare(&mut self, first: &[&'p Mapping], out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{{{{{{reset}}}}}}")?;
        writeln!(
            out,
            "process pid={} {}",
            self.process.pid,
            inert(self.process.name)
        )?;
        self.declared.clear();
        let mut modules = Interner::default();
        for &mapping in first.iter().chain(&self.mappings) {
            let overlaps = |it: &&Mapping| it.start < mapping.end && mapping.start < it.end;
            if self.declared.iter().any(overlaps) {
                continue;
            }
            self.declared.push(mapping);
            let (id, is_new) = modules.insert_full(mapping.module);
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
            )?;
        }
        Ok(())
    }

    fn write_backtrace(&self, slice: &Slice, out: &mut dyn Write) -> io::Result<()> {
        for (depth, node) in self.recording.frames(slice.node).enumerate() {
            let Some(mapping) = find(&self.declared, node) else {
                let module = self.recording.modules[node.module as usize].file_name();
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
        let marker = slice.end.marker();
        marker.map_or(Ok(()), |marker| writeln!(out, "   {marker}"))
    }
}

fn find<'p>(mappings: &[&'p Mapping], node: &Node) -> Option<&'p Mapping> {
    mappings.iter().copied().find(|it| {
        it.module == node.module && (it.start..it.end).contains(&node.address.wrapping_add(it.bias))
    })
}

fn element(out: &mut dyn Write, content: std::fmt::Arguments) -> io::Result<()> {
    writeln!(out, "{{{{{{{content}}}}}}}")
}

/// Keeps a target's text from opening an element.
fn inert(text: &str) -> String {
    text.replace("{{", "{ {")
}
