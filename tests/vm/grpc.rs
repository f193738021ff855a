//! The `Vms` service over TCP, as an orchestrator with a token sees it.

use std::os::unix::ffi::OsStringExt;

use sbx_proto::commit_request::Source;
use sbx_proto::sbx_client::SbxClient;
use sbx_proto::vms_client::VmsClient;
use sbx_proto::*;
use tonic::transport::Endpoint;
use tonic::{Code, Request};

use crate::lab::Lab;

#[tokio::test]
async fn a_token_drives_its_vm_but_runs_no_program_of_its_choosing() {
    let lab = Lab::with_double();
    let server = lab.serve("--listen 127.0.0.1:0");
    let mut guest = lab.boot("");
    guest.work(1);
    let create = lab.sbx("token create -q agent --access write --repos vm --dir");
    let secret = create.arg(lab.path()).line();

    let local = Endpoint::from_shared(format!("unix:{}", server.socket().display())).unwrap();
    let info = SbxClient::new(local.connect().await.unwrap()).info(InfoRequest {}).await;
    let address = format!("http://{}", info.unwrap().into_inner().tcp_addresses[0]);
    let channel = Endpoint::from_shared(address).unwrap().connect().await.unwrap();
    let bearer = |mut request: Request<()>| {
        let value = format!("Bearer {secret}").parse().unwrap();
        request.metadata_mut().insert("authorization", value);
        Ok(request)
    };
    let mut sbx = SbxClient::with_interceptor(channel.clone(), bearer);
    let mut vms = VmsClient::with_interceptor(channel, bearer);
    let path = |name| lab.join(name).into_os_string().into_vec();
    let scope = || Some(Scope { dir: path("vm"), ..Scope::default() });

    let listed = vms.list_vms(ListVmsRequest::default()).await.unwrap().into_inner().vms;
    assert_eq!((&*listed[0].state, listed[0].api_socket.len()), ("running", 0));
    let suspend = SuspendVmRequest { scope: scope(), ..Default::default() };
    assert_eq!(vms.suspend_vm(suspend).await.unwrap().into_inner().id, lab.tip("main"));

    let resume = |firecracker| ResumeVmRequest { scope: scope(), firecracker, force: false };
    let start = StartVmRequest { scope: scope(), to: path("new"), ..Default::default() };
    let serve =
        ServeMemoryRequest { scope: scope(), socket: path("pages.sock"), ..Default::default() };
    let source = Source::Firecracker(FirecrackerSource { socket: path("api.sock"), diff: false });
    let capture = CommitRequest { scope: scope(), source: Some(source), ..Default::default() };
    for refused in [
        vms.resume_vm(resume(path("guest"))).await.unwrap_err(),
        vms.start_vm(start).await.unwrap_err(),
        vms.serve_memory(serve).await.unwrap_err(),
        vms.doctor(DoctorRequest { firecracker: path("guest"), ..Default::default() })
            .await
            .unwrap_err(),
        sbx.commit(capture).await.unwrap_err(),
    ] {
        assert_eq!(refused.code(), Code::PermissionDenied, "{refused}");
    }

    vms.resume_vm(resume(Vec::new())).await.unwrap();
    guest.assert_intact();
    let commit = sbx.commit(CommitRequest { scope: scope(), ..Default::default() }).await;
    assert_eq!(commit.unwrap().into_inner().id, lab.tip("main"));
    // Here it would wait for our connections, which only this thread can close.
    tokio::task::spawn_blocking(|| drop(server)).await.unwrap();
}
