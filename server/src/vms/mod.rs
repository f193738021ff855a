//! Firecracker VMs that sbx runs: requests in, and calls of [`Vms`] out.

mod handlers;
mod lazy;

use std::env;
use std::sync::Arc;

use sbx_store::Store;
use sbx_vmm::{VmDriver, Vms};

pub(crate) use self::handlers::{describe, doctor};
use crate::Result;
use crate::sandboxes::lifecycle;

rpcs! { "Vms";
    unary StartVm(StartVmRequest) -> StartVmReply, Owner, handlers::start;
    unary SuspendVm(SuspendVmRequest) -> SuspendVmReply, Write, lifecycle::suspend;
    unary ResumeVm(ResumeVmRequest) -> ResumeVmReply, Write, lifecycle::resume;
    unary StopVm(StopVmRequest) -> StopVmReply, Write, lifecycle::stop;
    unary ListVms(ListVmsRequest) -> ListVmsReply, Read, lifecycle::list;
    unary ServeMemory(ServeMemoryRequest) -> ServeMemoryReply, Owner, handlers::serve_memory;
    unary StopServingMemory(StopServingMemoryRequest) -> StopServingMemoryReply, Owner, handlers::stop_serving_memory;
    unary Doctor(DoctorRequest) -> DoctorReply, Owner, lifecycle::doctor;
}

pub(crate) struct State {
    pub vms: Arc<Vms>,
    pub driver: VmDriver,
}

impl State {
    /// Runs for every command, so it must be cheap.
    pub fn new(store: &Arc<Store>) -> Result<Self> {
        let lazy = Box::new(lazy::OnMount::new(store));
        let tmpfs = env::var_os("SBX_STAGING_DIR").and_then(|dir| std::path::absolute(dir).ok());
        let vms = Vms::open(store.clone(), lazy, tmpfs.unwrap_or("/dev/shm".into()));
        Ok(Self { driver: VmDriver(Arc::clone(&vms)), vms })
    }
}
