//! The few calls of RocksDB's C interface that the index needs. They are the same from 6.11 on, so
//! a distribution's library will do; the `rocksdb` crate fits only the release that it compiles.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;
use std::{ptr, slice, thread};

#[cfg(feature = "bundled-rocksdb")]
use librocksdb_sys as ffi;

#[cfg(not(feature = "bundled-rocksdb"))]
#[allow(dead_code, non_camel_case_types, clippy::all)]
mod ffi {
    include!(concat!(env!("OUT_DIR"), "/rocksdb.rs"));
}

/// RocksDB's own words.
#[derive(Debug)]
pub(super) struct Failure(pub String);

impl Failure {
    /// Files that another release wrote, and this one cannot read, count as damaged too.
    pub fn is_damage(&self) -> bool {
        ["Corruption", "Not implemented"].iter().any(|kind| self.0.starts_with(kind))
            || self.0.contains("No such file")
    }
}

pub(super) type Result<T> = std::result::Result<T, Failure>;

/// Makes a call whose last argument is where it leaves an error.
fn checked<T>(call: impl FnOnce(*mut *mut c_char) -> T) -> Result<T> {
    let mut error = ptr::null_mut();
    let value = call(&raw mut error);
    if error.is_null() {
        return Ok(value);
    }
    let error = Owned(error.cast(), ffi::rocksdb_free);
    // SAFETY: an error is a C string, which is the caller's to free.
    Err(Failure(unsafe { CStr::from_ptr(error.0.cast()) }.to_string_lossy().into_owned()))
}

/// An object of RocksDB's, with the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: each is made from a pointer that nothing else frees, and that type's destructor.
        unsafe { self.1(self.0) }
    }
}

pub(super) struct Database {
    db: Owned<ffi::rocksdb_t>,
    reading: Owned<ffi::rocksdb_readoptions_t>,
}

// SAFETY: RocksDB locks a database itself, and the options are only read.
unsafe impl Send for Database {}
// SAFETY: the same.
unsafe impl Sync for Database {}

impl Database {
    /// `options` are in RocksDB's `name=value;` syntax.
    pub fn open(path: &Path, options: &CStr, writable: bool) -> Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|e| Failure(e.to_string()))?;
        // SAFETY: all pointers outlive the calls, and a database copies its options.
        unsafe {
            let [base, set] = [(); 2]
                .map(|()| Owned(ffi::rocksdb_options_create(), ffi::rocksdb_options_destroy));
            checked(|e| ffi::rocksdb_get_options_from_string(base.0, options.as_ptr(), set.0, e))?;
            let db = checked(|error| match writable {
                true => ffi::rocksdb_open(set.0, path.as_ptr(), error),
                false => ffi::rocksdb_open_for_read_only(set.0, path.as_ptr(), 0, error),
            })?;
            let reading =
                Owned(ffi::rocksdb_readoptions_create(), ffi::rocksdb_readoptions_destroy);
            Ok(Self { db: Owned(db, ffi::rocksdb_close), reading })
        }
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let (db, reading, mut len) = (self.db.0, self.reading.0, 0);
        // SAFETY: the value has `len` bytes, which are copied before it is freed.
        unsafe {
            let key_at = key.as_ptr().cast();
            let found = checked(|e| ffi::rocksdb_get_pinned(db, reading, key_at, key.len(), e))?;
            Ok((!found.is_null()).then(|| {
                let found = Owned(found, ffi::rocksdb_pinnableslice_destroy);
                let value = ffi::rocksdb_pinnableslice_value(found.0, &raw mut len);
                slice::from_raw_parts(value.cast(), len).to_vec()
            }))
        }
    }

    /// Shows `visit` each key from `start` on, with its value, for as long as it returns true.
    pub fn scan(&self, start: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        // SAFETY: a valid iterator's key and value last until it moves, and `visit` cannot keep them.
        unsafe {
            let cursor = ffi::rocksdb_create_iterator(self.db.0, self.reading.0);
            let cursor = Owned(cursor, ffi::rocksdb_iter_destroy);
            ffi::rocksdb_iter_seek(cursor.0, start.as_ptr().cast(), start.len());
            while ffi::rocksdb_iter_valid(cursor.0) != 0 {
                let [key, value] = [ffi::rocksdb_iter_key, ffi::rocksdb_iter_value].map(|part| {
                    let mut len = 0;
                    let bytes = part(cursor.0, &raw mut len);
                    slice::from_raw_parts(bytes.cast(), len)
                });
                if !visit(key, value) {
                    break;
                }
                ffi::rocksdb_iter_next(cursor.0);
            }
            checked(|error| ffi::rocksdb_iter_get_error(cursor.0, error))
        }
    }

    /// Sets keys, or with `None` deletes them, all at once and with no write-ahead log.
    pub fn write<'a>(
        &self,
        changes: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
    ) -> Result<()> {
        // SAFETY: a batch copies what it is given, and all pointers outlive the calls.
        unsafe {
            let batch = Owned(ffi::rocksdb_writebatch_create(), ffi::rocksdb_writebatch_destroy);
            for (key, value) in changes {
                let (key, len) = (key.as_ptr().cast(), key.len());
                match value {
                    Some(value) => {
                        let (value, value_len) = (value.as_ptr().cast(), value.len());
                        ffi::rocksdb_writebatch_put(batch.0, key, len, value, value_len);
                    }
                    None => ffi::rocksdb_writebatch_delete(batch.0, key, len),
                }
            }
            let how = Owned(ffi::rocksdb_writeoptions_create(), ffi::rocksdb_writeoptions_destroy);
            ffi::rocksdb_writeoptions_disable_WAL(how.0, 1);
            checked(|error| ffi::rocksdb_write(self.db.0, how.0, batch.0, error))
        }
    }

    /// Returns once all that was written is durable.
    pub fn flush(&self) -> Result<()> {
        // SAFETY: both pointers outlive the call.
        unsafe {
            let how = Owned(ffi::rocksdb_flushoptions_create(), ffi::rocksdb_flushoptions_destroy);
            checked(|error| ffi::rocksdb_flush(self.db.0, how.0, error))
        }
    }

    pub fn compact(&self) {
        // SAFETY: null stands for either end of the keys.
        unsafe { ffi::rocksdb_compact_range(self.db.0, ptr::null(), 0, ptr::null(), 0) }
    }

    pub fn wait_for_compactions(&self) {
        let any = |property: &CStr| {
            let mut count = 0;
            // SAFETY: all pointers outlive the call.
            unsafe { ffi::rocksdb_property_int(self.db.0, property.as_ptr(), &raw mut count) };
            count > 0
        };
        while (any(c"rocksdb.compaction-pending") || any(c"rocksdb.num-running-compactions"))
            && !any(c"rocksdb.background-errors")
        {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
