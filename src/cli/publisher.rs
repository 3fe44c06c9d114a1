//! Makes a profile and sends it everywhere that was asked for.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use super::args::{Publishing, ViewOptions};
use super::{Usage, as_usage, terminal};
use crate::analysis::Summary;
use crate::model::words::counted;
use crate::profile::{Audience, Input, Profile, View};
use crate::push::Pusher;
use crate::session::destination::Destination;
use crate::session::products::{Content, Product};
use crate::sys::files;

pub struct Publisher {
    pub view: View,
    pub quiet: bool,
    stats: Option<Destination>,
    pusher: Option<Pusher>,
    /// Failures have been shown as they happened.
    has_failed: bool,
}

impl Publisher {
    /// Checks everything that can be checked before there is a profile.
    pub fn new(
        products: &[Product],
        options: &Publishing,
        view: &ViewOptions,
        quiet: bool,
    ) -> Result<Self> {
        let view = view.view()?;
        let stats = options.stats.as_deref().map(Destination::new);
        let destinations = || products.iter().map(|product| &product.destination);
        let is_shared = destinations().any(|it| Some(it) == stats.as_ref());
        ensure!(
            !is_shared,
            Usage("--stats needs a place of its own".to_owned())
        );
        let start =
            |url: &str| Pusher::start(url, &options.labels, Box::new(|it| terminal::warn(&it)));
        let pusher = options.push.as_deref().map(start).transpose();
        let pusher = pusher.map_err(as_usage)?;
        destinations()
            .chain(&stats)
            .try_for_each(Destination::check)?;
        Ok(Self {
            view,
            quiet,
            stats,
            pusher,
            has_failed: false,
        })
    }

    /// Writes each product, whatever happens to the others. `capture` is the complete file to copy
    /// for a product that is one, and `summary` holds what is known already. Returns the files
    /// that were written.
    pub fn publish(
        &mut self,
        inputs: &[Input],
        capture: Option<&File>,
        products: &[Product],
        mut summary: Summary,
    ) -> Vec<PathBuf> {
        let mut written_files = Vec::new();
        let first_format = products.iter().find_map(|product| match product.content {
            Content::Export(format) => Some(format),
            Content::Capture | Content::Json => None,
        });
        let first_view = first_format.map_or(self.view.clone(), |it| it.view(&self.view));
        let mut profile = Profile::build(inputs, &first_view);
        summary.measure(&profile);
        for Product {
            content,
            destination,
        } in products
        {
            terminal::show_writing(destination);
            let written = match (content, capture) {
                (Content::Export(format), _) => {
                    profile = profile.rebuilt(inputs, format.view(&self.view));
                    destination.write(|out| format.write(&profile, destination.is_gzip(), out))
                }
                (Content::Capture, Some(file)) => {
                    destination.write_private(|out| files::copy_whole(file, out))
                }
                (Content::Capture, None) | (Content::Json, _) => continue,
            };
            if self.note(written) && *destination != Destination::Stdout {
                summary.files.push(destination.to_string());
                written_files.extend(destination.file().map(Path::to_owned));
            }
        }
        if let Some(pusher) = self.pusher.as_ref().filter(|_| !summary.is_interim) {
            let view = View {
                audience: Audience::Server,
                ..self.view.clone()
            };
            pusher.send(&profile.rebuilt(inputs, view));
        }
        if let Some(stats) = &self.stats {
            terminal::show_writing(stats);
            let written = stats.write(|out| summary.write_json(out));
            self.note(written);
        }
        print(&summary, self.quiet);
        written_files
    }

    /// Shows and remembers a failure. Returns whether there was none.
    pub fn note(&mut self, outcome: Result<()>) -> bool {
        if let Err(error) = &outcome {
            terminal::complain(error);
            self.has_failed = true;
        }
        outcome.is_ok()
    }

    /// Waits for what is being pushed.
    pub fn finish(self) -> Result<()> {
        let pushed = self.pusher.map(Pusher::finish).transpose()?;
        if let Some(count) = pushed.filter(|_| !self.quiet) {
            terminal::say(&format!("Pushed {}", counted(count as u64, "profile")));
        }
        (!self.has_failed)
            .then_some(())
            .ok_or(anyhow!(crate::cli::Shown))
    }
}

fn print(summary: &Summary, quiet: bool) {
    if !quiet {
        summary.headlines().iter().for_each(|it| terminal::say(it));
    }
    (summary.chief_warnings(quiet).iter()).for_each(|it| terminal::warn(it));
    if !quiet && !summary.files.is_empty() {
        terminal::say(&format!("Wrote {}", summary.files.join(", ")));
    }
}
