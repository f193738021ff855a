//! Ids for objects that are not stored, but made on demand by a [`View`](super::View).

use sbx_store::objects::{Blob, Body, Content, Data, ObjectId};

use super::fields::Fields;

/// No hash starts like this in practice.
const MARK: &[u8; 11] = b"\0guest\0file";

/// `disk` counts the disks that the view has opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handle {
    Dir {
        disk: u32,
        inode: u32,
        parent: u32,
    },
    /// Up to `2^order` bytes of a file, from `offset`.
    Span {
        disk: u32,
        inode: u32,
        offset: u64,
        order: u8,
    },
    /// Bytes that the view keeps.
    Kept(u32),
}

impl Handle {
    pub fn id(self) -> ObjectId {
        let (tag, first, second, third) = match self {
            Self::Dir { disk, inode, parent } => ([1, 0], disk, inode, parent.into()),
            Self::Span { disk, inode, offset, order } => ([2, order], disk, inode, offset),
            Self::Kept(index) => ([3, 0], index, 0, 0),
        };
        let fields: [&[u8]; 5] =
            [MARK, &tag, &first.to_le_bytes(), &second.to_le_bytes(), &third.to_le_bytes()];
        let mut id = [0; 32];
        id.iter_mut().zip(fields.concat()).for_each(|(slot, byte)| *slot = byte);
        ObjectId(id)
    }

    pub fn of(id: ObjectId) -> Option<Self> {
        let fields = id.0.strip_prefix(MARK)?;
        let (disk, inode) = (fields.le32(2), fields.le32(6));
        match (fields[0], fields[1]) {
            (1, _) => Some(Self::Dir { disk, inode, parent: fields.le32(10) }),
            (2, order @ ..64) => Some(Self::Span { disk, inode, offset: fields.le64(10), order }),
            (3, _) => Some(Self::Kept(disk)),
            _ => None,
        }
    }

    pub fn of_body(body: &Body) -> Option<Self> {
        match body {
            Body::Dir(dir) => Self::of(dir.0),
            Body::File(Content::Blob(Blob { data: Data::Chunk(id), .. })) => Self::of(id.0),
            Body::File(Content::Blob(Blob { data: Data::Node(id), .. })) => Self::of(id.0),
            _ => None,
        }
    }
}

/// Whether the id in `body` means something only to the view that it came from.
pub fn is_guest(body: &Body) -> bool {
    Handle::of_body(body).is_some()
}
