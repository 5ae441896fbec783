//! The bytes that collectives put on the busiest link, and through host memory.

use symgpu_hal::{AsViewMut, Result, Stream};
use symgpu_kernels::{Algorithm, Collective, Communicator, CommunicatorOptions, Reduce};
use symgpu_mock::{Checks, Mock, Operation, Traffic};
use symgpu_team::{NodeTransport, Team, TeamOptions};

/// Past the sizes at which latency matters more than traffic.
const BYTES: usize = 2 << 20;

fn call<B: AsViewMut<f32>>(
    comm: &Communicator,
    stream: &Stream,
    collective: Collective,
    mut output: B,
    input: B,
) -> Result<()> {
    let (output, piece) = (&mut output, ..BYTES / size_of::<f32>() / comm.size());
    match collective {
        Collective::AllReduce => comm.all_reduce(stream, output, &input, Reduce::Sum),
        Collective::ReduceScatter => {
            comm.reduce_scatter(stream, &mut output.view_mut().slice_mut(piece)?, &input, Reduce::Sum)
        }
        Collective::AllGather => comm.all_gather(stream, output, &input.view().slice(piece)?),
        Collective::AllToAll => comm.all_to_all(stream, output, &input),
        Collective::Broadcast => comm.broadcast(stream, output, &input, 1),
        _ => comm.reduce(stream, output, &input, Reduce::Sum, 1),
    }
}

/// The most that one call makes any device move, as `measure` counts it, over the size of the call's larger buffer.
fn load(
    mock: Mock,
    algorithm: Algorithm,
    collective: Collective,
    symmetric: bool,
    measure: fn(&Traffic) -> u64,
) -> Result<f64> {
    let run = mock.checks(Checks::none()).record(move |team: Team| {
        let (stream, len) = (team.device().stream()?, BYTES / size_of::<f32>());
        let comm = Communicator::with_options(&team, CommunicatorOptions::new().algorithm(algorithm))?;
        match symmetric {
            true => call(&comm, &stream, collective, team.zeros(len)?, team.zeros(len)?),
            false => call(&comm, &stream, collective, stream.zeros(len)?, stream.zeros(len)?),
        }?;
        stream.synchronize()
    })?;
    let name = format!("Communicator::{}", collective.to_string().replace('-', "_"));
    let traffic = Operation::total_traffic(run.log().iter().filter(|operation| operation.call == name));
    run.into_result()?;
    Ok(traffic.iter().map(measure).max().unwrap_or(0) as f64 / BYTES as f64)
}

#[track_caller]
fn assert_near(load: f64, least: f64, what: impl std::fmt::Debug) {
    assert!(
        (least..least * 1.05).contains(&load),
        "{what:?} moves {load} times its size, and {least} would do"
    );
}

#[test]
fn eight_devices_move_the_least_that_is_possible() -> Result<()> {
    use Collective::{AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter};
    let least = [
        (AllReduce, 1.75),
        (AllGather, 0.875),
        (ReduceScatter, 0.875),
        (AllToAll, 0.875),
        (Broadcast, 1.0),
        (Reduce, 1.0),
    ];
    for (collective, least) in least {
        for symmetric in [false, true] {
            let load =
                load(Mock::new().ranks(8), Algorithm::Auto, collective, symmetric, Traffic::link_bytes)?;
            assert_near(load, least, (collective, symmetric));
        }
    }
    Ok(())
}

#[test]
fn multicast_goes_through_the_switch_for_any_buffer() -> Result<()> {
    use Collective::{AllGather, AllReduce, Broadcast, ReduceScatter};
    for (collective, symmetric, least) in [
        (AllReduce, false, 1.125),
        (AllReduce, true, 1.125),
        (AllGather, false, 1.0),
        (ReduceScatter, false, 1.0),
        (Broadcast, false, 1.0),
    ] {
        let load =
            load(Mock::new().ranks(8), Algorithm::Multicast, collective, symmetric, Traffic::link_bytes)?;
        assert_near(load, least, (collective, symmetric));
    }
    Ok(())
}

#[test]
fn through_the_host_two_ranks_write_and_read_the_message_once() -> Result<()> {
    let measures: [fn(&Traffic) -> u64; 2] = [|traffic| traffic.to_host, |traffic| traffic.from_host];
    for (symmetric, measure) in
        [false, true].into_iter().flat_map(|symmetric| measures.map(|measure| (symmetric, measure)))
    {
        let mock = Mock::new().ranks(2).team_options(TeamOptions::new().transport(NodeTransport::Host));
        assert_near(load(mock, Algorithm::Auto, Collective::AllReduce, symmetric, measure)?, 1.0, symmetric);
    }
    Ok(())
}
