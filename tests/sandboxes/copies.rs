//! `sbx cp`.

use crate::common::{MIB, TestEnv, assert_contains, exit, noise};
use crate::{container, for_both_users};

for_both_users!(a_tree_comes_back_as_it_went_in);

fn a_tree_comes_back_as_it_went_in(env: &TestEnv) {
    let sandbox = container(env, "");
    env.write("big", noise(2, 3 * MIB));
    env.sh("mkdir -p tree/a/empty; cp big tree/a; echo x >'tree/é f'; chmod 750 tree/a/big; ln -s /etc tree/link");
    sandbox.sbx("cp ../tree :/work").ok();
    assert_eq!(
        sandbox.exec("", "cd /work/tree; stat -c '%a %u' a/big; readlink link").ok(),
        "750 0\n/etc\n"
    );
    sandbox.sbx("cp :/work/tree ../back").ok();
    env.sh("diff -r --no-dereference tree back; test $(stat -c %a back/a/big) = 750");
}

#[test]
fn destinations_are_as_for_cp() {
    let env = TestEnv::new();
    let sandbox = container(&env, "-w /work");
    env.sh("mkdir d out; echo 1 >d/f");
    for args in ["../d :renamed", "../d/. :/share", "../d/f :new/", "../d/f :g", "../d/f :"] {
        sandbox.sbx(&format!("cp {args}")).ok();
    }
    assert_eq!(sandbox.exec("", "cat renamed/f /usr/share/f new/f g f").ok(), "1\n".repeat(5));
    for args in [":g ../out", ":g ../out/h", ":renamed ../out", ":renamed/. ../out/made/"] {
        sandbox.sbx(&format!("cp {args}")).ok();
    }
    assert_eq!(env.sh("cd out; cat g h renamed/f made/f"), "1\n".repeat(4));

    assert_contains(&sandbox.sbx("cp :/absent ../x").fails(exit::FAILED), "/absent");
    assert_contains(&sandbox.sbx("cp ../absent :").fails(exit::NOT_FOUND), "absent");
    assert_contains(&sandbox.sbx("cp ../d :/etc/passwd/x").fails(exit::FAILED), "/etc/passwd");
    sandbox.sbx("cp ../d ../x").fails(exit::USAGE);
    assert!(!env.has("x"));
}
