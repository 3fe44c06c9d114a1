//! Reads pprof's `profile.proto`. Its samples are decoded one at a time, since they are the bulk.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use prost::encoding::{self, WireType};
use rustc_hash::FxHashMap;

use super::sums::{Imported, ImportedFrame, ensure_depth};
use crate::model::pprof_schema as schema;
use crate::model::record::State;
use crate::model::text::printable_bytes;

const MOST_BYTES: u64 = 256 << 20;
const LONGEST_FIELD: usize = 8 << 20;
/// Of everything but samples.
const MOST_ENTRIES: usize = 8 << 20;
/// A byte can name a location with any number of inlined frames, so the work needs its own limit.
const MOST_WORK: usize = 256 << 20;
const NOT_PPROF: &str = "it is damaged, or is another protobuf format, such as a Perfetto trace";

/// One top-level field.
struct Field<'a> {
    tag: u32,
    /// With its key.
    whole: &'a [u8],
    body: &'a [u8],
}

#[derive(Default)]
struct Tables {
    summary: schema::Summary,
    mappings: FxHashMap<u64, schema::Mapping>,
    functions: FxHashMap<u64, schema::Function>,
}

/// `None` if the rest is cut short or is no field.
fn next_field<'a>(rest: &mut &'a [u8]) -> Option<Field<'a>> {
    let start = *rest;
    let (tag, kind) = encoding::decode_key(rest).ok()?;
    let length = match kind {
        WireType::Varint => encoding::decode_varint(rest).map(|_| 0).ok()?,
        WireType::LengthDelimited => encoding::decode_varint(rest).ok()?,
        _ => return None,
    };
    let body = rest.split_off(..usize::try_from(length).ok()?)?;
    let whole = &start[..start.len() - rest.len()];
    Some(Field { tag, whole, body })
}

fn for_each_field(mut bytes: &[u8], mut visit: impl FnMut(Field) -> Result<()>) -> Result<()> {
    while !bytes.is_empty() {
        let field = next_field(&mut bytes).context(NOT_PPROF)?;
        ensure!(
            field.body.len() <= LONGEST_FIELD,
            "a stack or a name in it is over the limit of {} MiB",
            LONGEST_FIELD >> 20
        );
        visit(field)?;
    }
    Ok(())
}

/// The format has no magic. But text doesn't parse as its fields, and has no backspace, which is
/// the key of each message's first number.
pub fn is_start(mut start: &[u8]) -> bool {
    const SURE: usize = 8;
    let has_number = start.contains(&8);
    let fields = std::iter::from_fn(|| next_field(&mut start));
    let count = (fields
        .take_while(|it| it.tag <= schema::LAST_TAG)
        .take(SURE))
    .count();
    has_number && count >= 2
}

pub fn read(name: &str, source: impl Read) -> Result<Imported> {
    let mut bytes = Vec::new();
    ensure!(
        source.take(MOST_BYTES + 1).read_to_end(&mut bytes)? as u64 <= MOST_BYTES,
        "it is over the limit of {} MiB unpacked; narrow it with: pprof -proto -focus=REGEX",
        MOST_BYTES >> 20
    );
    let (tables, mut sums) = (Tables::read(&bytes)?, Imported::new(name));
    let (column, unit) = tables.choose_values(&bytes, &mut sums)?;
    let (mut locations, mut lines) = (FxHashMap::default(), 0);
    for_each_field(&bytes, |field| {
        if field.tag == schema::LOCATION {
            let location = schema::Location::decode(field.body)?;
            lines += location.line.len();
            ensure_entries(lines)?;
            locations.insert(location.id, tables.frames(&location, &mut sums)?);
        }
        Ok(())
    })?;
    let no_stack = sums.frame(ImportedFrame::named(b"[no stack]"))?;
    let (mut frames, mut work) = (Vec::new(), 0);
    for_each_sample(&bytes, column, |sample, value| {
        frames.clear();
        for id in sample.location_id.iter().rev() {
            let location = locations.get(id);
            frames.extend(location.with_context(|| format!("it lacks location {id}"))?);
            ensure_depth(frames.len())?;
        }
        frames.extend(frames.is_empty().then_some(no_stack));
        work += frames.len();
        ensure!(
            work <= MOST_WORK,
            "its stacks have over the limit of {MOST_WORK} frames in all; split it"
        );
        let label = |key: &[u8]| {
            let found = sample.label.iter().find(|it| tables.text(it.key) == key);
            found.map_or(&[][..], |it| tables.text(it.text))
        };
        let owner = sums.owner(label(b"process"), label(b"thread"))?;
        let node = sums.stack(&frames)?;
        sums.add(owner, node, value / unit)
    })?;
    sums.duration_ns = tables.summary.duration_nanos;
    sums.start_unix_ns = tables.summary.time_nanos;
    Ok(sums)
}

/// Gives those whose value in the column is not 0, with that value.
fn for_each_sample(
    bytes: &[u8],
    column: usize,
    mut visit: impl FnMut(&schema::Sample, f64) -> Result<()>,
) -> Result<()> {
    for_each_field(bytes, |field| {
        if field.tag != schema::SAMPLE {
            return Ok(());
        }
        let sample = schema::Sample::decode(field.body)?;
        match *sample
            .value
            .get(column)
            .context("a sample lacks its value")?
        {
            0 => Ok(()),
            ..0 => {
                bail!("it has negative values, as a difference does; give `diff` the two profiles")
            }
            value => visit(&sample, value as f64),
        }
    })
}

fn ensure_entries(count: usize) -> Result<()> {
    ensure!(
        count <= MOST_ENTRIES,
        "it has over the limit of {MOST_ENTRIES} locations and names; split it"
    );
    Ok(())
}

impl Tables {
    fn read(bytes: &[u8]) -> Result<Self> {
        let (mut tables, mut entries) = (Self::default(), 0);
        for_each_field(bytes, |field| {
            match field.tag {
                schema::SAMPLE => return Ok(()),
                schema::LOCATION => {}
                schema::MAPPING => {
                    let mapping = schema::Mapping::decode(field.body).context(NOT_PPROF)?;
                    tables.mappings.insert(mapping.id, mapping);
                }
                schema::FUNCTION => {
                    let function = schema::Function::decode(field.body).context(NOT_PPROF)?;
                    tables.functions.insert(function.id, function);
                }
                _ => tables.summary.merge(field.whole).context(NOT_PPROF)?,
            }
            entries += 1;
            ensure_entries(entries + tables.summary.comment.len())
        })?;
        let first = tables.summary.string_table.first();
        ensure!(
            first.is_some_and(Vec::is_empty) && !tables.summary.sample_type.is_empty(),
            NOT_PPROF
        );
        Ok(tables)
    }

    fn text(&self, index: u64) -> &[u8] {
        let strings = &self.summary.string_table;
        strings.get(index as usize).map_or(&[], Vec::as_slice)
    }

    /// Of its unit, if that is a time.
    fn nanoseconds(&self, values: &schema::ValueType) -> Option<u64> {
        Some(match self.text(values.unit) {
            b"nanoseconds" | b"nanosecond" | b"ns" => 1,
            b"microseconds" | b"microsecond" | b"us" => 1_000,
            b"milliseconds" | b"millisecond" | b"ms" => 1_000_000,
            b"seconds" | b"second" | b"s" => 1_000_000_000,
            _ => return None,
        })
    }

    /// Takes the column that pprof itself shows. Returns it, and the value that makes one count.
    fn choose_values(&self, bytes: &[u8], sums: &mut Imported) -> Result<(usize, f64)> {
        let (types, default) = (&self.summary.sample_type, self.summary.default_sample_type);
        let is_default =
            |it: &schema::ValueType| default != 0 && self.text(it.kind) == self.text(default);
        let column = types.iter().position(is_default).unwrap_or(types.len() - 1);
        let (kind, unit) = (self.text(types[column].kind), self.text(types[column].unit));
        let period_ns = (self.summary.period_type.as_ref())
            .and_then(|it| self.nanoseconds(it)?.checked_mul(self.summary.period))
            .filter(|&it| it > 1);
        // Go's profiles of blocking and of mutexes.
        if kind == b"delay" {
            sums.state = State::Blocked;
        }
        let Some(unit_ns) = self.nanoseconds(&types[column]) else {
            match kind {
                b"samples" | b"sample" => sums.period_ns = period_ns,
                _ => sums.warnings.push(format!(
                    "{} counts {} ({}), and not time",
                    sums.name,
                    printable_bytes(kind),
                    printable_bytes(unit)
                )),
            }
            return Ok((column, 1.0));
        };
        let period_ns = period_ns.map_or_else(|| fitting_period(bytes, column, unit_ns), Ok)?;
        sums.period_ns = Some(period_ns);
        Ok((column, period_ns as f64 / unit_ns as f64))
    }

    /// Outermost first.
    fn frames(&self, location: &schema::Location, sums: &mut Imported) -> Result<Vec<u32>> {
        let mapping = self.mappings.get(&location.mapping_id);
        let module = sums.module(mapping.map_or(&[], |it| self.text(it.filename)))?;
        let mut frames = Vec::new();
        for line in location.line.iter().rev() {
            let Some(function) = self.functions.get(&line.function_id) else {
                continue;
            };
            let mut names = [function.name, function.system_name]
                .into_iter()
                .map(|it| self.text(it));
            if let Some(name) = names.find(|it| !it.is_empty()) {
                frames.push(sums.frame(ImportedFrame {
                    is_inlined: !frames.is_empty(),
                    file: printable_bytes(self.text(function.filename)),
                    line: line.line,
                    module,
                    ..ImportedFrame::named(name)
                })?);
            }
        }
        if frames.is_empty() {
            let name = match mapping.filter(|_| module != 0) {
                Some(it) => {
                    let offset = location
                        .address
                        .wrapping_sub(it.memory_start)
                        .wrapping_add(it.file_offset);
                    format!("{}+{offset:#x}", sums.modules[module as usize].file_name())
                }
                None => format!("{:#x}", location.address),
            };
            frames.push(sums.frame(ImportedFrame {
                module,
                ..ImportedFrame::named(name.as_bytes())
            })?);
        }
        Ok(frames)
    }
}

/// For times that were measured and not sampled: a power of ten that keeps five digits of their sum.
fn fitting_period(bytes: &[u8], column: usize, unit_ns: u64) -> Result<u64> {
    let mut total_ns = 0.0;
    for_each_sample(bytes, column, |_, value| {
        total_ns += value * unit_ns as f64;
        Ok(())
    })?;
    Ok(10u64.pow((total_ns.log10() - 4.0).clamp(0.0, 9.0) as u32))
}
