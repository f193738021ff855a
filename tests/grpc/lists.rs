//! Paging, and watching the operation log.

use sbx_proto::*;
use tonic::Code;

use crate::support::*;

/// Checks that pages of every small size add up to the whole list, and returns its length.
macro_rules! pages_add_up {
    ($client:expr, $method:ident, $request:expr, $items:ident) => {{
        let whole = $client.$method($request).await.unwrap().into_inner();
        assert_eq!(whole.next_page_token, "");
        for size in 1..=3 {
            let (mut request, mut items) = ($request, Vec::new());
            request.page_size = size;
            loop {
                let page = $client.$method(request.clone()).await.unwrap().into_inner();
                assert!(page.$items.len() <= size as usize);
                items.extend(page.$items);
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    break;
                }
            }
            assert_eq!(items, whole.$items);
        }
        whole.$items.len()
    }};
}

#[tokio::test(flavor = "multi_thread")]
async fn every_list_is_paged() {
    let mut served = Served::start("").await;
    served.env.workspace("r").sh(
        "mkdir -p a/b a.b; touch a/b/c a/d a.b/e a0
         for n in 1 2 3 4; do echo $n > f; sbx commit; sbx rollback; echo unsaved $n > f; sbx rollback; sbx token create t$n --repos r; done
         sbx fork HEAD~2 -n 3 --to ../forks
         for n in 1 2 3; do echo $n > ../forks/$n/g; sbx -C ../forks/$n commit; sbx commit --repo r$n --dir .; done",
    );
    let (client, scope) = (&mut served.owner, || scope("r", ""));
    assert_eq!(
        pages_add_up!(client, log, LogRequest { scope: scope(), ..Default::default() }, commits),
        4
    );
    assert_eq!(
        pages_add_up!(
            client,
            log,
            LogRequest { scope: scope(), all: true, ..Default::default() },
            commits
        ),
        7
    );
    assert_eq!(
        pages_add_up!(
            client,
            log,
            LogRequest { scope: scope(), saved: true, ..Default::default() },
            commits
        ),
        4
    );
    assert_eq!(
        pages_add_up!(
            client,
            list_files,
            ListFilesRequest { scope: scope(), ..Default::default() },
            entries
        ),
        4
    );
    assert_eq!(
        pages_add_up!(
            client,
            list_files,
            ListFilesRequest { scope: scope(), recursive: true, ..Default::default() },
            entries
        ),
        8
    );
    assert_eq!(
        pages_add_up!(
            client,
            list_refs,
            ListRefsRequest { scope: scope(), ..Default::default() },
            refs
        ),
        4
    );
    assert_eq!(pages_add_up!(client, list_repos, ListReposRequest::default(), repos), 4);
    assert_eq!(
        pages_add_up!(client, list_workspaces, ListWorkspacesRequest::default(), workspaces),
        4
    );
    assert_eq!(pages_add_up!(client, list_tokens, ListTokensRequest::default(), tokens), 4);
    assert!(
        pages_add_up!(client, list_operations, ListOperationsRequest::default(), operations) > 15
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn large_replies_stay_under_a_default_client_s_limit() {
    let mut served = Served::start("").await;
    let text = |word: &str| format!("{word}{}\n", "x".repeat(2000)).repeat(1500);
    let old = put(&mut served.owner, "r", "main", text("old").as_bytes()).await;
    put(&mut served.owner, "r", "main", text("new").as_bytes()).await;
    let request = DiffRequest {
        scope: scope("r", ""),
        old,
        detail: DiffDetail::Patch.into(),
        ..Default::default()
    };
    let replies = collect(served.owner.diff(request).await).await.unwrap();
    let patch: Vec<u8> = replies
        .into_iter()
        .flat_map(|reply| {
            [reply.patch_start, reply.changes.into_iter().flat_map(|change| change.patch).collect()]
        })
        .flatten()
        .collect();
    assert!(patch.len() > 6_000_000);
    assert!(patch == served.env.sbx("diff main~1 main --repo r").bytes());
}

#[tokio::test(flavor = "multi_thread")]
async fn watch_resumes_from_its_cursor_across_a_restart() {
    let mut served = Served::start("").await;
    put(&mut served.owner, "r", "main", b"before").await;
    let request = WatchRequest { repo: "r".into(), after: None };
    let mut watch = served.owner.watch(request).await.unwrap().into_inner();
    assert_eq!(next(&mut watch).await.unwrap().unwrap().operation, None);
    put(&mut served.owner, "other", "main", b"unwatched").await;
    let live = put(&mut served.owner, "r", "main", b"live").await;
    let seen = next(&mut watch).await.unwrap().unwrap();
    assert_eq!(seen.operation.unwrap().updates[0].new, live);

    served.server.stop().expect(0);
    assert_eq!(refused(next(&mut watch).await, Code::Unavailable).reason, "SHUTTING_DOWN");
    let missed = served.env.sh("mkdir d; sbx commit -q --repo r --dir d");
    let mut served = Served::start_in(served.env, "").await;
    let request = WatchRequest { repo: "r".into(), after: Some(seen.cursor) };
    let mut watch = served.owner.watch(request).await.unwrap().into_inner();
    next(&mut watch).await.unwrap();
    assert_eq!(
        next(&mut watch).await.unwrap().unwrap().operation.unwrap().updates[0].new,
        missed.trim()
    );

    let future = WatchRequest { repo: String::new(), after: Some(1000) };
    refused(collect(served.owner.watch(future).await).await, Code::InvalidArgument);
}
