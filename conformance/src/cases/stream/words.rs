//! Streams that write words and wait for them.

use symgpu_hal::extend::{HostWords, Usage};
use symgpu_hal::raw::{Address, WordOp};

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(7, a_written_word_follows_earlier_work),
        on_device!(7, a_full_batch_writes_whole_words_in_order),
        Case::on_device(8, "an_equal_wait_ends_on_no_other_value", |cx| {
            waits(cx, WordOp::WaitEqual, BIG, &[BIG - 1, BIG + 1, 5], BIG)
        }),
        Case::on_device(8, "an_at_least_wait_ends_at_its_value", |cx| {
            waits(cx, WordOp::WaitAtLeast, BIG, &[BIG - 1, 6], BIG)
        }),
        Case::on_device(8, "an_at_least_wait_ends_past_its_value", |cx| {
            waits(cx, WordOp::WaitAtLeast, BIG, &[0], BIG + 1)
        }),
        Case::on_device(8, "an_at_least_wait_lets_the_word_wrap", |cx| {
            waits(cx, WordOp::WaitAtLeast, 2, &[u64::MAX - 1], 3)?;
            waits(cx, WordOp::WaitAtLeast, u64::MAX - 1, &[u64::MAX - 2], 1)
        }),
        on_device!(8, words_in_device_memory_order_two_streams),
    ]
}

/// Its low half is 5.
const BIG: u64 = 1 << 32 | 5;

fn a_written_word_follows_earlier_work(cx: &Context) -> Verdict {
    let (writer, reader, len) = (cx.stream()?, cx.stream()?, cx.scale(1000, 16 << 20));
    let mut buffer = writer.zeros::<u32>(len)?;
    let hold = Hold::new(&writer)?;
    writer.fill(&mut buffer, 7)?;
    let filled = Marker::new(&writer)?;
    cx.pause();
    assert!(!filled.is_passed(), "the word was written while its stream was held");
    hold.release();
    filled.wait()?;
    expect_same(&reader.download(&buffer.slice(len - 100..)?)?, &[7; 100])
}

fn a_full_batch_writes_whole_words_in_order(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u64>(128));
    let words = HostWords::new(cx.device(), 65)?;
    let ops: Vec<_> = (0..128).map(|index| WordOp::Write(words.address(index % 64), values[index])).collect();
    queue_word_ops(&stream, &words, &ops)?;
    stream.synchronize()?;
    expect_same(&(0..65).map(|index| words.load(index)).collect::<Vec<_>>(), &[&values[64..], &[0]].concat())
}

/// A wait for `operand`, and the write after it in its batch, must sit out each of `blocking` and end on `ending`.
fn waits(
    cx: &Context,
    wait: fn(Address, u64) -> WordOp,
    operand: u64,
    blocking: &[u64],
    ending: u64,
) -> Verdict {
    let (stream, words) = (cx.stream()?, HostWords::new(cx.device(), 2)?);
    words.store(0, blocking[0]);
    queue_word_ops(&stream, &words, &[wait(words.address(0), operand), WordOp::Write(words.address(1), 1)])?;
    let ended_on = blocking.iter().find(|&&value| {
        words.store(0, value);
        cx.pause();
        words.load(1) == 1
    });
    words.store(0, ending);
    assert_eq!(ended_on, None, "a wait for {operand} ended");
    stream.synchronize()?;
    expect_same(&[words.load(1)], &[1])
}

fn words_in_device_memory_order_two_streams(cx: &Context) -> Verdict {
    let (producer, consumer, values) = (cx.stream()?, cx.stream()?, cx.random::<u32>(1000));
    let (word, mut data, mut copy) =
        (producer.zeros::<u64>(1)?, producer.zeros(1000)?, consumer.alloc(1000)?);
    producer.synchronize()?;
    let queue = |stream: &Stream, op: WordOp| {
        // SAFETY: the usage keeps the word, and the producer ends the wait.
        stream.submit("word operations", Usage::new().touch(word.view()).may_wait(), |backend, raw| unsafe {
            backend.word_ops(raw, &[op])
        })
    };
    queue(&consumer, WordOp::WaitEqual(word.view().address(), BIG))?;
    consumer.copy(&mut copy, &data)?;
    cx.pause();
    producer.write(&mut data, &values)?;
    queue(&producer, WordOp::Write(word.view().address(), BIG))?;
    expect_same(&consumer.download(&copy)?, &values)
}
