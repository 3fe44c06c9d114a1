//! Sends profiles to Grafana Pyroscope, from a thread of its own.

mod request;
mod server;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::profile::Profile;
use request::Labels;
use server::{Failure, Server};

const QUEUED_PROFILES: usize = 8;
const RETRIES: u32 = 4;
const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// How long `finish` waits for a server that accepts nothing.
const PATIENCE: Duration = Duration::from_secs(15);

/// Delivers profiles in the background.
pub struct Pusher {
    labels: Labels,
    queue: SyncSender<Vec<Vec<u8>>>,
    /// Has a message whenever a request has been accepted, and closes when the queue is done.
    progress: Mutex<Receiver<()>>,
    shared: Arc<Shared>,
}

struct Shared {
    report: Mutex<Box<dyn Fn(String) + Send>>,
    offered: AtomicUsize,
    delivered: AtomicUsize,
}

impl Pusher {
    /// Checks the URL and the labels, without touching the network. `report` is told of each
    /// profile that is lost, and why.
    pub fn start(
        url: &str,
        labels: &[(String, String)],
        report: Box<dyn Fn(String) + Send>,
    ) -> Result<Self> {
        let server = Server::new(url, |name| std::env::var(name).ok())?;
        let labels = Labels::new(labels)?;
        let shared = Arc::new(Shared {
            report: Mutex::new(report),
            offered: AtomicUsize::new(0),
            delivered: AtomicUsize::new(0),
        });
        let (queue, profiles) = sync_channel::<Vec<Vec<u8>>>(QUEUED_PROFILES);
        let (accepted, progress) = sync_channel(1);
        let courier = Arc::clone(&shared);
        let deliver_all = move || {
            for requests in profiles {
                let outcome = requests.iter().try_for_each(|body| {
                    deliver(&server, body).map(|()| accepted.try_send(()).unwrap_or(()))
                });
                match outcome {
                    Ok(()) => _ = courier.delivered.fetch_add(1, Relaxed),
                    Err(failure) => courier.report_loss(&failure.reason),
                }
            }
        };
        let thread = std::thread::Builder::new().name("push".to_owned());
        let started = thread.spawn(deliver_all);
        started.context("cannot start a thread for --push")?;
        Ok(Self {
            labels,
            queue,
            progress: Mutex::new(progress),
            shared,
        })
    }

    /// Encodes the profile and queues it. Never waits for the server.
    pub fn send(&self, profile: &Profile) {
        if profile.total() == 0 {
            return;
        }
        self.shared.offered.fetch_add(1, Relaxed);
        let queued = request::bodies(profile, &self.labels).and_then(|requests| {
            let queued = self.queue.try_send(requests).ok();
            queued.context("the server has not kept up with the earlier ones")
        });
        if let Err(error) = queued {
            self.shared.report_loss(&format!("{error:#}"));
        }
    }

    /// Waits for the queue to empty, for as long as the server keeps accepting. Returns the
    /// number of profiles delivered.
    pub fn finish(self) -> Result<usize> {
        drop(self.queue);
        let progress = self.progress.into_inner();
        let progress = progress.unwrap_or_else(PoisonError::into_inner);
        let end = std::iter::repeat_with(|| progress.recv_timeout(PATIENCE)).find_map(Result::err);
        let why = match end {
            Some(RecvTimeoutError::Timeout) => ", which is too slow",
            _ => "",
        };
        let offered = self.shared.offered.load(Relaxed);
        let lost = offered - self.shared.delivered.load(Relaxed);
        ensure!(
            lost == 0,
            "{lost} of {offered} profiles did not reach Pyroscope{why}; \
             `sampler report CAPTURE --push URL` sends a capture again"
        );
        Ok(offered)
    }
}

impl Shared {
    fn report_loss(&self, reason: &str) {
        let report = self.report.lock().unwrap_or_else(PoisonError::into_inner);
        report(format!("a profile was not pushed: {reason}"));
    }
}

fn deliver(server: &Server, body: &[u8]) -> Result<(), Failure> {
    for retry in 0..RETRIES {
        match server.post(body) {
            Err(Failure {
                retry_after: Some(asked),
                ..
            }) => {
                // Jitter keeps a fleet from coming back all at once.
                let back_off =
                    (FIRST_BACK_OFF * (1 << retry)).mul_f64(0.75 + fastrand::f64() / 2.0);
                std::thread::sleep(back_off.max(asked).min(LONGEST_BACK_OFF));
            }
            outcome => return outcome,
        }
    }
    server.post(body)
}
