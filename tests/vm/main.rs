//! Live VMs, end to end.
//!
//! Each scenario runs against a stand-in for Firecracker. With `--include-ignored` it also runs
//! against the binary in `SBX_FIRECRACKER`, on KVM; that needs root, and its jailer beside it.
#![cfg(target_arch = "x86_64")]

/// Makes two tests of each function: one with the stand-in and one with Firecracker.
macro_rules! scenarios {
    (anywhere: [$($anywhere:ident),* $(,)?], as_root: [$($as_root:ident),* $(,)?] $(,)?) => {
        mod double {
            $(#[test]
            fn $anywhere() {
                super::$anywhere(&crate::lab::Lab::with_double());
            })*

            mod root {
                $(#[test]
                #[ignore = "needs root"]
                fn $as_root() {
                    super::super::$as_root(&crate::lab::Lab::with_double());
                })*
            }
        }

        scenarios!(only_firecracker: [$($anywhere,)* $($as_root,)*]);
    };
    (only_firecracker: [$($name:ident),* $(,)?]) => {
        mod firecracker {
            $(#[test]
            #[ignore = "needs KVM and SBX_FIRECRACKER"]
            fn $name() {
                super::$name(&crate::lab::Lab::with_firecracker());
            })*
        }
    };
}

#[path = "../common/mod.rs"]
mod common;
mod double;
mod guest;
mod lab;

mod api;
mod crashes;
mod devices;
mod doctor;
mod external;
mod grpc;
mod guards;
mod jail;
mod linux;
mod memory;
mod outliving;
mod remote;
mod rounds;
mod workflows;
