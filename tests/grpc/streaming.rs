//! Data in and out, for callers that share no filesystem with the server.

use sbx_proto::upload_request::Part;
use sbx_proto::*;
use tonic::Code;

use crate::common::{GIB, MIB, PAGE, assert_same_bytes, disk_usage, noise, write_at};
use crate::support::*;

fn file(path: &str, size: u64, diff: bool) -> Part {
    Part::File(UploadFile { path: path.into(), size, diff })
}

fn extent(offset: u64, data: &[u8]) -> Part {
    Part::Extent(Extent { offset, data: data.into() })
}

fn vm(commit: CommitRequest, memory: Vec<Part>) -> Vec<Part> {
    let rest = [file("vmstate", 5, false), extent(0, b"state"), Part::Finish(true)];
    [header(commit)].into_iter().chain(memory).chain(rest).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tree_goes_in_and_comes_out_as_gnu_tar_has_it() {
    let mut served = Served::start("").await;
    let source = served.env.mkdir("source");
    source.write("deep/big", noise(1, 5 * MIB));
    source.sh("echo text > a; ln a hard; ln -s nowhere link; mkdir empty; mkfifo fifo; chmod 4750 a; setfattr -n user.k -v v a");
    let tar = source.call("tar").args(["--format=posix", "--xattrs", "-c", "."]).bytes();
    upload_tar(&mut served.owner, commit_to("r", "main"), &tar).await.unwrap();

    served.env.sbx("checkout main --repo r --to copy").ok();
    served.env.dir("copy").snapshot().assert_eq(&source.snapshot());

    let request = ReadTarRequest { scope: scope("r", ""), ..Default::default() };
    let parts = collect(served.owner.read_tar(request).await).await.unwrap();
    let tar: Vec<u8> = parts.into_iter().flat_map(|part| part.data).collect();
    let unpacked = served.env.mkdir("unpacked");
    unpacked.call("tar").args(["--xattrs", "-xp"]).stdin(tar).ok();
    unpacked.snapshot().assert_eq(&source.snapshot());
}

#[tokio::test(flavor = "multi_thread")]
async fn extents_keep_holes_and_a_diff_keeps_the_parent() {
    let mut served = Served::start("").await;
    let (size, model) = (5 * GIB, served.env.join("model"));
    std::fs::File::create(&model).unwrap().set_len(size).unwrap();
    let mut expect = String::new();
    let full =
        [(0, noise(1, 3 * MIB)), (3 * MIB + 7, noise(2, 100)), (4 * GIB + PAGE, noise(3, PAGE))];
    let diff =
        [(PAGE, vec![0; PAGE as usize]), (2 * GIB, noise(4, PAGE)), (size - PAGE, noise(5, PAGE))];
    for (step, extents) in [full, diff].into_iter().enumerate() {
        let mut memory = vec![file("memory", size, step == 1)];
        for (offset, data) in extents {
            write_at(&model, offset, &data);
            memory.push(extent(offset, &data));
        }
        let commit = CommitRequest { expect, ..commit_to("vm", "main") };
        expect = upload(&mut served.owner, vm(commit, memory)).await.unwrap().into_inner().id;
        served.env.sbx(&format!("checkout main --repo vm --to out{step}")).ok();
        assert_same_bytes(&served.env.join(format!("out{step}/memory")), &model);
    }
    assert!(disk_usage(served.env.store()) < 16 * MIB);

    let request = ReadFileRequest {
        scope: scope("vm", ""),
        path: "memory".into(),
        sparse: true,
        ..Default::default()
    };
    let parts = collect(served.owner.read_file(request).await).await.unwrap();
    let copy = served.env.join("copy");
    std::fs::File::create(&copy).unwrap().set_len(parts[0].size).unwrap();
    parts.iter().for_each(|part| write_at(&copy, part.offset, &part.data));
    assert_same_bytes(&copy, &model);
    assert!(disk_usage(&copy) < 4 * MIB);
}

#[tokio::test(flavor = "multi_thread")]
async fn streamed_and_named_files_give_the_same_content() {
    let mut served = Served::start("").await;
    let data = noise(1, 2 * MIB + 17);
    served.env.write("memory", &data);
    served.env.write("vmstate", "state");
    served.env.sbx("commit --repo vm --branch named --memory memory --vmstate vmstate").ok();
    let mut memory = vec![file("memory", data.len() as u64, false)];
    memory.extend(
        data.chunks(70_001).zip((0..).step_by(70_001)).map(|(piece, at)| extent(at, piece)),
    );
    upload(&mut served.owner, vm(commit_to("vm", "streamed"), memory)).await.unwrap();
    let ids = |branch| {
        let listing = served.env.sbx(&format!("ls {branch} --repo vm")).json();
        Vec::from_iter(
            listing["entries"].as_array().unwrap().iter().map(|entry| entry["id"].clone()),
        )
    };
    assert_eq!(ids("streamed"), ids("named"));
}

#[tokio::test(flavor = "multi_thread")]
async fn any_range_of_a_file_can_be_read() {
    let mut served = Served::start("").await;
    let data = [noise(1, MIB), vec![0; MIB as usize], noise(2, MIB)].concat();
    put(&mut served.owner, "r", "main", &data).await;
    let (mut random, size) = (fastrand::Rng::with_seed(1), data.len() as u64);
    let edges = [(0, 0), (size, 1), (size + 1, 1), (1, u64::MAX), (u64::MAX, u64::MAX)];
    for (offset, length) in
        edges.into_iter().chain((0..10).map(|_| (random.u64(..size), random.u64(..size))))
    {
        let request = ReadFileRequest {
            scope: scope("r", ""),
            path: "f".into(),
            offset,
            length: Some(length),
            ..Default::default()
        };
        let parts = collect(served.owner.read_file(request).await).await.unwrap();
        assert_eq!(parts[0].size, size);
        let wanted =
            &data[offset.min(size) as usize..offset.saturating_add(length).min(size) as usize];
        assert!(parts.iter().flat_map(|part| &part.data).eq(wanted), "{length} from {offset}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn extents_that_do_not_fit_are_refused() {
    let mut served = Served::start("").await;
    let memory = || file("memory", MIB, false);
    for parts in [
        vec![extent(0, b"no file yet")],
        vec![memory(), extent(MIB - 1, b"past the end")],
        vec![memory(), extent(u64::MAX, b"overflow")],
        vec![memory(), extent(PAGE, b"later"), extent(0, b"earlier")],
        vec![memory(), memory()],
        vec![memory(), Part::Tar(vec![0; 1024])],
        vec![memory(), file("../escape", 1, false)],
        vec![memory(), file("disks/../escape", 1, false)],
        vec![file("memory", u64::MAX, false)],
        vec![file("memory", MIB, true)],
        vec![],
    ] {
        let description = format!("{:.200}", format!("{parts:?}"));
        let status = upload(&mut served.owner, vm(commit_to("vm", "main"), parts))
            .await
            .expect_err(&description);
        let clear = matches!(status.code(), Code::InvalidArgument | Code::ResourceExhausted);
        assert!(clear, "{description}: {status}");
    }
    assert_eq!(served.tip("vm", "main"), None);
}
