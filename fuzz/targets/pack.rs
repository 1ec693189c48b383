//! An uploaded tar. One that is accepted unpacks, and to nothing but its own folder.

#![no_main]

use levada_workflow::pack::Pack;

const BLOCK_BYTES: usize = 512;
const CHECKSUM: std::ops::Range<usize> = 148..156;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut tar = bytes.to_vec();
    tar.as_chunks_mut().0.iter_mut().for_each(mend_checksum);
    let Ok(pack) = Pack::of_tar(&tar).map(Pack::into_bytes) else { return };
    assert!(Pack::of_tar(&pack).unwrap().into_bytes() == pack);

    let outside = tempfile::tempdir().unwrap();
    Pack::unpack(&pack, &outside.path().join("folder")).unwrap();
    assert_eq!(outside.path().read_dir().unwrap().count(), 1);
    let folder = outside.path().join("folder").canonicalize().unwrap();
    for entry in tar::Archive::new(&pack[..]).entries().unwrap() {
        let real = folder.join(entry.unwrap().path().unwrap()).canonicalize();
        assert!(real.is_err() || real.is_ok_and(|real| real.starts_with(&folder)));
    }
});

/// Or nearly every mutation of a header would end at its checksum.
fn mend_checksum(block: &mut [u8; BLOCK_BYTES]) {
    if block[CHECKSUM.start] == b'0' {
        block[CHECKSUM].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[CHECKSUM].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    }
}
