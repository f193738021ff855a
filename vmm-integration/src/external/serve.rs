//! Page servers for Firecrackers that an orchestrator launches.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sbx_store::Result;
use sbx_store::history::Held;

use crate::error::Error;
use crate::files;
use crate::images::VmCommit;
use crate::uffd::PageServer;
use crate::vms::Vms;
use crate::working_set::PageSet;

impl Vms {
    /// Serves the memory of `commit` at `socket`, and returns its size.
    pub fn serve_memory(&self, commit: &Held, socket: &Path) -> Result<u64> {
        let vm = VmCommit::read(&self.store, commit)?;
        self.serves_memory();
        let mut servers = self.page_servers.lock();
        if servers.contains_key(socket) || !files::clear_stale_socket(socket) {
            return Err(Error::SocketTaken(socket.to_owned()).into());
        }
        let (mut server, _) = PageServer::new(vm.pages(&self.store), PageSet::default())?;
        server.listen(socket)?;
        servers.insert(socket.to_owned(), server);
        Ok(vm.memory.len)
    }

    /// Returns once the VMs that still used `socket` have all of their memory, with their number.
    pub fn stop_serving_memory(&self, socket: &Path) -> Result<usize> {
        let server = self.page_servers.lock().remove(socket);
        let missing =
            || sbx_store::Error::not_found("page server at", socket.as_os_str().as_bytes());
        Ok(server.ok_or_else(missing)?.clients())
    }

    /// Whether any page server is left, after those that nobody uses or can reach.
    pub(crate) fn serves_memory(&self) -> bool {
        let mut servers = self.page_servers.lock();
        servers.retain(|socket, server| server.clients() > 0 || socket.symlink_metadata().is_ok());
        !servers.is_empty()
    }
}
