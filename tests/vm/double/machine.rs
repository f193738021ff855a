//! The double's VM: the guest's commands, and Firecracker's rules for snapshots.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;

use serde_json::{Value, json};

use super::memory::Memory;
use crate::guest::{PAGE, checksum, first_word, pattern};

pub struct Machine {
    pub config: Value,
    pub running: bool,
    memory: Memory,
    dirty: BTreeSet<u64>,
    drives: Vec<File>,
    _vsock: Option<UnixListener>,
    /// Device state: it lives in the vmstate file, so it shows whether that matches the memory.
    fills: u64,
    /// How the next snapshot goes wrong.
    fault: Option<String>,
    snapshotted_since_pause: bool,
    vsock_hung: bool,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn memory_bytes(config: &Value) -> u64 {
    config["machine-config"]["mem_size_mib"].as_u64().unwrap() << 20
}

impl Machine {
    pub fn boot(config: Value) -> Result<Self, String> {
        let kernel = fs::read(text(&config["boot-source"]["kernel_image_path"]));
        if !kernel.is_ok_and(|bytes| bytes.starts_with(b"\x7fELF")) {
            return Err("Cannot load kernel due to invalid kernel image".into());
        }
        let memory = Memory::anonymous(memory_bytes(&config));
        Self::assemble(config, memory, true, 0)
    }

    pub fn load(request: &Value, format: &str) -> Result<Self, String> {
        let state = fs::read(text(&request["snapshot_path"])).map_err(|e| e.to_string())?;
        let state: Value = serde_json::from_slice(&state).map_err(|_| "CRC64 validation failed")?;
        if state["format"] != format {
            return Err(format!("Invalid data version: {}", state["format"]));
        }
        let mut config = state["config"].clone();
        config["machine-config"]["track_dirty_pages"] = json!(request["track_dirty_pages"] == true);
        if let Some(path) = request["vsock_override"].get("uds_path") {
            config["vsock"]["uds_path"] = path.clone();
        }
        for wanted in request["network_overrides"].as_array().into_iter().flatten() {
            let interfaces = config["network-interfaces"].as_array_mut();
            let mut interfaces = interfaces.into_iter().flatten();
            let interface = interfaces.find(|found| found["iface_id"] == wanted["iface_id"]);
            interface.ok_or("Unknown Network Device")?["host_dev_name"] =
                wanted["host_dev_name"].clone();
        }
        let (backend, bytes) = (&request["mem_backend"], memory_bytes(&config));
        let path = text(&backend["backend_path"]);
        let memory = match text(&backend["backend_type"]) {
            "Uffd" => Memory::from_page_server(path, bytes),
            _ if config["machine-config"]["huge_pages"] == "2M" => {
                return Err("Cannot restore hugetlbfs backed snapshot by mapping a file".into());
            }
            _ => Memory::from_file(path, bytes),
        };
        let memory = memory.map_err(|error| format!("Failed to load guest memory: {error}"))?;
        let fills = state["fills"].as_u64().unwrap();
        Self::assemble(config, memory, request["resume_vm"] == true, fills)
    }

    fn assemble(config: Value, memory: Memory, running: bool, fills: u64) -> Result<Self, String> {
        let mut drives = Vec::new();
        for drive in config["drives"].as_array().unwrap() {
            let (path, writable) = (text(&drive["path_on_host"]), drive["is_read_only"] != true);
            let file = File::options().read(true).write(writable).open(path);
            drives.push(file.map_err(|error| format!("Error manipulating {path}: {error}"))?);
        }
        let vsock = config["vsock"]["uds_path"].as_str().map(UnixListener::bind);
        Ok(Self {
            _vsock: vsock.transpose().map_err(|error| format!("vsock: {error}"))?,
            config,
            running,
            memory,
            dirty: BTreeSet::new(),
            drives,
            fills,
            fault: None,
            snapshotted_since_pause: true,
            vsock_hung: false,
        })
    }

    pub fn set_running(&mut self, running: bool, version: &str) {
        let buggy = matches!(version, "1.16.0" | "1.16.1");
        match (self.running, running) {
            (true, false) => self.snapshotted_since_pause = false,
            (false, true) => self.vsock_hung = buggy && !self.snapshotted_since_pause,
            _ => {}
        }
        self.running = running;
    }

    pub fn snapshot(&mut self, request: &Value, format: &str) -> Result<(), String> {
        let fault = self.fault.take().unwrap_or_default();
        if self.running || fault == "refuse" {
            return Err("save/restore unavailable while running".into());
        }
        self.snapshotted_since_pause = true;
        self.write_snapshot(request, format)
            .map_err(|error| format!("Cannot write the snapshot: {error}"))?;
        match fault.as_str() {
            // By now the dirty bits are gone, as they are in Firecracker.
            "fsync" => return Err("Cannot perform sync_all on the memory backing file".into()),
            "stall" => {
                println!("stalled");
                crate::common::wait_until("the test", || std::path::Path::new("go-on").exists());
            }
            "crash" => super::die("panicked"),
            _ => {}
        }
        Ok(())
    }

    fn write_snapshot(&mut self, request: &Value, format: &str) -> std::io::Result<()> {
        self.drives.iter().try_for_each(File::sync_all)?;
        // As with a real guest's clocks, no two snapshots are the same.
        let clock = format!("{:?}", std::time::Instant::now());
        let state =
            json!({ "format": format, "config": self.config, "fills": self.fills, "clock": clock });
        fs::write(text(&request["snapshot_path"]), state.to_string())?;

        let mut options = File::options();
        let options = options.write(true).create(true).truncate(false);
        let file = options.open(text(&request["mem_file_path"]))?;
        let bytes = memory_bytes(&self.config);
        file.set_len(bytes)?;
        let tracked = self.config["machine-config"]["track_dirty_pages"] == true;
        let pages: Vec<u64> = match text(&request["snapshot_type"]) {
            "Diff" if tracked => self.dirty.iter().copied().collect(),
            // As Firecracker's guess from resident pages does once they are swapped out.
            "Diff" => Vec::new(),
            _ => (0..bytes / PAGE).collect(),
        };
        for page in pages {
            file.write_all_at(self.memory.page(page), page * PAGE)?;
        }
        self.dirty.clear();
        Ok(())
    }

    /// The commands of `guest.c`, and some that only the double has:
    /// `!FAULT` spoils the next snapshot, `r PAGE COUNT` gives pages back as a balloon does,
    /// `v` asks whether vsock hangs, and `x` shuts down.
    pub fn obey(&mut self, line: &str) -> u64 {
        if let Some(fault) = line.strip_prefix('!') {
            self.fault = Some(fault.into());
            return 0;
        }
        let mut words = line.split(' ');
        let command = words.next().unwrap();
        let mut number = || words.next().map_or(0, |n| u64::from_str_radix(n, 16).unwrap());
        let (first, count, seed) = (number(), number(), number());
        let (mut sum, mut block) = (0, [0; PAGE as usize]);
        for index in first..first + count {
            let mut outcome = Ok(());
            match command {
                "w" => {
                    self.memory.page(index).copy_from_slice(&pattern(index, seed));
                    self.dirty.insert(index);
                }
                "s" => sum = checksum(sum, self.memory.page(index)),
                "t" => sum = sum.wrapping_add(first_word(self.memory.page(index))),
                "r" => self.memory.release(index),
                "W" => outcome = self.drives[0].write_all_at(&pattern(index, seed), index * PAGE),
                "S" => {
                    outcome = self.drives[0].read_exact_at(&mut block, index * PAGE);
                    sum = checksum(sum, &block);
                }
                _ => {}
            }
            if outcome.is_err() {
                return u64::MAX;
            }
        }
        self.fills += u64::from(matches!(command, "w" | "W"));
        match command {
            "w" | "W" | "n" => self.fills,
            "v" => self.vsock_hung.into(),
            "x" => std::process::exit(0),
            _ => sum,
        }
    }
}
