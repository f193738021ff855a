//! Clients that share no code with sbx.

use std::path::Path;

use crate::common::assert_contains;
use crate::support::Served;

fn project_file(name: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name).display().to_string()
}

fn generate_python_stubs(served: &Served) {
    let script = r#"mkdir stubs; python -m grpc_tools.protoc -I"$0" --{python,grpc_python}_out=stubs "$0"/sbx/v1/*.proto"#;
    served.env.call("bash").args(["-ec", script, &project_file("proto")]).ok();
}

/// A stand-in for a server of another release, which answers only `Info`.
const OTHER_RELEASE: &str = "
import sys, grpc
from concurrent.futures import ThreadPoolExecutor
from sbx.v1 import admin_pb2, sbx_pb2_grpc
class Old(sbx_pb2_grpc.SbxServicer):
    def Info(self, request, context):
        return admin_pb2.InfoReply(version='0.0.1')
server = grpc.server(ThreadPoolExecutor())
sbx_pb2_grpc.add_SbxServicer_to_server(Old(), server)
server.add_insecure_port('unix:' + sys.argv[1])
server.start()
server.wait_for_termination()
";

#[tokio::test(flavor = "multi_thread")]
async fn a_server_of_another_version_is_named() {
    let served = Served::start("").await;
    generate_python_stubs(&served);
    let (env, socket) = (&served.env, served.env.mkdir("old").join("sbx.sock"));
    let _old = env
        .call("python")
        .env("PYTHONPATH", "stubs")
        .args(["-c", OTHER_RELEASE])
        .arg(&socket)
        .spawn();
    crate::common::wait_until("the stand-in", || {
        std::os::unix::net::UnixStream::connect(&socket).is_ok()
    });
    let complaint = env.sbx("repo list --store old").fails(1);
    assert_contains(&complaint, "0.0.1");
    assert_contains(&complaint, env!("CARGO_PKG_VERSION"));
}

mod grpcurl {
    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs grpcurl"]
    async fn finds_and_calls_the_api_by_reflection() {
        let served = Served::start("").await;
        let id = served.env.workspace("r").sbx("commit -q --allow-empty").line();
        let grpcurl = |args: &[&str]| served.env.call("grpcurl").arg("-plaintext").args(args);
        let (socket, tcp) =
            (format!("unix://{}", served.server.socket().display()), &served.info.tcp_addresses[0]);
        assert_contains(&grpcurl(&[&socket, "list"]).ok(), "sbx.v1.Sbx");
        assert_contains(
            &grpcurl(&[&socket, "describe", "sbx.v1.Sbx.Commit"]).ok(),
            "Stores a workspace",
        );
        assert_contains(&grpcurl(&[&socket, "grpc.health.v1.Health/Check"]).ok(), "SERVING");

        let token = format!(
            "authorization: Bearer {}",
            served.env.sbx("token create t --repos r -q").line()
        );
        let log = |request| grpcurl(&["-H", &token, "-d", request, tcp, "sbx.v1.Sbx/Log"]);
        assert_contains(&log(r#"{"scope": {"repo": "r"}}"#).ok(), &id);
        assert_contains(
            &log(r#"{"scope": {"repo": "r"}, "rev": "absent"}"#).run().stderr,
            r#""reason": "NOT_FOUND""#,
        );
        assert_contains(&grpcurl(&[tcp, "list"]).run().stderr, "Unauthenticated");
    }
}
