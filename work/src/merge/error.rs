use bstr::BString;
use sbx_store::{ErrorKind, Fault};

#[derive(Debug, thiserror::Error)]
pub(super) enum MergeError {
    #[error("no merge is in progress")]
    NotMerging,
    #[error("conflict markers remain in {first:?}{}", match count - 1 {
        0 => String::new(),
        more => format!(" and {more} more"),
    })]
    Markers { count: usize, first: BString },
    #[error("{count} conflicts are more than the {limit} that a workspace can keep open")]
    TooManyConflicts { count: usize, limit: usize },
    #[error("there is a resolution for {0:?}, which is not in conflict")]
    NotInConflict(BString),
    #[error("that would mix the memory, device state and disks of different instants")]
    MixedMachine,
    #[error("{0:?} is in the way: it is not a directory")]
    InTheWay(BString),
    #[error("the result needs data that is no longer in the store")]
    LacksData,
}

impl Fault for MergeError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NotInConflict(_) => ErrorKind::Invalid,
            Self::LacksData => ErrorKind::Damaged,
            _ => ErrorKind::Refused,
        }
    }

    fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::NotMerging => "start one with `sbx merge REV`",
            Self::Markers { .. } => {
                "edit the files that `sbx status` lists, or add --ours or --theirs"
            }
            Self::TooManyConflicts { .. } => {
                "settle some with --ours=GLOB or --theirs=GLOB, or merge less with `-- PATH`"
            }
            Self::NotInConflict(_) => "a dry run lists the conflicts",
            Self::MixedMachine => {
                "take memory, vmstate and disks together, or copy a part out with --to DIR"
            }
            Self::InTheWay(_) => "copy the files out with --to DIR",
            Self::LacksData => "`sbx verify` shows what is affected; name only other paths",
        };
        Some(hint.to_owned())
    }
}
