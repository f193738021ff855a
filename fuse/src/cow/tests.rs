use std::fs::File;
use std::os::unix::fs::FileExt;

use sbx_store::content::{FileSource, image, read};
use sbx_store::history::{Context, Role};
use sbx_store::objects::Content;
use sbx_store::storage::Writer;
use sbx_store::{ErrorKind, Store, Task};
use sbx_work::capture::{Capture, Captured, Goal, VmParts};
use sbx_work::verbs;
use tempfile::TempDir;

use super::layer::Record;
use super::*;

struct Fixture {
    store: Store,
    dir: TempDir,
}

struct OneImage<F>(F, Image);

impl<F: Fn(&Writer) -> Result<Image> + Send> Capture for OneImage<F> {
    fn capture(&mut self, writer: &Writer, _: &Goal) -> Result<Captured> {
        self.1 = (self.0)(writer)?;
        VmParts { memory: Some(self.1), ..VmParts::default() }.write(writer, None).map(Into::into)
    }
}

impl Fixture {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self { store: Store::try_open(&dir.path().join("store")).unwrap(), dir }
    }

    fn commit(&self, write: impl Fn(&Writer) -> Result<Image> + Send) -> Bottom {
        let (task, context) = (Task::new("test"), Context::of_branch("vm", "main"));
        let mut source = OneImage(write, Image::default());
        let id =
            verbs::commit_aside(&self.store, &task, &context, None, Role::Base, "", &mut source);
        let held = self.store.hold(id.unwrap()).unwrap();
        Bottom { commit: held.id, image: source.1, _pin: Arc::new(held) }
    }

    fn reader(&self) -> Reader {
        Reader::new(self.store.objects().clone(), self.store.objects().clone())
    }

    /// From the folder, as the server does.
    fn commit_seal(&self, seal: &Seal) -> Bottom {
        let DiskState { commit, image, layers, .. } = seal.state.clone();
        let base = Bottom { commit, image, _pin: Arc::new(()) };
        let stack =
            Stack::open(&self.reader(), &self.dir.path().join("disk"), base, &layers).unwrap();
        self.commit(|writer| stack.store(writer))
    }

    fn disk(&self, bytes: &[u8]) -> Arc<Disk> {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).unwrap();
        let source = FileSource { file: &file, path: Path::new("disk"), size: bytes.len() as u64 };
        let base = self.commit(|writer| image::write(writer, &source, None));
        Disk::create(&self.reader(), &self.dir.path().join("disk"), base).unwrap()
    }

    fn reopen(&self, disk: &Disk) -> Result<Arc<Disk>> {
        disk.close();
        let pin = |id| Ok(Arc::new(self.store.hold(id)?) as Pin);
        Disk::open(&self.reader(), &self.dir.path().join("disk"), pin).map(Option::unwrap)
    }

    fn overwrite_record(&self, disk: &Disk, at: u64, bytes: &[u8]) {
        let file = File::options().write(true).open(disk.folder.layer_path(0)).unwrap();
        file.write_all_at(bytes, disk.len() + at * 32).unwrap();
    }
}

fn seal(disk: &Arc<Disk>) -> Seal {
    Disk::seal_all(std::slice::from_ref(disk)).remove(0)
}

fn contents(disk: &Disk) -> Vec<u8> {
    disk.read(0, u32::MAX).unwrap()
}

#[test]
fn random_writes_punches_seals_and_restarts_match_plain_bytes() {
    for seed in 0..6 {
        let (fixture, mut random) = (Fixture::new(), fastrand::Rng::with_seed(seed));
        let mut model = vec![0; 40 * PAGE_BYTES + random.usize(0..2) * 1234];
        random.fill(&mut model[5000..90_000]);
        let mut disk = fixture.disk(&model);
        let mut seals: Vec<(Seal, Vec<u8>)> = Vec::new();
        for step in 0..300 {
            let grain = [1, 512, PAGE_BYTES][random.usize(0..3)];
            let start = random.usize(0..model.len()) / grain * grain;
            let end = model.len().min(start + random.usize(1..20_000).next_multiple_of(grain));
            match random.u32(0..20) {
                0..9 => {
                    random.fill(&mut model[start..end]);
                    disk.write(&model[start..end], start as u64).unwrap();
                }
                9..13 => {
                    model[start..end].fill(0);
                    disk.zero(start as u64..end as u64).unwrap();
                }
                13 | 14 => seals.push((seal(&disk), model.clone())),
                15 | 16 if !seals.is_empty() => {
                    let (sealed, then) = seals.remove(random.usize(0..seals.len()));
                    let stored = fixture.commit_seal(&sealed);
                    let (objects, content) =
                        (fixture.store.objects(), Content::Image(stored.image));
                    let bytes = read::to_vec(objects.as_ref(), content, 1 << 20).unwrap();
                    assert!(bytes == Some(then), "seed {seed}, step {step}: the seal moved");
                    if random.bool() {
                        sealed.committed(stored);
                        // The layers that the others name may now go.
                        seals.clear();
                    }
                }
                17 => {
                    seals.clear();
                    disk = fixture.reopen(&disk).unwrap();
                }
                _ => {
                    let data = disk.next_data(start as u64).unwrap().unwrap_or(disk.len());
                    assert!(model[start..data as usize].iter().all(|byte| *byte == 0));
                    assert!(data == disk.len() || disk.next_hole(data).unwrap() > data);
                }
            }
            assert!(contents(&disk) == model, "seed {seed}, step {step}");
        }
        disk.close();
    }
}

#[test]
fn a_power_cut_keeps_synced_writes_and_never_shows_a_block_without_its_data() {
    let fixture = Fixture::new();
    let disk = fixture.disk(&[1; 3 * PAGE_BYTES]);
    disk.write(&[2; PAGE_BYTES], 0).unwrap();
    disk.sync().unwrap();
    disk.write(&[3; PAGE_BYTES], PAGE).unwrap();
    fixture.overwrite_record(&disk, 0, &Record::Boot(7).encode());

    let disk = fixture.reopen(&disk).unwrap();
    assert!(contents(&disk) == [[2; PAGE_BYTES], [1; PAGE_BYTES], [1; PAGE_BYTES]].concat());
    disk.write(&[4; PAGE_BYTES], 2 * PAGE).unwrap();
    disk.sync().unwrap();
    let disk = fixture.reopen(&disk).unwrap();
    assert!(contents(&disk) == [[2; PAGE_BYTES], [1; PAGE_BYTES], [4; PAGE_BYTES]].concat());
}

#[test]
fn a_damaged_list_of_blocks_is_an_error() {
    let fixture = Fixture::new();
    let disk = fixture.disk(&[1; PAGE_BYTES]);
    disk.write(b"new", 0).unwrap();
    disk.sync().unwrap();
    fixture.overwrite_record(&disk, 1, b"x");
    assert_eq!(fixture.reopen(&disk).err().map(|error| error.kind()), Some(ErrorKind::Damaged));
}

#[test]
fn a_commit_frees_the_sealed_blocks_and_trimming_holes_dirties_none() {
    let fixture = Fixture::new();
    let disk = fixture.disk(&[0; 64 * PAGE_BYTES]);
    disk.zero(0..disk.len()).unwrap();
    assert_eq!(disk.stack().dirty_bytes(), 0);
    disk.write(b"before", 10).unwrap();
    let sealed = seal(&disk);
    disk.write(b"after", 9 * PAGE).unwrap();
    assert_eq!(disk.stack().dirty_bytes(), 2 * PAGE);
    let stored = fixture.commit_seal(&sealed);
    sealed.committed(stored);
    disk.sync().unwrap();
    assert_eq!((disk.stack().dirty_bytes(), disk.folder.layer_numbers().unwrap()), (PAGE, vec![1]));
}
