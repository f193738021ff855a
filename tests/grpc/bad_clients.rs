//! Whatever a client sends or fails to send, it is told why, and the server goes on.

use std::io::{Read, Write};
use std::net::TcpStream;

use sbx_proto::upload_request::Part;
use sbx_proto::*;
use tar::EntryType;
use tonic::codegen::{Service, http};
use tonic::{Code, Status};

use crate::common::{MIB, assert_contains, noise};
use crate::support::*;

async fn assert_unharmed(served: &mut Served) {
    served.wait_for_running_calls(0);
    assert_eq!(served.tip("bad", "main"), None);
    put(&mut served.owner, "good", "main", b"still serving").await;
}

/// Sends `body` as it is, with none of gRPC's framing added.
async fn raw(served: &Served, method: &str, body: &str) -> Status {
    let mut channel = unix_channel(&served.server).await;
    let request = http::Request::post(format!("/sbx.v1.Sbx/{method}"))
        .header("content-type", "application/grpc");
    std::future::poll_fn(|context| channel.poll_ready(context)).await.unwrap();
    let response =
        channel.call(request.body(tonic::body::Body::new(body.to_owned())).unwrap()).await;
    Status::from_header_map(response.unwrap().headers()).expect("the call was accepted")
}

#[tokio::test(flavor = "multi_thread")]
async fn malformed_and_oversized_messages() {
    let mut served = Served::start("").await;
    for (method, body, code) in [
        ("Commit", "", Code::InvalidArgument),
        ("Commit", "\0\0\0\0\x02\x0a\x7f", Code::InvalidArgument),
        ("Commit", "\0\0\0\0\x09cut", Code::InvalidArgument),
        ("Commit", "\x07\0\0\0\0", Code::InvalidArgument),
        ("Info", "\0\0\0\0\0\0\0\0\0\0", Code::InvalidArgument),
        ("Commit", "\0\x7f\x7f\x7f\x7f", Code::ResourceExhausted),
        ("Nothing", "\0\0\0\0\0", Code::Unimplemented),
    ] {
        let status = raw(&served, method, body).await;
        assert_eq!(status.code(), code, "{body:?}: {status}");
    }
    assert_unharmed(&mut served).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_request_harms_no_method() {
    let mut served = Served::start("").await;
    for method in sbx_proto::METHODS.iter().filter(|method| !method.streams_out) {
        let mut channel = unix_channel(&served.server).await;
        let body = tonic::body::Body::new("\0".repeat(5));
        std::future::poll_fn(|context| channel.poll_ready(context)).await.unwrap();
        let response = channel.call(http::Request::post(method.path).body(body).unwrap()).await;
        let status = Status::from_header_map(response.unwrap().headers());
        assert!(
            status.as_ref().is_none_or(|status| status.code() != Code::Internal),
            "{}: {status:?}",
            method.path
        );
    }
    assert_unharmed(&mut served).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn senseless_fields() {
    let mut served = Served::start("").await;
    let dir = served.env.mkdir("dir");
    for request in [
        commit_dir("bad", "main", b"relative".into()),
        commit_dir("bad", "main", b"/nul\0".into()),
        commit_dir("bad", "two words\n", bytes(dir.path().into())),
        commit_dir("bad\0", "main", bytes(dir.path().into())),
        commit_dir("", "main", bytes(dir.path().into())),
    ] {
        refused(served.owner.commit(request).await, Code::InvalidArgument);
    }
    let request = ListReposRequest { page_token: "?".into(), page_size: u32::MAX };
    refused(served.owner.list_repos(request).await, Code::InvalidArgument);
    assert_unharmed(&mut served).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tars_that_reach_outside_or_are_cut_short() {
    let mut served = Served::start("").await;
    let outside = served.env.mkdir("outside");
    let target = outside.path().to_str().unwrap();
    let link = |kind, target: &str| {
        let mut header = tar_header("link", kind, 0);
        header.set_link_name_literal(target).unwrap();
        header.set_cksum();
        header.as_bytes().to_vec()
    };
    for (what, tar) in [
        ("dots", tar_of(&[("../outside/f", b"x")])),
        ("inner dots", tar_of(&[("a/../../outside/f", b"x")])),
        ("absolute", tar_of(&[(&format!("{target}/f"), b"x")])),
        (
            "through a symlink",
            [link(EntryType::Symlink, target), tar_of(&[("link/f", b"x")])].concat(),
        ),
        ("a hard link out", [link(EntryType::Link, "../outside/f"), tar_of(&[])].concat()),
        ("cut in a file", tar_of(&[("f", &[7; 5000])])[..2048].to_vec()),
        ("not a tar", noise(1, 4096)),
    ] {
        let status =
            upload_tar(&mut served.owner, commit_to("bad", "main"), &tar).await.expect_err(what);
        assert_eq!(status.code(), Code::InvalidArgument, "{what}: {status}");
    }
    assert!(outside.snapshot().paths().is_empty());
    assert_unharmed(&mut served).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn endless_uploads() {
    let mut served = Served::start("--max-upload 2").await;
    let mut huge = tar_header("f", EntryType::Regular, 1 << 32);
    huge.set_cksum();
    for filler in [noise(1, MIB / 4), Vec::new()] {
        let upload = OpenUpload::start(&served.owner, commit_to("bad", "main"), |_| {}).await;
        upload.send(Part::Tar(huge.as_bytes().to_vec())).await;
        while !upload.call.is_finished() && upload.send(Part::Tar(filler.clone())).await {}
        refused(upload.finish().await, Code::ResourceExhausted);
    }
    assert_unharmed(&mut served).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_stall() {
    let mut served = Served::start("--stall-timeout 2").await;
    served.env.sh("mkdir big; truncate -s 1G big/f; sbx commit --repo big --dir big");
    let mut silent = TcpStream::connect(&served.info.tcp_addresses[0]).unwrap();
    let mut half_greeted = TcpStream::connect(&served.info.tcp_addresses[0]).unwrap();
    half_greeted.write_all(b"PRI * HTTP").unwrap();
    let mut writer = OpenUpload::start(&served.owner, commit_to("bad", "main"), |_| {}).await;
    let request =
        ReadFileRequest { scope: scope("big", ""), path: "f".into(), ..Default::default() };
    let reader = served.connect().await.read_file(request).await;

    put(&mut served.owner, "other", "main", b"meanwhile").await;
    assert_eq!(
        refused((&mut writer.call).await.unwrap(), Code::DeadlineExceeded).reason,
        "STALLED"
    );
    assert_unharmed(&mut served).await;
    assert_eq!(refused(collect(reader).await, Code::DeadlineExceeded).reason, "STALLED");
    for connection in [&mut silent, &mut half_greeted] {
        connection.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
        connection.read_to_end(&mut Vec::new()).expect("the server kept the connection");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_vanish_or_speak_something_else() {
    let mut served = Served::start("").await;
    let owner = served.server.socket().to_owned();
    // Dropping a runtime closes its sockets with no goodbye, as a killed process does.
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let started = runtime.spawn(async move {
        let endpoint = tonic::transport::Endpoint::from_shared(format!("unix:{}", owner.display()));
        let client = client(endpoint.unwrap().connect().await.unwrap(), None);
        let upload = OpenUpload::start(&client, commit_to("bad", "main"), |_| {}).await;
        upload.send(Part::Tar(tar_of(&[("f", b"whole")]))).await;
        upload
    });
    let _upload = started.await.unwrap();
    served.wait_for_running_calls(1);
    runtime.shutdown_background();

    for junk in [&b"GET / HTTP/1.1\r\n\r\n"[..], &noise(1, 5000)] {
        TcpStream::connect(&served.info.tcp_addresses[0]).unwrap().write_all(junk).unwrap();
    }
    assert_unharmed(&mut served).await;
    assert_contains(&served.server.stop().expect(0).stderr, "sbx.v1.Sbx/Upload");
}
