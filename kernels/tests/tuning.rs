//! The tuning table in the disk cache. The one test sets the cache's folder, so it has this program to itself.

use symgpu_hal::Result;
use symgpu_kernels::{Algorithm, BufferKind, Choice, Collective, Communicator, Reduce, Tuning};
use symgpu_mock::Mock;

const BYTES: usize = 4096;

/// Each rank's choice for an all-reduce, which is also run.
fn choices(mock: Mock) -> Result<Vec<Choice>> {
    mock.run(|team| {
        let (comm, stream) = (Communicator::new(&team)?, team.device().stream()?);
        let mut buffer = stream.upload(&[1.5_f32; BYTES / 4])?;
        comm.all_reduce_in_place(&stream, &mut buffer, Reduce::Sum)?;
        assert_eq!(stream.download(&buffer)?, [1.5 * team.size() as f32; BYTES / 4]);
        Ok(comm.choice_for(Collective::AllReduce, BufferKind::Ordinary, BYTES))
    })
}

#[test]
fn a_saved_table_serves_the_same_set_up_only_and_a_damaged_one_is_ignored()
-> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    // SAFETY: no other thread runs yet.
    unsafe { std::env::set_var("SYMGPU_CACHE_DIR", folder.path()) };
    let built_in = choices(Mock::new().ranks(2))?;
    let mut tuned = built_in[0];
    // Values that do not fit are cut to what does.
    (tuned.algorithm, tuned.blocks, tuned.step_bytes) = (Algorithm::TwoShot, u32::MAX, 0);
    Mock::new().ranks(2).run(move |team| {
        let mut table = Tuning::new();
        table.set(Collective::AllReduce, BufferKind::Ordinary, BYTES, tuned);
        Communicator::new(&team)?.save_tuning(&table)
    })?;

    assert_eq!(choices(Mock::new().ranks(2))?, [tuned; 2]);
    assert_eq!(choices(Mock::new().ranks(3))?[0].algorithm, Algorithm::Packets);
    assert_eq!(choices(Mock::new().ranks(2).shared_device())?[0].algorithm, Algorithm::Packets);
    for file in std::fs::read_dir(folder.path().join("collectives"))? {
        std::fs::write(file?.path(), "damaged")?;
    }
    assert_eq!(choices(Mock::new().ranks(2))?, built_in);
    Ok(())
}
