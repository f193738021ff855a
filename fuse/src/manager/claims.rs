//! Lets one caller at a time mount or unmount at a path.

use std::collections::HashSet;
use std::path::PathBuf;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(super) struct Claims {
    taken: Mutex<HashSet<PathBuf>>,
    released: Condvar,
}

pub(super) struct Claim<'a> {
    claims: &'a Claims,
    paths: Vec<PathBuf>,
}

impl Claims {
    /// Waits until all of `paths` are free.
    pub fn take(&self, paths: Vec<PathBuf>) -> Claim<'_> {
        let mut taken = self.taken.lock();
        while paths.iter().any(|path| taken.contains(path)) {
            self.released.wait(&mut taken);
        }
        taken.extend(paths.iter().cloned());
        Claim { claims: self, paths }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut taken = self.claims.taken.lock();
        for path in &self.paths {
            taken.remove(path);
        }
        self.claims.released.notify_all();
    }
}
