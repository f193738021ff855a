//! Every verb against every driver. A new kind needs a line below, and a way to start in `kinds`.

#[path = "../common/mod.rs"]
mod common;

mod kinds;
mod verbs;

/// One test for each verb, in a module named after the kind.
macro_rules! conforms {
    ($kind:ident $(, $need:literal)?) => {
        conforms!(@ $kind [$(#[ignore = $need])?] commit status_and_diff checkout rollback_and_undo
            fork merge conflict restore revert exec remove random_steps);
    };
    (@ $kind:ident $attributes:tt $($verb:ident)*) => {
        mod $kind {
            $(conforms!(@test $kind $attributes $verb);)*
        }
    };
    (@test $kind:ident [$($attribute:tt)*] $verb:ident) => {
        #[test]
        $($attribute)*
        fn $verb() {
            let subject = crate::kinds::$kind();
            crate::verbs::$verb(&subject.place);
            subject.env.sbx("verify").ok();
        }
    };
}

conforms!(directory);

mod root {
    conforms!(overlay, "needs root");
    conforms!(lazy, "needs root");
    conforms!(lazy_without_root, "needs root");
    conforms!(container, "needs root");
}

mod gvisor {
    conforms!(gvisor, "needs root and runsc");
}
