//! An event loop that waits inside a JavaScript function, so that it can serve nothing else.

use indexmap::IndexMap;

use super::{Evidence, Finding, Kind, covered};
use crate::model::runtime::Language;
use crate::runtime::synchronous_call;

impl Evidence<'_, '_> {
    pub(super) fn blocked_loops(&self) -> Vec<Finding> {
        let (graph, recording) = (self.graph, self.graph.recording);
        let has_loop = (recording.modules.iter()).any(|it| it.language() == Language::JavaScript);
        let mut calls = IndexMap::<_, Vec<_>>::new();
        for span in recording.spans.iter().take_while(|_| has_loop) {
            let is_main =
                graph.family.main_thread(graph.process_id(span.thread)) == Some(span.thread);
            if is_main
                && !recording.activity(span).state().is_running()
                && let Some(call) = synchronous_call(recording, span.node)
            {
                calls
                    .entry((span.thread, call))
                    .or_default()
                    .push(self.clip(span.ticks()));
            }
        }
        let findings = calls
            .into_iter()
            .filter_map(|((thread, (function, callee)), ticks)| {
                let (who, periods) = (self.who(thread, ticks.first()?.start), covered(ticks));
                let callee = callee.map_or(String::new(), |it| format!(", which calls {it}"));
                let text = format!(
                    "{who} blocks its event loop for {} in {function}{callee}",
                    self.share(periods)
                );
                self.finding(Kind::BlockedLoop, periods, Some(function), text)
            });
        findings.collect()
    }
}
