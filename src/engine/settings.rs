//! How to sample.

use regex::Regex;

use crate::model::Tick;

#[derive(Clone, Debug)]
pub struct Settings {
    pub backend: BackendChoice,
    pub period_ns: u64,
    pub duration_ns: Option<u64>,
    /// The length of each capture, for continuous profiling.
    pub interval: Option<Tick>,
    /// Take one sample of each thread, then end.
    pub once: bool,
    /// The program is not ours, so another of its threads may take SIGCHLD.
    pub is_embedded: bool,
    pub paused: bool,
    pub with_children: bool,
    pub suspend_always: bool,
    pub guard_calls: bool,
    /// Of each command line, only the name is kept.
    pub no_arguments: bool,
    /// Running threads aren't wanted, so they aren't stopped.
    pub only_blocked: bool,
    /// Threads with other names aren't stopped.
    pub only_threads: Option<Regex>,
}

impl Settings {
    /// The defaults, with this many samples a second.
    pub fn at_rate(rate: u32) -> Self {
        Self {
            backend: BackendChoice::Ptrace,
            period_ns: crate::sys::clock::SECOND / u64::from(rate.max(1)),
            duration_ns: None,
            interval: None,
            once: false,
            is_embedded: false,
            paused: false,
            with_children: true,
            suspend_always: false,
            guard_calls: false,
            no_arguments: false,
            only_blocked: false,
            only_threads: None,
        }
    }

    pub(super) fn excludes(&self, thread_name: &str) -> bool {
        (self.only_threads.as_ref()).is_some_and(|pattern| !pattern.is_match(thread_name))
    }
}

/// Where the stacks of running threads come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackendChoice {
    Ptrace,
    Perf { ring_pages: Option<usize> },
}
