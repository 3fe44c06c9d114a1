//! pprof, with wall and CPU values. Processes and threads are labels, not frames.

use std::collections::BTreeMap;
use std::io::{self, Write};

use prost::Message;

use super::Format;
use super::wire::write_field;
use crate::model::pprof_schema as schema;
use crate::model::record::TRUNCATED;
use crate::model::text::hex;
use crate::model::trie::intern;
use crate::profile::{Interner, Profile, Row};

pub const FORMAT: Format = Format {
    always_gzip: true,
    ..Format::new("pprof", &[".pb.gz", ".pprof"], write)
};

fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    write_rows(
        profile,
        &profile.rows,
        profile.start_unix_ns,
        usize::MAX,
        out,
    )
}

/// An uncompressed pprof of some of the profile's rows, with only what they refer to.
pub fn write_rows(
    profile: &Profile,
    rows: &[Row],
    start_unix_ns: u64,
    deepest: usize,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut tables = Tables {
        profile,
        strings: Interner::from_iter([String::new()]),
        locations: Interner::default(),
    };
    for row in rows {
        write_field(out, schema::SAMPLE, &tables.sample(row, deepest))?;
    }
    tables.write_locations(out)?;
    tables.write_mappings(out)?;
    out.write_all(&tables.into_summary(start_unix_ns).encode_to_vec())
}

struct Tables<'p> {
    profile: &'p Profile<'p>,
    strings: Interner<String>,
    /// The frames that share each address, innermost first. None stand for the marker of a cut.
    locations: Interner<Vec<u32>>,
}

impl Tables<'_> {
    fn string(&mut self, text: &str) -> u64 {
        intern(&mut self.strings, text).into()
    }

    fn sample(&mut self, row: &Row, deepest: usize) -> schema::Sample {
        let stacks = &self.profile.stacks;
        let (frames, is_cut) = stacks.innermost(row.stack, deepest);
        let locations = frames.split_inclusive(|&frame| !stacks.frame(frame).inlined);
        let locations = locations.chain(is_cut.then_some(&[][..]));
        let location_id = locations.map(|frames| {
            let known = self.locations.get_index_of(frames);
            1 + known.unwrap_or_else(|| self.locations.insert_full(frames.to_vec()).0) as u64
        });
        let wall = self.profile.nanoseconds(row.periods);
        let cpu = wall * u64::from(self.profile.activity(row.activity).is_running());
        let values = [row.periods, wall, cpu].map(|it| i64::try_from(it).unwrap_or(i64::MAX));
        schema::Sample {
            location_id: location_id.collect(),
            value: values[..self.value_count()].to_vec(),
            label: self.labels(row),
        }
    }

    /// Without a period there are counts, but no times.
    fn value_count(&self) -> usize {
        if self.profile.timed { 3 } else { 1 }
    }

    fn labels(&mut self, row: &Row) -> Vec<schema::Label> {
        let group = self.profile.group(row);
        let state = self.profile.activity(row.activity).state_name();
        let [pid, tid] = [group.pid, group.tid].map(|id| id.map(|id| id.to_string()));
        let labels = [
            ("process", group.process.as_str()),
            ("thread", &group.thread),
            ("state", if group.idle { "idle" } else { state }),
            ("pid", &pid.unwrap_or_default()),
            ("tid", &tid.unwrap_or_default()),
        ];
        let labels = labels.into_iter().filter(|(_, text)| !text.is_empty());
        let labels = labels.map(|(key, text)| schema::Label {
            key: self.string(key),
            text: self.string(text),
        });
        labels.collect()
    }

    fn write_locations(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let stacks = &self.profile.stacks;
        let mut functions = Interner::default();
        for (id, frames) in (1..).zip(&self.locations) {
            let frames = Vec::from_iter(frames.iter().map(|&frame| stacks.frame(frame)));
            let places = frames
                .iter()
                .map(|it| (stacks.text(it.function), stacks.text(it.file), it.line));
            let marker = frames.is_empty().then_some((TRUNCATED, "", 0));
            let lines = places.chain(marker).map(|(name, file, line)| schema::Line {
                function_id: 1 + functions.insert_full((name, file)).0 as u64,
                line,
            });
            let (module, address) = frames
                .first()
                .map_or((None, 0), |it| (it.module, it.address));
            let mapping = module.and_then(|it| self.profile.modules[it as usize].mapping);
            let location = schema::Location {
                id,
                mapping_id: module.unwrap_or(0).into(),
                address: address.wrapping_add(mapping.map_or(0, |it| it.bias)),
                line: lines.collect(),
            };
            write_field(out, schema::LOCATION, &location)?;
        }
        for (id, (name, file)) in (1..).zip(functions) {
            let function = schema::Function {
                id,
                name: self.string(name),
                system_name: 0,
                filename: self.string(file),
            };
            write_field(out, schema::FUNCTION, &function)?;
        }
        Ok(())
    }

    fn write_mappings(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let mut have_lines: BTreeMap<u32, bool> = BTreeMap::new();
        for frames in &self.locations {
            if let Some(frame) = frames.first().map(|&id| self.profile.stacks.frame(id))
                && let Some(module) = frame.module
            {
                *have_lines.entry(module).or_default() |= frame.line != 0;
            }
        }
        let mut modules: Vec<_> = have_lines.into_iter().collect();
        // pprof takes the first mapping for the program.
        modules.sort_by_key(|&(id, _)| {
            let name = &self.profile.modules[id as usize].name;
            name.contains(".so") || name.starts_with('[')
        });
        for (id, has_lines) in modules {
            let loaded = &self.profile.modules[id as usize];
            let mapping = schema::Mapping {
                id: id.into(),
                memory_start: loaded.mapping.map_or(0, |it| it.start),
                memory_limit: loaded.mapping.map_or(u64::MAX, |it| it.end),
                file_offset: loaded.mapping.map_or(0, |it| it.file_offset),
                filename: self.string(&loaded.path),
                build_id: self.string(&hex(&loaded.module.build_id)),
                has_functions: true,
                has_filenames: has_lines,
                has_line_numbers: has_lines,
                has_inline_frames: has_lines,
            };
            write_field(out, schema::MAPPING, &mapping)?;
        }
        Ok(())
    }

    fn into_summary(mut self, start_unix_ns: u64) -> schema::Summary {
        let types = [
            ("samples", "count"),
            ("wall", "nanoseconds"),
            ("cpu", "nanoseconds"),
        ];
        let types = types.map(|(kind, unit)| schema::ValueType {
            kind: self.string(kind),
            unit: self.string(unit),
        });
        let profile = self.profile;
        let main_type = types[usize::from(profile.timed)];
        schema::Summary {
            sample_type: types[..self.value_count()].to_vec(),
            time_nanos: start_unix_ns,
            duration_nanos: profile.duration_ns,
            period_type: Some(main_type),
            period: if profile.timed { profile.period_ns } else { 1 },
            comment: vec![self.string(&profile.command)],
            default_sample_type: main_type.kind,
            string_table: self.strings.into_iter().map(String::into_bytes).collect(),
        }
    }
}
