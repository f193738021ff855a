//! What a token may mount, see mounted and unmount.

use sbx_proto::mounts_client::MountsClient;
use sbx_proto::*;
use tonic::Code;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use crate::support::*;

type Mounts = MountsClient<InterceptedService<Channel, Bearer>>;

/// A client with a token made by `sbx token create ARGS`.
async fn with_token(served: &Served, args: &str) -> Mounts {
    let secret = served.env.sbx(&format!("token create -q {args}")).line();
    MountsClient::with_interceptor(unix_channel(&served.server).await, Bearer(Some(secret)))
}

fn view(repo: &str, rev: &str, dir: Vec<u8>) -> MountRequest {
    MountRequest { scope: scope(repo, ""), rev: rev.into(), dir, allow_other: false }
}

#[tokio::test(flavor = "multi_thread")]
async fn mounting_takes_write_access_to_the_repo_and_the_directory() {
    let mut served = Served::start("").await;
    put(&mut served.owner, "mine", "main", b"x").await;
    let hidden = put(&mut served.owner, "theirs", "main", b"y").await;
    served.env.sh("mkdir granted private; ln -s ../private granted/out");
    let inside = || served.path("granted/view");

    let mut reader = with_token(&served, "reader --repos mine --dir granted").await;
    refused(reader.mount(view("mine", "main", inside())).await, Code::PermissionDenied);
    refused(reader.unmount(UnmountRequest { dir: inside() }).await, Code::PermissionDenied);
    reader.list_mounts(ListMountsRequest::default()).await.unwrap();

    let mut writer = with_token(&served, "writer --repos mine --access write --dir granted").await;
    for rev in ["main", ""] {
        refused(writer.mount(view("theirs", rev, inside())).await, Code::PermissionDenied);
    }
    refused(writer.mount(view("mine", &hidden, inside())).await, Code::NotFound);
    let of_theirs = ListMountsRequest { repo: "theirs".into(), ..Default::default() };
    refused(writer.list_mounts(of_theirs).await, Code::PermissionDenied);
    for name in ["private", "granted/out", "granted/../private"] {
        let mount = writer.mount(view("mine", "main", served.path(name))).await;
        assert_eq!(refused(mount, Code::PermissionDenied).reason, "PATH_DENIED");
        let unmount = writer.unmount(UnmountRequest { dir: served.path(name) }).await;
        assert_eq!(refused(unmount, Code::PermissionDenied).reason, "PATH_DENIED");
    }
    assert_eq!(served.env.sbx("mount").ok(), "");
}

mod root {
    use super::*;
    use crate::common::{Mount, assert_contains};

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs root"]
    async fn a_token_neither_sees_nor_removes_the_mounts_of_other_repos() {
        let mut served = Served::start("").await;
        put(&mut served.owner, "mine", "main", b"x").await;
        let hidden = put(&mut served.owner, "theirs", "main", b"y").await;
        served.env.sh("mkdir granted; sbx mount main granted/view --repo theirs
                       sbx checkout main --repo theirs --to granted/lazy --lazy");
        let mut client = with_token(&served, "t --repos mine --access write --dir granted").await;
        let own = served.path("granted/own");
        client.mount(view("mine", "", own.clone())).await.unwrap();
        assert_eq!(served.env.read("granted/own/branches/main/f"), "x");
        assert!(!served.env.has(format!("granted/own/commits/{hidden}")));

        let listed = client.list_mounts(ListMountsRequest::default()).await.unwrap().into_inner();
        assert!(listed.mounts.iter().map(|mount| &mount.dir).eq([&own]));
        for name in ["granted/view", "granted/lazy"] {
            let dir = served.path(name);
            refused(client.unmount(UnmountRequest { dir: dir.clone() }).await, Code::NotFound);
            refused(client.mount(view("mine", "main", dir)).await, Code::FailedPrecondition);
            assert_eq!(served.env.read(format!("{name}/f")), "y");
        }
        client.unmount(UnmountRequest { dir: own }).await.unwrap();
        assert!(!served.env.has("granted/own"));
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs root"]
    async fn a_token_leaves_no_set_id_program_or_device_on_the_host() {
        let served = Served::start("").await;
        served.env.sh("mkdir tree granted; cd tree; cp /bin/true su; cp su ping; chmod 6755 su
            setcap cap_net_raw+p ping; mknod disk b 8 0; sbx commit --repo r --dir .");
        let mut client = served.with_token("t --repos r --access write --dir granted").await;
        let privileged = |dir: &str| {
            served.env.sh(&format!("cd {dir}; find . -perm /6000 -o -type b | sort; getcap ping"))
        };
        let all = privileged("tree");
        assert_eq!(all.lines().count(), 3);
        for (dir, lazy) in [("granted/copy", false), ("granted/lazy", true)] {
            let (scope, to, rev) = (scope("r", ""), served.path(dir), "main".to_owned());
            let request = CheckoutRequest { scope, lazy, to, rev, ..Default::default() };
            client.checkout(request).await.unwrap();
        }
        assert_eq!(privileged("granted/copy"), "");
        assert_contains(&served.env.sh("findmnt -no VFS-OPTIONS granted/lazy"), "nosuid,nodev");

        // A mount that ignores them can have them back, and the owner's own cannot.
        served.env.sbx("checkout main --repo r --lazy --to granted/owners").ok();
        for dir in ["granted/lazy", "granted/owners"] {
            served.env.sh(&format!("cd {dir}; rm su ping disk"));
            let scope = Some(Scope { dir: served.path(dir), ..Scope::default() });
            client.rollback(RollbackRequest { scope, ..Default::default() }).await.unwrap();
        }
        assert_eq!(privileged("granted/lazy"), all);
        assert_eq!(privileged("granted/owners"), "");

        served.env.sh("cd granted/copy; touch su ping new; sbx commit");
        served.env.sbx("checkout main --repo r --to again").ok();
        assert_eq!(privileged("again"), all);
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs root"]
    async fn a_token_works_in_a_lazy_workspace_that_forbids_what_its_directory_does() {
        let mut served = Served::start("").await;
        put(&mut served.owner, "r", "main", b"x").await;
        let granted = Mount::new(&served.env, "granted", "mount -t tmpfs -o nosuid,nodev tmpfs");
        let mut client = served.with_token("t --repos r --access write --dir granted").await;
        let (to, rev) = (served.path("granted/ws"), "main".to_owned());
        let here = || Some(Scope { dir: to.clone(), ..Scope::default() });
        let lazy = CheckoutRequest { lazy: true, to: to.clone(), rev, ..Default::default() };
        client.checkout(CheckoutRequest { scope: scope("r", ""), ..lazy }).await.unwrap();
        assert_contains(&granted.sh("findmnt -no VFS-OPTIONS ws"), "nosuid,nodev");

        granted.write("ws/f", "changed");
        client.commit(CommitRequest { scope: here(), ..Default::default() }).await.unwrap();
        assert_eq!(read(&mut client, "r", "main", "f").await.unwrap(), b"changed");
        let back = RollbackRequest { scope: here(), rev: "HEAD~1".into(), ..Default::default() };
        client.rollback(back).await.unwrap();
        assert_eq!(granted.read("ws/f"), "x");
        let remove = RemoveWorkspaceRequest { dir: to.clone(), ..Default::default() };
        client.remove_workspace(remove).await.unwrap();
    }
}
