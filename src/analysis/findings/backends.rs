//! A server's event loop that may be waiting for a backend. Only the backend's own stacks could tell
//! that from a wait for the next request, so this is advice and no finding.

use std::ops::Range;

use indexmap::{IndexMap, IndexSet};

use super::{Evidence, covered};
use crate::model::{Pid, Tick};
use crate::waits::Moment;

const MOST_NAMED: usize = 3;

#[derive(Default)]
struct EventLoop<'a> {
    ticks: Vec<Range<Tick>>,
    addresses: IndexSet<&'a str>,
    pids: IndexSet<Pid>,
}

impl Evidence<'_, '_> {
    pub(super) fn unseen_backends(&self) -> Option<String> {
        let (graph, mut loops) = (self.graph, IndexMap::<u32, EventLoop>::new());
        for span in &graph.recording.spans {
            let (ticks, ends) = (self.clip(span.ticks()), graph.outside_backends(span));
            if ends.is_empty()
                || ticks.is_empty()
                || !graph.recording.threads[span.thread as usize].ran
                || graph.link(span, &mut Moment::at(ticks.start)).is_some()
            {
                continue;
            }
            let waiter = loops.entry(span.thread).or_default();
            waiter.ticks.push(ticks);
            waiter
                .addresses
                .extend(ends.iter().map(|end| end.name.as_str()));
            waiter
                .pids
                .extend(ends.iter().flat_map(|end| &end.holders).map(|it| it.pid));
        }
        let (thread, waiter) = loops
            .into_iter()
            .max_by_key(|(_, it)| covered(it.ticks.clone()))?;
        let (who, periods) = (
            self.who(thread, waiter.ticks.first()?.start),
            covered(waiter.ticks),
        );
        let more = if waiter.addresses.len() > MOST_NAMED {
            " and others"
        } else {
            ""
        };
        let addresses = Vec::from_iter(waiter.addresses.into_iter().take(MOST_NAMED)).join(", ");
        let remedy = match &Vec::from_iter(waiter.pids)[..] {
            [] => "to tell which, run the sampler beside that server too".to_owned(),
            pids => format!(
                "{} would tell which",
                graph.command_to_include("attach", pids)
            ),
        };
        self.is_notable(periods).then(|| {
            format!(
                "{who} waits {} either for requests or for {addresses}{more}; {remedy}",
                self.share(periods)
            )
        })
    }
}
