//! The engine's link to the other threads: observations out, orders in.

use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::model::Pid;
use crate::model::observation::{Observation, Retake, Snapshot, Stack};
use crate::sys::signals;

/// Beyond this, stacks are dropped and counted.
const MOST_STACK_BYTES: usize = 16 << 20;
/// Beyond this the recorder is stuck, and the recording ends.
const MOST_OBSERVATIONS: usize = 1 << 19;
/// The recorder is woken early for this much.
const BATCH_BYTES: usize = 256 << 10;
const BATCH_LENGTH: usize = 4096;

/// What the engine can be told.
#[derive(Debug, PartialEq)]
pub enum Order {
    Stop,
    TogglePause,
    Retake(Retake),
}

/// Neither side ever waits for the other to do work.
#[derive(Default)]
pub struct Channel {
    queue: Mutex<Queue>,
    filled: Condvar,
    orders: Mutex<Orders>,
    /// When the command was last seen to receive each standard signal.
    pub delivered_at: [AtomicU64; 32],
    /// The signal that has the command stopped, or 0.
    pub stop_signal: AtomicI32,
}

#[derive(Default)]
struct Queue {
    observations: Vec<Observation>,
    stack_bytes: usize,
    is_urgent: bool,
    is_closed: bool,
    /// The recorder is still at work on what it last took.
    is_busy: bool,
}

#[derive(Default)]
struct Orders {
    waiting: Vec<Order>,
    engine: Option<Pid>,
}

/// While this lives, an order wakes the thread that made it.
pub(super) struct Listening(Arc<Channel>);

impl Drop for Listening {
    fn drop(&mut self) {
        lock(&self.0.orders).engine = None;
    }
}

/// What these mutexes guard stays sound even if a holder panics.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Channel {
    pub fn send(&self, observation: Observation) {
        let mut queue = lock(&self.queue);
        if let Observation::Snapshot(Snapshot {
            stack: Stack::Copied(copy),
            ..
        }) = &observation
        {
            queue.stack_bytes += copy.weight();
        }
        // A new mapping's file must be opened while its process lives.
        let is_maps = matches!(observation, Observation::Maps { .. });
        if !queue.is_closed {
            queue.observations.push(observation);
        }
        if is_maps || queue.stack_bytes > BATCH_BYTES || queue.observations.len() > BATCH_LENGTH {
            drop(queue);
            self.hurry();
        }
    }

    /// Wakes the recorder now.
    pub fn hurry(&self) {
        if !std::mem::replace(&mut lock(&self.queue).is_urgent, true) {
            self.filled.notify_one();
        }
    }

    pub fn has_room_for_stack(&self) -> bool {
        lock(&self.queue).stack_bytes < MOST_STACK_BYTES
    }

    pub fn is_overflowing(&self) -> bool {
        lock(&self.queue).observations.len() > MOST_OBSERVATIONS
    }

    /// Whether the recorder has dealt with everything sent so far.
    pub fn is_drained(&self) -> bool {
        let queue = lock(&self.queue);
        queue.observations.is_empty() && !queue.is_busy
    }

    /// Nothing more will be sent.
    pub fn close(&self) {
        lock(&self.queue).is_closed = true;
        self.hurry();
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.queue).is_closed
    }

    /// What has been sent, after waiting at most `patience`. `None` once closed and empty.
    pub fn receive(&self, patience: Duration) -> Option<Vec<Observation>> {
        let mut queue = lock(&self.queue);
        queue.is_busy = false;
        let is_idle = |queue: &mut Queue| !queue.is_urgent && !queue.is_closed;
        let waited = self.filled.wait_timeout_while(queue, patience, is_idle);
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        // So that the engine needn't grow it.
        let next = Vec::with_capacity((2 * queue.observations.len()).min(BATCH_LENGTH));
        let observations = std::mem::replace(&mut queue.observations, next);
        (queue.stack_bytes, queue.is_urgent, queue.is_busy) = (0, false, true);
        (!observations.is_empty() || !queue.is_closed).then_some(observations)
    }

    pub fn order(&self, order: Order) {
        let mut orders = lock(&self.orders);
        orders.waiting.push(order);
        // The engine waits for this signal anyway, which is cheaper than to wait for a descriptor too.
        orders
            .engine
            .into_iter()
            .for_each(signals::send_child_signal);
    }

    /// The calling thread must block SIGCHLD.
    pub(super) fn listen(self: Arc<Self>) -> Listening {
        lock(&self.orders).engine = Some(nix::unistd::gettid().as_raw());
        Listening(self)
    }

    pub(super) fn has_orders(&self) -> bool {
        !lock(&self.orders).waiting.is_empty()
    }

    pub(super) fn take_orders(&self) -> Vec<Order> {
        std::mem::take(&mut lock(&self.orders).waiting)
    }

    pub(super) fn note_delivery(&self, signal: i32, time: u64) {
        if let Some(slot) = self.delivered_at.get(signal as usize) {
            slot.store(time, Relaxed);
        }
    }
}
