//! The progress bar on stderr.

use std::sync::{Arc, Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};
use sbx_proto::Progress;

use crate::text::{Text, count};

const KNOWN_TOTAL: &str = "{msg} [{bar:30}] {binary_bytes}/{binary_total_bytes} {elapsed}";
const UNKNOWN_TOTAL: &str = "{spinner} {msg} {binary_bytes} {elapsed}";

/// Appears with the first report, which a quick call never sends.
#[derive(Clone, Default)]
pub struct Bar(Arc<Mutex<Option<ProgressBar>>>);

impl Bar {
    pub fn show(&self, progress: &Progress) {
        let message = match progress.done_files {
            0 => Text(&progress.phase).to_string(),
            files => format!("{}, {}", Text(&progress.phase), count(files, "file")),
        };
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let bar =
            slot.get_or_insert_with(|| ProgressBar::no_length().with_message(message.clone()));
        let template = if progress.total_bytes > 0 { KNOWN_TOTAL } else { UNKNOWN_TOTAL };
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style.progress_chars("=> "));
        }
        bar.set_length(progress.total_bytes.max(progress.done_bytes));
        bar.set_position(progress.done_bytes);
        bar.set_message(message);
        bar.tick();
    }

    pub fn hide(&self) {
        if let Some(bar) = self.0.lock().unwrap_or_else(PoisonError::into_inner).take() {
            bar.finish_and_clear();
        }
    }
}
