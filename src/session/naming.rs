//! Reads a capture and gives its frames names.

use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::Segment;
use crate::binary::Source;
use crate::capture::{Position, Reader};
use crate::profile::Input;
use crate::symbolize::Symbolizer;

/// Is told what takes time.
pub type Progress<'a> = &'a mut dyn FnMut(&str);

pub struct Named {
    pub reader: Reader,
    /// About names.
    pub warnings: Vec<String>,
    /// That a file is not all there. What comes straight from the recorder is not yet meant to be.
    damage: Option<String>,
}

impl Named {
    /// Takes names from the very files that the recorder holds open.
    pub fn segment(segment: &Segment, names: &mut Symbolizer, progress: Progress) -> Result<Self> {
        Self::segment_from(Position::default(), segment, names, progress)
    }

    /// The same for only what follows a place at which everything was restated.
    pub fn segment_from(
        start: Position,
        segment: &Segment,
        names: &mut Symbolizer,
        progress: Progress,
    ) -> Result<Self> {
        let mut named = Self::new(
            Reader::open_at(segment.file.clone(), "the capture", start)?,
            None,
        );
        named.name(&segment.sources, names, progress);
        Ok(named)
    }

    /// Looks for the names that the file lacks by path and build id.
    pub fn file(
        file: File,
        name: &str,
        names: &mut Symbolizer,
        progress: Progress,
    ) -> Result<Self> {
        let reader = Reader::open(Arc::new(file), name)?;
        let damage = reader.warning();
        let mut named = Self::new(reader, damage);
        named.name(&FxHashMap::default(), names, progress);
        Ok(named)
    }

    /// Reads and names what the recorder has added to the same capture.
    pub fn catch_up(&mut self, segment: &Segment, names: &mut Symbolizer) -> Result<()> {
        self.reader.read_more()?;
        self.name(&segment.sources, names, &mut |_| ());
        Ok(())
    }

    pub fn into_input(self) -> Input {
        let mut recording = self.reader.into_recording();
        (recording.damage, recording.naming_warnings) = (self.damage, self.warnings);
        Input::Recording(recording)
    }

    fn new(reader: Reader, damage: Option<String>) -> Self {
        Self {
            reader,
            warnings: Vec::new(),
            damage,
        }
    }

    fn name(
        &mut self,
        sources: &FxHashMap<u32, Source>,
        names: &mut Symbolizer,
        progress: Progress,
    ) {
        let renumber =
            |(&id, source): (&u32, &Source)| Some((self.reader.module(id)?, source.clone()));
        let sources = sources.iter().filter_map(renumber).collect();
        self.warnings = (self.reader).with_recording(|it| names.name(it, &sources, progress));
    }
}
