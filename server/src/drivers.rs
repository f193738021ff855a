//! Which driver each kind of workspace has.

use sbx_sandbox::{Runtime, Runtimes};
use sbx_store::history::Kind;
use sbx_work::driver::{Driver, Drivers, HostDriver};

use crate::service::Service;

impl Drivers for Service {
    fn of(&self, kind: Kind) -> Option<&dyn Driver> {
        Some(match kind {
            Kind::Directory | Kind::Overlay => &HostDriver,
            Kind::Lazy => &*self.mounts.mounts,
            Kind::Vm | Kind::Container | Kind::Gvisor => self.runtime(kind)?,
        })
    }
}

impl Runtimes for Service {
    fn runtime(&self, kind: Kind) -> Option<&dyn Runtime> {
        match kind {
            Kind::Vm => Some(&self.vms.driver),
            Kind::Container => Some(&self.sandboxes.containers),
            Kind::Gvisor => Some(&self.sandboxes.gvisor),
            Kind::Directory | Kind::Overlay | Kind::Lazy => None,
        }
    }
}
