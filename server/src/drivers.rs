//! Which driver each kind of workspace has.

use sbx_store::history::Kind;
use sbx_work::driver::{Driver, Drivers, HostDriver};

use crate::service::Service;

impl Drivers for Service {
    fn of(&self, kind: Kind) -> Option<&dyn Driver> {
        Some(match kind {
            Kind::Directory | Kind::Overlay => &HostDriver,
            Kind::Lazy => &*self.mounts.mounts,
            Kind::Vm => &self.vms.driver,
            Kind::Container | Kind::Gvisor => return None,
        })
    }
}
