//! The manual's snippets word for word, each with what its page leaves out.
#![allow(unused_imports, clippy::undocumented_unsafe_blocks, reason = "the snippets are copied as they are")]

use symgpu::mock::{Call, Fault, Operation, OperationKind, Traffic};
use symgpu::prelude::*;
use symgpu::*;

fn on_one_stream(program: fn(Device, Stream) -> Result<()>) -> Result<()> {
    Mock::new().run_platform(move |platform| program(platform.device(0)?, platform.device(0)?.stream()?))
}

fn on_ranks(ranks: usize, program: fn(Team, Stream) -> Result<()>) -> Result<()> {
    Mock::new().ranks(ranks).explore(3, move |team| program(team.clone(), team.device().stream()?))
}

/// Stands for the crate in snippets that choose a backend by the environment, which tests share.
mod symgpu_on_the_mock {
    pub use symgpu::*;

    pub fn platform() -> Result<Platform> {
        Backend::Mock.open()
    }
}

#[test]
fn readme_race() {
    let outcome = {
        use symgpu::{Mock, prelude::*};

        Mock::new().ranks(2).explore(50, |team| {
            let stream = team.device().stream()?;
            let inbox = team.zeros::<u32>(4)?.labelled("inbox");
            team.put(&stream, &inbox, &stream.upload(&[7; 4])?, 1 - team.rank())?;
            stream.download(&inbox)?;
            Ok(())
        })
    };
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::CheckFailed);
}

#[test]
fn readme_step() -> Result<()> {
    use symgpu::{Buffer, Communicator, Reduce, Result, Stream, bf16};

    // No generics, no vendor types, no unsafe.
    fn step(comm: &Communicator, stream: &Stream, grads: &mut Buffer<bf16>) -> Result<()> {
        comm.all_reduce_in_place(stream, grads, Reduce::Mean)
    }
    on_ranks(2, |team, stream| {
        let mut grads = stream.upload(&[bf16::from_f32(team.rank() as f32)])?;
        step(&Communicator::new(&team)?, &stream, &mut grads)?;
        assert_eq!(stream.download(&grads)?, [bf16::from_f32(0.5)]);
        Ok(())
    })
}

#[test]
fn concepts() -> Result<()> {
    use symgpu_on_the_mock as symgpu;
    use symgpu::prelude::*; // traits: put, barrier, copy_strided, alloc_multicast and more
    use symgpu::{Communicator, Reduce, Team};

    let platform = symgpu::platform()?; // without a GPU, set SYMGPU_BACKEND=mock
    Team::threads(&platform, 4, |team| {
        let stream = team.device().stream()?;
        let mut values = stream.upload(&[team.rank() as f32; 1000])?;
        Communicator::new(&team)?.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
        assert_eq!(stream.download(&values)?, [6.0; 1000]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn launching_without_a_launcher() {
    use symgpu_on_the_mock as symgpu;
    let join = || {
        let team = Team::from_env(&symgpu::platform()?)?;
        Ok::<_, Error>(team)
    };
    if Job::from_env() == Ok(None) {
        assert!(join().unwrap_err().cause().contains("symgpu run"));
    }
}

#[test]
fn runtime_copy() -> Result<()> {
    use symgpu_on_the_mock as symgpu;
    let device = symgpu::platform()?.device(0)?;
    let stream = device.stream()?;
    let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
    let mut y = stream.alloc::<f32>(3)?;
    stream.copy(&mut y, &x)?;
    drop(x); // The queued copy keeps the memory.
    assert_eq!(stream.download(&y)?, [1.0, 2.0, 3.0]);
    Ok(())
}

#[test]
fn runtime_workspace() -> Result<()> {
    fn attention(stream: &Stream, output: &mut Buffer<f32>, scores: &mut Buffer<f32>) -> Result<()> {
        stream.fill(scores, 2.0)?;
        stream.copy(output, scores)
    }
    on_one_stream(|device, stream| {
        let (rows, columns, mut output) = (2, 3, stream.alloc(6)?);
        let workspace = device.workspace();
        let mut step = |stream: &Stream| {
            let mut scores = workspace.buffer::<f32>("scores", rows * columns)?;
            attention(stream, &mut output, &mut scores)
        };
        step(&stream)?;
        workspace.freeze();
        let graph = {
            let _no_growth = NoGrowth::enter();
            stream.capture(step)?
        };
        stream.fill(&mut output, 0.0)?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&output)?, [2.0; 6]);
        Ok(())
    })
}

#[test]
fn runtime_strided_copy() -> Result<()> {
    on_one_stream(|_, stream| {
        let (large, mut small) = (stream.upload(&Vec::from_iter(0..1000))?, stream.alloc::<u32>(120)?);
        // A 4 by 5 by 6 corner of a 10 by 10 by 10 array, into a dense 6 by 4 by 5 one.
        let corner = StridedCopy::new([4, 5, 6]).source_strides([100, 10, 1]).permute([2, 0, 1]);
        stream.copy_strided(&mut small, &large, corner)?;
        let expected = (0..120).map(|at| at / 5 % 4 * 100 + at % 5 * 10 + at / 20);
        assert_eq!(stream.download(&small)?, Vec::from_iter(expected));
        Ok(())
    })
}

#[test]
fn runtime_matmul() -> Result<()> {
    on_one_stream(|_, stream| {
        let (m, n, k) = (1, 2, 3);
        let (x, weight) = (stream.upload(&[1f32, 2., 3.])?, stream.upload(&[1f32, 1., 1., 0., 0., 4.])?);
        let (bias, mut y) = (stream.upload(&[10f32, -12.])?, stream.alloc::<f32>(2)?);
        let product = Matmul::new(Matrix::new(&x, m, k), Matrix::new(&weight, n, k).transposed());
        stream.matmul(MatrixMut::new(&mut y, m, n), product.bias(&bias).activation(Activation::Gelu))?;
        assert_eq!(stream.download(&y)?, [16.0, 0.0]);
        Ok(())
    })
}

#[test]
fn teams_ring() -> Result<()> {
    let platform = Mock::new().devices(4).platform()?;
    let inboxes =
    Team::threads(&platform, 4, |team| {
        let stream = team.device().stream()?;
        let (inbox, signals) = (team.alloc::<f32>(1024)?, team.zeros::<u64>(1)?);
        let message = stream.upload(&[team.rank() as f32; 1024])?;
        let next = (team.rank() + 1) % team.size();

        team.put_signal(&stream, &inbox, &message, signals.signal(0)?, SignalOp::Add(1), next)?;
        team.wait_signal(&stream, signals.signal(0)?, Compare::AtLeast, 1)?;
        stream.download(&inbox)
    })?;
    assert_eq!(inboxes, [[3.0; 1024], [0.0; 1024], [1.0; 1024], [2.0; 1024]]);
    Ok(())
}

#[test]
fn teams_kernel() -> Result<()> {
    on_ranks(2, |team, stream| {
        let kernel = team.device().load_ptx(include_str!("teams.ptx"))?.kernel("pass_on")?;
        let (inbox, arrived) = (team.alloc::<f32>(99)?, team.zeros::<u64>(1)?);
        let message = stream.upload(&[team.rank() as f32; 99])?;
        let arguments: &[&dyn Argument] = &[&team, &inbox.symmetric(), &message, &99_u64, &arrived.symmetric()];
        // SAFETY: the arguments match the kernel, which stays within them and bounds its wait.
        unsafe { stream.launch(&kernel, Launch::new(1, 64), arguments) }?;
        assert_eq!(stream.download(&inbox)?, [1.0 - team.rank() as f32; 99]);
        Ok(())
    })
}

#[test]
fn collectives() -> Result<()> {
    on_ranks(2, |team, stream| {
        let rank = team.rank() as f32;
        let (mut grads, own, mut all) = (stream.upload(&[rank])?, stream.upload(&[rank])?, stream.alloc(2)?);
        let mut bytes = stream.upload(&bf16::ONE.to_ne_bytes())?;
        let comm = Communicator::new(&team)?; // collective
        comm.all_reduce_in_place(&stream, &mut grads, Reduce::Mean)?;
        comm.all_gather(&stream, &mut all, &own)?; // the output comes first
        stream.synchronize()?; // returns the team's failure, if there is one
        comm.all_reduce_in_place(&stream, &mut bytes, Reduce::Sum.on("bf16".parse()?))?;
        assert_eq!((stream.download(&grads)?, stream.download(&all)?), (vec![0.5], vec![0.0, 1.0]));
        assert_eq!(stream.download(&bytes)?, bf16::from_f32(2.0).to_ne_bytes());
        Ok(())
    })
}

#[test]
fn dma_from_the_host() -> Result<()> {
    on_ranks(2, |team, stream| {
        let (inbox, signals, peer, round) = (team.alloc(9)?, team.zeros(1)?, 1 - team.rank(), 1);
        let outbox = stream.upload(&[team.rank(); 9])?;
        DmaQueues::probe(team.device())?;                  // optional: says why a device cannot
        let dma = DmaQueues::with_options(&team, DmaOptions::new().channels(2))?;

        let queue = dma.queue(peer, 0)?;
        queue.wait(&stream.record()?)?;                    // after the work that fills `outbox`
        queue.put_signal(&inbox, &outbox, signals.signal(0)?, round)?;
        stream.wait(&queue.record()?)?;                    // or queue.flush()?, on the host
        team.wait_signal(&stream, signals.signal(0)?, Compare::AtLeast, round)?;
        assert_eq!(stream.download(&inbox)?, [peer; 9]);
        Ok(())
    })
}

#[test]
fn dma_from_a_kernel() -> Result<()> {
    on_ranks(2, |team, stream| {
        let kernel = team.device().load_ptx(include_str!("dma.ptx"))?.kernel("send")?;
        let (dma, inbox, peer) = (DmaQueues::new(&team)?, team.alloc::<f32>(99)?, 1 - team.rank() as u32);
        let rows = stream.upload(&[team.rank() as f32; 99])?;
        // SAFETY: the arguments match the kernel, which stays within them and bounds its wait.
        unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&dma, &inbox.symmetric(), &rows, &99_u64, &peer]) }?;
        team.barrier(&stream)?;
        assert_eq!(stream.download(&inbox)?, [peer as f32; 99]);
        Ok(())
    })
}

#[test]
fn multicast() -> Result<()> {
    on_ranks(2, |team, stream| {
        let (len, start, end, mut sums) = (8, 4 * team.rank(), 4 * team.rank() + 4, stream.alloc(4)?);
        let data = team.alloc_multicast::<f32>(len)?;      // zeroed; collective
        println!("{}", data.mode());                       // "hardware", or "emulated (why)"

        let own = data.multicast().slice(start..end)?;
        team.barrier(&stream)?;
        team.multicast_load_reduce(&stream, &mut sums, own, Reduce::Sum)?;
        team.multicast_store(&stream, own, &sums)?;
        team.barrier(&stream)?;
        assert_eq!((data.mode(), stream.download(&data)?), (&MulticastMode::Hardware, vec![0.0; 8]));
        Ok(())
    })
}

mod first_test {
    use symgpu::{Communicator, Mock, Reduce, Result};

    #[test]
    fn ranks_are_summed() -> Result<()> {
        Mock::new().ranks(4).explore(50, |team| {
            let stream = team.device().stream()?;
            let mut values = stream.upload(&[team.rank() as f32; 1000])?;
            Communicator::new(&team)?.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
            assert_eq!(stream.download(&values)?, [6.0; 1000]);
            Ok(())
        })
    }
}

#[test]
fn mock_fault() -> Result<()> {
    let mock = {
        Mock::new().ranks(4).inject(Fault::fail(Call::BindMulticast).on_rank(2))
    };
    let hardware = mock.run(|team| Ok(team.alloc_multicast::<f32>(1)?.multicast().is_hardware()))?;
    assert_eq!(hardware, [false; 4]);
    Ok(())
}

#[test]
fn mock_stand_in() -> Result<()> {
    let mock = {
        Mock::new().stand_in("scale", |call| {
            let (address, count, factor): (u64, u32, f32) = (call.argument(0)?, call.argument(1)?, call.argument(2)?);
            let scaled: Vec<f32> = call.read::<f32>(address, count as usize)?.iter().map(|x| x * factor).collect();
            call.write(address, &scaled)
        })
    };
    mock.run_platform(|platform| {
        let stream = platform.device(0)?.stream()?;
        let kernel = stream.device().compile(&Source::new("scale.cu", "// Never compiled."))?.kernel("scale")?;
        let values = stream.upload(&[1f32, 2.])?;
        // SAFETY: the arguments match the stand-in, which stays within them.
        unsafe { stream.launch(&kernel, Launch::new(1, 2), &[&values, &2_u32, &3_f32]) }?;
        assert_eq!(stream.download(&values)?, [3.0, 6.0]);
        Ok(())
    })
}

#[test]
fn mock_log() -> Result<()> {
    // Keeps the file out of the checkout.
    mod std {
        pub mod fs {
            pub fn write(name: &str, text: String) -> std::io::Result<()> {
                std::fs::write(std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), text)
            }
        }
    }
    let program = |team: Team| team.barrier(&team.device().stream()?);
    let run = Mock::new().ranks(2).record(program)?;
    let launches = run.log().iter().filter(|entry| entry.kind == OperationKind::Kernel).count();
    std::fs::write("run.json", run.timeline())?;
    run.into_result()?;
    assert_eq!(launches, 2);
    Ok(())
}

#[test]
fn mock_traffic() -> Result<()> {
    let run = Mock::new().ranks(2).record(|team| {
        let stream = team.device().stream()?;
        let (mut sums, values) = (stream.alloc::<f32>(256)?, stream.zeros::<f32>(256)?);
        Communicator::new(&team)?.all_reduce(&stream, &mut sums, &values, Reduce::Sum)?;
        stream.synchronize()
    })?;
    let reduction = run.log().iter().filter(|entry| entry.call == "Communicator::all_reduce");
    let busiest = Operation::total_traffic(reduction).iter().map(Traffic::link_bytes).max();
    // With the LL protocol, half of each packet is its flag.
    assert!((1024..2304).contains(&busiest.unwrap()), "{busiest:?}");
    run.into_result().map(drop)
}

#[test]
fn kernels() -> Result<()> {
    const PTX: &str = include_str!("kernels.ptx");
    on_ranks(3, |team, stream| {
        let kernel = team.device().load_ptx(PTX)?.kernel("pass_on")?;
        let (mailbox, ready) = (team.alloc::<f32>(1)?, team.zeros::<u64>(1)?);
        // SAFETY: the arguments match the kernel, which stays within them and bounds its wait.
        unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&team, &mailbox.symmetric(), &ready.symmetric(), &1.5_f32, &1_u64]) }?;
        assert_eq!(stream.download(&mailbox)?, [3.0]);
        Ok(())
    })
}

#[test]
fn kernels_collectives() -> Result<()> {
    use symgpu::BlockCommunicator;
    on_ranks(2, |team, stream| {
        let kernel = team.device().load_ptx(include_str!("kernels.ptx"))?.kernel("sum_and_relu")?;
        let (width, row) = (2_u64, [3.0, -1.0].map(symgpu::bf16::from_f32));
        let (output, input) = (stream.alloc::<symgpu::bf16>(32)?, stream.upload(&row.repeat(16))?);
        let comm = BlockCommunicator::new(&team, 16, 256)?; // collective: slots for 16 blocks of up to 256 threads
        // SAFETY: the arguments match the kernel, and the buffers have a row for each block.
        unsafe { stream.launch(&kernel, Launch::new(16, 256), &[&comm, &output, &input, &width]) }?;
        assert_eq!(stream.download(&output)?, [6.0, 0.0].map(symgpu::bf16::from_f32).repeat(16));
        Ok(())
    })
}

#[test]
fn collectives_counts_and_factors() -> Result<()> {
    use symgpu::{PreMulSum, RowRange};
    on_ranks(2, |team, stream| {
        let (comm, hidden) = (Communicator::new(&team)?, 2);
        let (tokens, mut inbox) = (stream.upload(&[team.rank() as f32; 2])?, stream.alloc(4)?);
        let (to_each, mut from_each) = (stream.upload(&[RowRange { start: 0, count: 1 }; 2])?, stream.alloc(2)?);
        // `to_each` and `from_each` are buffers with a `RowRange { start, count }` for each rank. A row has `hidden` elements.
        comm.all_to_all_v_on_device(&stream, &mut inbox, &mut from_each, &tokens, &to_each, hidden)?;
        assert_eq!(stream.download(&inbox)?, [0.0, 0.0, 1.0, 1.0]);

        let (grads, mut shard, scale) = (inbox, stream.alloc(2)?, stream.upload(&[4.0_f32])?);
        comm.reduce_scatter(&stream, &mut shard, &grads, PreMulSum::new(0.125))?;
        comm.reduce_scatter(&stream, &mut shard, &grads, PreMulSum::on_device(scale.view()))?; // read at each replay
        assert_eq!(stream.download(&shard)?, [8.0 * team.rank() as f32; 2]);
        Ok(())
    })
}

#[test]
fn interop_native() -> Result<()> {
    unsafe fn their_softmax(stream: usize, output: usize, input: usize) {
        assert!(stream != 0 && output != input);
    }
    on_one_stream(|_, stream| {
        let (x, y) = (stream.alloc::<f32>(1)?, stream.alloc::<f32>(1)?);
        let (input, output) = (x.view().address(), y.view().address());
        stream.with_native(&[&x, &y], |native| unsafe { their_softmax(native as _, output as _, input as _) })?;
        Ok(())
    })
}

#[test]
fn interop_raw_pointers() -> Result<()> {
    Mock::new().ranks(2).run(|team| {
        let (device, comm, theirs) = (team.device(), Communicator::new(&team)?, team.device().stream()?);
        let tensor = theirs.upload(&[symgpu::bf16::ONE; 8])?;
        let (native, pointer, len) = (theirs.native()?, tensor.view().address(), tensor.len());
        use symgpu::bf16;
        // SAFETY: the stream and the tensor outlive the download below.
        unsafe {
            device.with_native_stream(native, |stream| {
                let mut hidden = device.raw_view::<bf16>(pointer, len)?;
                comm.all_reduce_in_place(stream, &mut hidden, Reduce::Sum)
            })?;
        }
        assert_eq!(theirs.download(&tensor)?, [bf16::from_f32(2.0); 8]);
        Ok(())
    }).map(drop)
}

#[cfg(feature = "cuda")]
#[expect(dead_code, reason = "it needs a GPU")]
fn interop_cudarc(
    team: &Team,
    comm: &Communicator,
    cudarc_stream: std::sync::Arc<cuda::interop::cudarc::driver::CudaStream>,
    mut gradients: cuda::interop::cudarc::driver::CudaSlice<f32>,
) -> Result<()> {
    use symgpu::prelude::*;

    let stream = team.device().adopt_stream(&cudarc_stream)?;
    stream.with_slice_mut(&mut gradients, |mut view| comm.all_reduce_in_place(&stream, &mut view, Reduce::Mean))?;
    Ok(())
}

#[cfg(feature = "mpi")]
#[expect(dead_code, reason = "it needs a launcher")]
fn machines(platform: Platform) -> Result<usize> {
    use symgpu::mpi::mpi::{self, Threading};

    let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
    let team = symgpu::mpi::team(&platform, &universe.world())?;
    let comm = Communicator::new(&team)?;
    Ok(comm.size())
}
