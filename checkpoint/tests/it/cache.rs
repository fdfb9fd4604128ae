use std::fs;
use std::path::PathBuf;

use rouse_checkpoint::Cache;
use tempfile::TempDir;

/// With room for `entries` of 1,000 bytes.
fn cache(entries: u64) -> (Cache, TempDir) {
    let home = tempfile::tempdir().unwrap();
    (Cache { folder: home.path().join("cache"), max_bytes: entries * 1100 }, home)
}

fn files(cache: &Cache) -> Vec<PathBuf> {
    fs::read_dir(&cache.folder).unwrap().map(|file| file.unwrap().path()).collect()
}

fn listed(cache: &Cache) -> String {
    cache.revisions().into_iter().collect()
}

#[test]
fn an_entry_comes_back_whole_for_its_own_revision_and_packing() {
    let (cache, _home) = cache(100_000);
    // Several stripes, the last of them short.
    let weights: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(140_000);
    cache.publish("a", "rows", &weights, b"notes").unwrap();
    assert!(cache.open("b", "rows").is_none() && cache.open("a", "columns").is_none());
    let entry = cache.open("a", "rows").unwrap();
    entry.rest();
    assert!(entry.weights() == weights && entry.notes() == b"notes");
}

#[test]
fn any_damage_is_found_and_the_entry_deleted() {
    let (cache, _home) = cache(1);
    cache.publish("a", "rows", &[7; 20], b"notes").unwrap();
    let path = files(&cache).remove(0);
    let intact = fs::read(&path).unwrap();
    let flipped = |at: usize| intact.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index == at)).collect();
    for spoilt in (0..intact.len()).flat_map(|at| [flipped(at), intact[..at].to_vec()]) {
        fs::write(&path, &spoilt).unwrap();
        assert!(cache.open("a", "rows").is_none() && !path.exists(), "{spoilt:?}");
    }
    let renamed = path.with_file_name(path.file_name().unwrap().to_str().unwrap().replacen('a', "b", 1));
    fs::write(renamed, intact).unwrap();
    assert!(cache.open("b", "rows").is_none());
}

#[test]
fn the_stalest_entry_that_nobody_uses_makes_room() {
    let (cache, _home) = cache(3);
    let publish = |revision: &str| cache.publish(revision, "rows", &[0; 1000], b"");
    let _in_use = publish("a").unwrap();
    for revision in ["b", "c"] {
        publish(revision).unwrap();
    }
    cache.open("b", "rows").unwrap();
    let _also_in_use = publish("d").unwrap();
    assert_eq!(listed(&cache), "abd");

    let _last_in_use = cache.open("b", "rows").unwrap();
    assert!(publish("e").err().unwrap().to_string().contains("raise --cache-size"));
    assert!(cache.publish("f", "rows", &[0; 3300], b"").is_err());
    assert_eq!((listed(&cache), files(&cache).len()), ("abd".into(), 3));
}

#[test]
fn what_a_dead_writer_left_is_cleared_and_other_files_are_not() {
    let (cache, _home) = cache(1);
    fs::create_dir(&cache.folder).unwrap();
    let (left, foreign) = (cache.folder.join("x.rouse-unfinished"), cache.folder.join("thesis.pdf"));
    fs::write(&left, [0; 10]).and_then(|()| fs::write(&foreign, [0; 5000])).unwrap();
    assert_eq!(listed(&cache), "");
    cache.publish("a", "rows", &[0; 1000], b"").unwrap();
    assert!(!left.exists() && foreign.exists());
}
