//! Calls that are sent again under their request id.

use std::fs;
use std::path::PathBuf;

use sbx_proto::merges_client::MergesClient;
use sbx_proto::*;
use tonic::{Code, Request};

use crate::support::*;

/// A note has so many bytes before its call runs: the fingerprint, and a small operation number.
const NOTE_START_BYTES: usize = 36;

fn with_id<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("sbx-request-id", "once".parse().unwrap());
    request
}

fn note(served: &Served) -> PathBuf {
    fs::read_dir(served.env.store().join("requests")).unwrap().next().unwrap().unwrap().path()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_undo_is_done_once_even_if_its_reply_was_never_noted() {
    let mut served = Served::start("").await;
    let ws = served.env.workspace("ws");
    ws.sh("for n in 1 2; do echo $n >f; sbx commit; done; sbx rollback HEAD~1");
    let scope = Some(Scope { dir: served.path("ws"), ..Scope::default() });
    let undo = || with_id(UndoRequest { scope: scope.clone(), ..UndoRequest::default() });
    let first = served.owner.undo(undo()).await.unwrap().into_inner();
    assert_eq!(served.owner.undo(undo()).await.unwrap().into_inner(), first);

    fs::write(note(&served), &fs::read(note(&served)).unwrap()[..NOTE_START_BYTES]).unwrap();
    refused(served.owner.undo(undo()).await, Code::AlreadyExists);
    assert_eq!(served.tip("ws", "main"), Some(first.head));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purge_leaves_no_reply_that_quotes_the_file_and_repeats_stay_harmless() {
    let served = Served::start("").await;
    served.env.workspace("ws").sh("echo 0 >key; sbx commit; sbx fork --to ../try
         echo our-secret >key; sbx commit; cd ../try/1; echo theirs >key; sbx commit");
    let merge = async |served: &Served| {
        let request =
            MergeRequest { scope: scope("ws", "main"), rev: "try/1".into(), ..Default::default() };
        MergesClient::new(unix_channel(&served.server).await).merge(with_id(request)).await
    };
    let has_secret =
        || String::from_utf8_lossy(&fs::read(note(&served)).unwrap()).contains("our-secret");
    merge(&served).await.unwrap();
    assert!(has_secret());
    served.env.sbx("purge key --repo ws --yes").ok();
    assert!(!has_secret());

    // What took effect and has no reply is remembered for longer than the usual ten minutes.
    served.env.sh("touch -d '1 hour ago' store/requests/*");
    served.server.kill();
    refused(merge(&Served::start_in(served.env, "").await).await, Code::AlreadyExists);
}
