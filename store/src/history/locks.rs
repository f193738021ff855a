//! Named locks inside one process, for one workspace or one branch at a time.

use std::collections::HashSet;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::{Result, Task};

#[derive(Default)]
pub struct Locks {
    taken: Mutex<HashSet<Vec<u8>>>,
    released: Condvar,
}

pub struct Guard<'a>(&'a Locks, Vec<u8>);

impl Locks {
    /// Waits until `name` is free, or `task` is cancelled.
    pub fn take(&self, task: &Task, name: Vec<u8>) -> Result<Guard<'_>> {
        let mut taken = self.taken.lock();
        while !taken.insert(name.clone()) {
            task.check()?;
            self.released.wait_for(&mut taken, Duration::from_millis(100));
        }
        Ok(Guard(self, name))
    }

    pub fn is_taken(&self, name: &[u8]) -> bool {
        self.taken.lock().contains(name)
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        self.0.taken.lock().remove(&self.1);
        self.0.released.notify_all();
    }
}
