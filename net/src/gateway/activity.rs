//! How long the network has been unused.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Activity {
    open: Cell<usize>,
    last: Cell<Option<Instant>>,
}

/// One open connection.
pub struct Use(Rc<Activity>);

impl Activity {
    pub fn begin(self: &Rc<Self>) -> Use {
        self.open.update(|open| open + 1);
        Use(self.clone())
    }

    pub fn idle(&self) -> Duration {
        let since = self.last.get().filter(|_| self.open.get() == 0);
        since.map_or(Duration::ZERO, |last| last.elapsed())
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.0.open.update(|open| open - 1);
        self.0.last.set(Some(Instant::now()));
    }
}
