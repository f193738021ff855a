//! `attest`, and `verify --attestation`.

use crate::common::{TestEnv, assert_contains, exit};
use crate::place::{Host, Place};

/// A host with two pushed commits, of which `alice` has signed the first in `../signed`.
fn signed(place: &Place) -> Host {
    let host = place.host_in(TestEnv::direct());
    host.env.sh(r#"
        for name in alice bob; do ssh-keygen -q -t ed25519 -N '' -f $name; done
        printf '# keys\r\nalice@example.com %s\r\n' "$(cut -d' ' -f1,2 alice.pub)" > signers
    "#);
    (1..=2).for_each(|seed| drop(host.commit_noise("file", seed, 1000)));
    host.sh("sbx attest HEAD~1 --ssh-key ../alice -o ../signed; sbx push");
    host
}

fn verify(on: &TestEnv, signer: &Host, file: &str) -> crate::common::Call {
    on.sbx("verify --attestation")
        .arg(signer.env.join(file))
        .arg("--signers")
        .arg(signer.env.join("signers"))
}

#[test]
fn ssh_keygen_and_another_host_accept_it_also_after_thinning() {
    let place = Place::directory();
    let (a, b) = (signed(&place), place.host());
    a.env.sh("ssh-keygen -Y verify -f signers -I alice@example.com -n sbx -s signed.sig < signed");
    verify(&b.env, &a, "signed").fails(exit::NOT_FOUND);
    b.sbx("pull").ok();
    for (host, has_log) in [(&a, true), (&b, false)] {
        for is_thinned in [false, true] {
            let found = verify(&host.env, &a, "signed").json();
            assert_eq!(
                [&found["signers"][0], &found["commit"]],
                ["alice@example.com", &a.tip("main~1")]
            );
            assert_eq!([&found["log_checked"], &found["thinned"]], [has_log, is_thinned]);
            host.sh("sbx prune --keep-last 1; sbx gc --now");
        }
    }
    a.env.sh(r"sed 's/$/\r/' signed > crlf; cp signed.sig crlf.sig");
    assert_eq!(verify(&a.env, &a, "crlf").arg("-q").line(), "alice@example.com");
}

#[test]
fn another_key_another_statement_or_another_history_is_refused() {
    let place = Place::directory();
    let a = signed(&place);
    a.sbx("attest --ssh-key ../bob -o ../by-bob").ok();
    assert_contains(&verify(&a.env, &a, "by-bob").fails(exit::REFUSED), "does not allow");
    a.env.sh(&format!(
        "sed s/{}/{}/ signed > forged; cp signed.sig forged.sig",
        a.tip("main~1"),
        a.tip("main")
    ));
    verify(&a.env, &a, "forged").fails(exit::DAMAGED);
    a.sbx("attest --ssh-key ../absent -o ../none").fails(exit::NOT_FOUND);
    a.sbx("attest --ssh-key ../alice -o ../alice").fails(exit::USAGE);
    a.sbx("attest --ssh-key ../signers -o ../none").fails(exit::FAILED);
    assert!(!a.env.has("none"));

    // The same commit, after another operation than before.
    a.env.sh("cp -a store earlier; mkdir d; echo 1 > d/f");
    let commit = "sbx commit -q --repo r --dir d --date 2026-01-01T00:00:00Z";
    let id = a
        .env
        .sh(&format!("{commit}; sbx attest main --repo r --ssh-key alice -o last > /dev/null"));
    assert_eq!(
        a.env.sh(&format!(
            "rm -r store; mv earlier store; sbx -C ws tag extra > /dev/null; {commit}"
        )),
        id
    );
    assert_contains(&verify(&a.env, &a, "last").fails(exit::DAMAGED), "rewritten");
    verify(&a.env, &a, "signed").ok();
    a.env.sh("sbx -C ws remote rm origin; f=$(ls store/packs/* | head -1); printf xxxx | dd of=$f bs=1 seek=600 conv=notrunc");
    verify(&a.env, &a, "signed").fails(exit::DAMAGED);
}
