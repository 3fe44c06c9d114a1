//! Puts the page's source and its data in one file.
//!
//! The data is JSON in gzip in base64, so no name can be taken for markup.

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use ring::digest::{SHA256, digest};
use serde::Serialize;

use crate::profile::Interner;

/// They become one module, so each comes after those that it imports, and no two declare one name.
const MODULES: [&str; 15] = [
    include_str!("web/words.js"),
    include_str!("web/dom.js"),
    include_str!("web/data.js"),
    include_str!("web/view.js"),
    include_str!("web/sums.js"),
    include_str!("web/boxes.js"),
    include_str!("web/flame.js"),
    include_str!("web/lanes.js"),
    include_str!("web/axis.js"),
    include_str!("web/overview.js"),
    include_str!("web/timeline.js"),
    include_str!("web/table.js"),
    include_str!("web/tables.js"),
    include_str!("web/controls.js"),
    include_str!("web/main.js"),
];
const STYLE: &str = include_str!("web/style.css");
const BODY: &str = include_str!("web/body.html");

#[derive(Default)]
pub struct Document {
    blobs: Interner<Vec<u8>>,
}

impl Document {
    /// Gives the number of its blob, which equal values share.
    pub fn add(&mut self, value: &impl Serialize) -> io::Result<usize> {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::new(4));
        gzip.write_all(&serde_json::to_vec(value)?)?;
        Ok(self.blobs.insert_full(gzip.finish()?).0)
    }

    /// The report is the last blob.
    pub fn write(
        mut self,
        title: &str,
        report: &impl Serialize,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        self.add(report)?;
        let lines = MODULES.iter().flat_map(|it| it.split_inclusive('\n'));
        let script: String = lines.filter(|it| !it.starts_with("import ")).collect();
        let hash = |text: &str| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes()));
        let (script_hash, style_hash) = (hash(&script), hash(STYLE));
        let title = quick_xml::escape::escape(title);
        write!(
            out,
            r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{STYLE}</style>
{BODY}"#
        )?;
        for blob in &self.blobs {
            let text = BASE64_STANDARD.encode(blob);
            writeln!(
                out,
                r#"<script type="text/plain" class="blob">{text}</script>"#
            )?;
        }
        writeln!(out, r#"<script type="module">{script}</script>"#)
    }
}
