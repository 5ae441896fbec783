//! Races among the streams and the host of one rank.

use std::time::Duration;

use symgpu_hal::extend::HostWords;
use symgpu_hal::{Launch, Result, Stream, StreamOptions};
use symgpu_mock::{Cause, Finding, Mock};
use symgpu_team::Team;

use crate::{Expect, ONE_DEVICE, TWO_RANKS, counting, exhibit, launch, load};

fn two_streams(team: &Team) -> Result<(Stream, Stream)> {
    let named = |label| team.device().stream_with(StreamOptions::new().label(label));
    Ok((named("producer")?, named("consumer")?))
}

#[test]
fn a_missing_event_wait() {
    let report = exhibit(Mock::new(), Expect::Race(Cause::MissingEventWait), |team, bug| {
        let kernels = load(team, ONE_DEVICE)?;
        let (producer, consumer) = two_streams(team)?;
        let values = team.device().alloc::<u32>(64)?.labelled("values");
        launch(&producer, &kernels, "iota", Launch::new(2, 32), &[&values, &64u32])?;
        if !bug {
            consumer.wait(&producer.record()?)?;
        }
        assert_eq!(consumer.download(&values)?, counting(64));
        Ok(())
    });
    let Finding::Race(race) = &report else { unreachable!() };
    assert_eq!(race.buffer, "values");
    let text = race.to_string();
    assert!(["producer", "consumer", "iota", "copy"].iter().all(|word| text.contains(word)), "{text}");
    assert_eq!(text.matches(&format!("called at {}", file!())).count(), 2, "{text}");
}

#[test]
fn a_sleep_in_place_of_an_event() {
    exhibit(Mock::new(), Expect::Race(Cause::MissingEventWait), |team, bug| {
        let (producer, consumer) = two_streams(team)?;
        let mut values = team.device().alloc::<u32>(64)?;
        producer.fill(&mut values, 7)?;
        // The library's own look at the stream, to reuse this buffer, must not count as the user's wait.
        drop(producer.zeros::<u32>(64)?);
        team.platform().sleep(Duration::from_secs(1));
        let _reused = consumer.zeros::<u32>(64)?;
        if !bug {
            consumer.wait(&producer.record()?)?;
        }
        assert_eq!(consumer.download(&values)?, [7; 64]);
        Ok(())
    });
}

#[test]
fn an_event_recorded_before_the_work() {
    exhibit(Mock::new(), Expect::Race(Cause::MissingEventWait), |team, bug| {
        let (producer, consumer) = two_streams(team)?;
        let mut values = team.device().alloc::<u32>(64)?;
        let early = producer.record()?;
        producer.fill(&mut values, 7)?;
        consumer.wait(&if bug { early } else { producer.record()? })?;
        assert_eq!(consumer.download(&values)?, [7; 64]);
        Ok(())
    });
}

#[test]
fn a_buffer_refilled_while_another_stream_reads_it() {
    exhibit(Mock::new(), Expect::Race(Cause::MissingEventWait), |team, bug| {
        let (producer, consumer) = two_streams(team)?;
        let (mut staging, mut batches) = (team.device().alloc::<u32>(8)?, team.device().alloc::<u32>(16)?);
        for batch in 0..2 {
            producer.fill(&mut staging, batch as u32)?;
            consumer.wait(&producer.record()?)?;
            consumer.copy(&mut batches.slice_mut(8 * batch..8 * batch + 8)?, &staging)?;
            if !bug {
                producer.wait(&consumer.record()?)?;
            }
        }
        assert_eq!(consumer.download(&batches)?[7..9], [0, 1]);
        Ok(())
    });
}

#[test]
fn branches_of_a_graph_that_join_too_late() {
    exhibit(Mock::new(), Expect::Race(Cause::MissingEventWait), |team, bug| {
        let (producer, consumer) = two_streams(team)?;
        let (mut values, mut copied) = (team.device().alloc::<u32>(8)?, team.device().alloc::<u32>(8)?);
        let graph = consumer.capture(|consumer| {
            producer.wait(&consumer.record()?)?;
            producer.fill(&mut values, 7)?;
            let filled = producer.record()?;
            if !bug {
                consumer.wait(&filled)?;
            }
            consumer.copy(&mut copied, &values)?;
            consumer.wait(&filled)
        })?;
        consumer.replay(&graph)?;
        assert_eq!(consumer.download(&copied)?, [7; 8]);
        Ok(())
    });
}

#[test]
fn the_host_reads_a_result_without_waiting() {
    exhibit(Mock::new(), Expect::Race(Cause::MissingHostSync), |team, bug| {
        let kernels = load(team, TWO_RANKS)?;
        let (stream, words) = (team.device().stream()?, HostWords::new(team.device(), 2)?);
        launch(&stream, &kernels, "answer", Launch::new(1, 1), &[&words, &0u32])?;
        if !bug {
            stream.synchronize()?;
        }
        assert_eq!(words.load(1), 42);
        Ok(())
    });
}

#[test]
fn a_flag_for_the_host_without_a_fence() {
    exhibit(Mock::new(), Expect::Race(Cause::MissingRelease), |team, bug| {
        let kernels = load(team, TWO_RANKS)?;
        let (stream, words) = (team.device().stream()?, HostWords::new(team.device(), 2)?);
        launch(&stream, &kernels, "answer", Launch::new(1, 1), &[&words, &u32::from(bug)])?;
        team.platform().wait_for(&"the answer", team.timeout(), || Ok((words.load(0) == 1).then_some(())))?;
        assert_eq!(words.load(1), 42);
        Ok(())
    });
}
