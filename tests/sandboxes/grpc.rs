//! The `Sandboxes` service.

use std::os::unix::ffi::OsStringExt;

use sbx_proto::sandboxes_client::SandboxesClient;
use sbx_proto::sbx_client::SbxClient;
use sbx_proto::*;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};

use crate::common::{Server, TestEnv, wait_until};

struct Caller {
    client: SandboxesClient<Channel>,
    secret: String,
}

impl Caller {
    async fn new(env: &TestEnv, server: &Server, token: &str) -> Self {
        let mut owner =
            SbxClient::connect(format!("unix:{}", server.socket().display())).await.unwrap();
        let address =
            owner.info(InfoRequest {}).await.unwrap().into_inner().tcp_addresses.remove(0);
        let channel = Endpoint::from_shared(format!("http://{address}")).unwrap().connect().await;
        let secret = env.sbx(&format!("token create -q {token}")).line();
        Self { client: SandboxesClient::new(channel.unwrap()), secret }
    }

    fn signed<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {}", self.secret).parse().unwrap());
        request
    }

    async fn run(&self, request: RunRequest) -> Result<(), Code> {
        self.client
            .clone()
            .run(self.signed(request))
            .await
            .map(drop)
            .map_err(|status| status.code())
    }

    /// All the output, and the last reply.
    async fn exec(&self, request: ExecRequest) -> Result<(Vec<u8>, ExecReply), Status> {
        let mut stream = self.client.clone().exec(self.signed(request)).await?.into_inner();
        let (mut output, mut last) = Default::default();
        while let Some(reply) = stream.message().await? {
            Vec::extend(&mut output, reply.output.iter().flat_map(|piece| piece.data.clone()));
            last = reply;
        }
        Ok((output, last))
    }
}

fn path(env: &TestEnv, name: &str) -> Vec<u8> {
    env.join(name).into_os_string().into_vec()
}

fn script(env: &TestEnv, dir: &str, script: &str) -> ExecRequest {
    let command = ["sh", "-ec", script].map(Vec::from).into();
    ExecRequest {
        scope: Some(Scope { dir: path(env, dir), ..Scope::default() }),
        program: Some(Program { command, ..Program::default() }),
        ..ExecRequest::default()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_runs_commands_in_its_own_sandboxes_alone() {
    let env = TestEnv::direct();
    let server = env.serve("--listen 127.0.0.1:0");
    env.sandbox("other", "--kind container");
    env.sh("mkdir mine; cp image.tar mine");
    let caller =
        Caller::new(&env, &server, "writer --repos box --access write --dir mine --kind container")
            .await;
    let request = RunRequest {
        image: "test".into(),
        archive: path(&env, "mine/image.tar"),
        to: path(&env, "mine/box"),
        kind: "container".into(),
        ..RunRequest::default()
    };
    for denied in [
        RunRequest { archive: path(&env, "image.tar"), ..request.clone() },
        RunRequest { to: path(&env, "box"), ..request.clone() },
        RunRequest { to: path(&env, "mine/unlisted"), ..request.clone() },
        RunRequest { network: "public".into(), ..request.clone() },
        RunRequest { publish: vec!["0:80".into()], ..request.clone() },
        RunRequest { firecracker: path(&env, "mine/program"), ..request.clone() },
        RunRequest { archive: Vec::new(), image: "127.0.0.1:1/image".into(), ..request.clone() },
    ] {
        assert_eq!(caller.run(denied.clone()).await, Err(Code::PermissionDenied), "{denied:?}");
    }
    caller.run(request).await.unwrap();

    let step =
        ExecRequest { input: b"text".into(), ..script(&env, "mine/box", "tee /work/f; exit 3") };
    let (output, last) = caller.exec(step).await.unwrap();
    assert_eq!((output.as_slice(), last.exit.unwrap().code), (&b"text"[..], 3));
    assert_eq!(env.sbx(&format!("cat --repo box {}:/work/f", last.commit)).ok(), "text");

    let program = Some(Program { copy_out: b"/work/f".into(), ..Program::default() });
    let (archive, _) =
        caller.exec(ExecRequest { program, ..script(&env, "mine/box", "") }).await.unwrap();
    let program = Some(Program { copy_in: b"/work/g".into(), ..Program::default() });
    caller
        .exec(ExecRequest { program, input: archive, ..script(&env, "mine/box", "") })
        .await
        .unwrap();
    assert_eq!(env.read("mine/box/work/g"), "text");

    let reader = Caller::new(&env, &server, "reader --repos box --access read --dir mine").await;
    for (who, dir) in [(&caller, "other"), (&reader, "mine/box")] {
        assert_eq!(
            who.exec(script(&env, dir, "true")).await.unwrap_err().code(),
            Code::PermissionDenied
        );
    }
    let plain = env.mkdir("mine/plain");
    plain.sbx("init --repo box --branch plain").ok();
    let refusal = caller.exec(script(&env, "mine/plain", "touch ran")).await.unwrap_err();
    assert_eq!((refusal.code(), plain.has("ran")), (Code::InvalidArgument, false));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_call_ends_its_command() {
    let env = TestEnv::direct();
    let server = env.serve("--listen 127.0.0.1:0");
    let sandbox = crate::container(&env, "");
    let caller = Caller::new(&env, &server, "t --repos box --access write --dir box").await;
    let request = caller.signed(script(&env, "box", "sleep 1000"));
    let mut stream = caller.client.clone().exec(request).await.unwrap().into_inner();
    assert_ne!(stream.message().await.unwrap().unwrap().process, "");
    let is_running =
        || sandbox.exec("--no-commit", "ps | grep 'sleep 100[0]'").run().status.success();
    assert!(is_running());
    drop(stream);
    wait_until("it to end", || !is_running());
}
