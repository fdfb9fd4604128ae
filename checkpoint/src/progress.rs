//! Progress of long transfers.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar on standard error that counts bytes. It draws nothing unless that is a terminal.
pub fn progress_bar(label: String, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
        .expect("the template is a valid constant");
    ProgressBar::new(bytes).with_style(style).with_message(label).with_finish(ProgressFinish::AndClear)
}
