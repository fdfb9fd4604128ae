//! The signals that ask a server to stop.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    }
}
