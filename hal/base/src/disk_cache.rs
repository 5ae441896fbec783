//! Results that are slow to make, kept on disk.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

const MAGIC: &[u8; 16] = b"symgpu cache v1\n";
const LARGEST_FILE: u64 = 256 << 20;

/// A map from bytes to bytes, with a file for each entry. Threads and processes may share it.
///
/// An entry that is damaged, of another version or unreadable is a miss, and one that cannot be written is
/// forgotten. A file holds the magic line, the version, the key's length, the key, the value and a checksum.
#[derive(Clone, Debug)]
pub struct DiskCache {
    directory: Option<PathBuf>,
    version: u32,
}

impl DiskCache {
    /// The cache `name` under `SYMGPU_CACHE_DIR`, `$XDG_CACHE_HOME/symgpu` or `~/.cache/symgpu`.
    /// `version` is that of the values' format.
    pub fn named(name: &str, version: u32) -> Self {
        let chosen = std::env::var_os("SYMGPU_CACHE_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
        let root = chosen.or_else(|| Some(dirs::cache_dir()?.join("symgpu")));
        Self { directory: root.map(|root| root.join(name)), version }
    }

    /// A cache in `directory`, which is created on the first write.
    pub fn at(directory: impl Into<PathBuf>, version: u32) -> Self {
        Self { directory: Some(directory.into()), version }
    }

    /// The value that was stored for exactly this key.
    pub fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        let head = self.head(key);
        let path = self.directory.as_ref()?.join(file_name(&head));
        // Opening a pipe would block.
        fs::metadata(&path).ok().filter(|found| found.is_file() && found.len() <= LARGEST_FILE)?;
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(LARGEST_FILE).read_to_end(&mut bytes).ok()?;
        let (body, sum) = bytes.split_last_chunk()?;
        let value = body.strip_prefix(&head[..])?;
        (u64::from_le_bytes(*sum) == hash(value)).then(|| value.to_vec())
    }

    /// Stores a value, if the disk allows.
    pub fn put(&self, key: &[u8], value: &[u8]) {
        if let Some(directory) = &self.directory
            && let Err(error) = write_entry(directory, &self.head(key), value)
        {
            tracing::debug!(directory = %directory.display(), %error, "cannot write to the cache");
        }
    }

    fn head(&self, key: &[u8]) -> Vec<u8> {
        [MAGIC, &self.version.to_le_bytes()[..], &(key.len() as u64).to_le_bytes(), key].concat()
    }
}

/// Writes beside the entry and renames, so that no reader sees half a file.
fn write_entry(directory: &Path, head: &[u8], value: &[u8]) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&[head, value, &hash(value).to_le_bytes()].concat())?;
    file.persist(directory.join(file_name(head)))?;
    Ok(())
}

fn file_name(head: &[u8]) -> String {
    format!("{:016x}", hash(head))
}

/// A Rust release that changes this function only causes misses.
fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only_file(directory: &Path) -> PathBuf {
        let files: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(files.len(), 1, "{files:?}");
        files[0].clone()
    }

    #[test]
    fn a_value_comes_back_for_its_own_key_and_version() {
        let directory = tempfile::tempdir().unwrap();
        let cache = DiskCache::at(directory.path(), 1);
        cache.put(b"key", b"old");
        cache.put(b"key", b"new");
        assert_eq!(cache.get(b"key").unwrap(), b"new");
        assert_eq!(cache.get(b"ke"), None);
        assert_eq!(DiskCache::at(directory.path(), 2).get(b"key"), None);
        only_file(directory.path());
    }

    #[test]
    fn any_flipped_or_missing_byte_is_a_miss_that_the_next_write_repairs() {
        let directory = tempfile::tempdir().unwrap();
        let cache = DiskCache::at(directory.path(), 1);
        cache.put(b"key", b"value");
        let path = only_file(directory.path());
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(cache.get(b"key"), None, "damage at byte {at}");
            }
        }
        cache.put(b"key", b"value");
        assert_eq!(cache.get(b"key").unwrap(), b"value");
    }

    #[test]
    fn a_place_that_cannot_be_written_is_a_miss_and_keeps_no_litter() {
        let directory = tempfile::tempdir().unwrap();
        let cache = DiskCache::at(directory.path(), 1);
        cache.put(b"key", b"value");
        let path = only_file(directory.path());

        let under_a_file = DiskCache::at(path.join("below"), 1);
        under_a_file.put(b"key", b"value");
        assert_eq!(under_a_file.get(b"key"), None);

        fs::remove_file(&path).unwrap();
        fs::create_dir(&path).unwrap();
        cache.put(b"key", b"value");
        assert_eq!(cache.get(b"key"), None);
        only_file(directory.path());
    }
}
