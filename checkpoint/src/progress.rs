//! Progress of long transfers.

use std::time::Duration;

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const LOG_PERIOD: Duration = Duration::from_secs(10);

/// A bar on standard error that counts bytes. Unless that is a terminal, it is a line in the log now and then. It must be
/// made within the runtime.
pub fn progress_bar(label: String, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
        .expect("the template is a valid constant");
    let bar = ProgressBar::new(bytes).with_style(style).with_message(label).with_finish(ProgressFinish::AndClear);
    if bar.is_hidden() {
        let bar = bar.downgrade();
        tokio::spawn(async move {
            while let ((), Some(bar)) = (tokio::time::sleep(LOG_PERIOD).await, bar.upgrade()) {
                tracing::info!("{}: {} of {} so far", bar.message(), ByteSize(bar.position()), ByteSize(bytes));
            }
        });
    }
    bar
}
