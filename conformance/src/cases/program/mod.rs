//! The cases of `docs/contract/program.md`: random programs, checked against a sequential model.

mod generate;
mod machine;
mod model;
mod plan;
mod soak;

use self::generate::Shape;
use self::machine::Machine;
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, random_copies_match_the_model),
        on_device!(1, random_kernels_and_graphs_match_the_model),
        on_team!(2, random_puts_and_collectives_match_the_model).ranks_within(2..=4),
        Case::on_team(3, "soak", soak::soak).soaks(),
    ]
}

fn run_programs(cx: &Context, machine: &Machine<'_>, shape: &Shape, count: u64) -> Verdict {
    (0..count).try_for_each(|number| machine.run(&generate::program(cx.rng(number), shape)).map(drop))
}

fn random_copies_match_the_model(cx: &Context) -> Verdict {
    let shape = Shape { streams: 4, len: cx.scale(64, 1 << 14), actions: 150, ..Shape::default() };
    run_programs(cx, &Machine::new(cx, &shape, None)?, &shape, cx.scale(10, 20))
}

fn random_kernels_and_graphs_match_the_model(cx: &Context) -> Verdict {
    let len = cx.scale(64, 1 << 14);
    let shape =
        Shape { streams: 4, len, actions: 150, kernels: true, graphs: true, holds: true, ..Shape::default() };
    run_programs(cx, &Machine::new(cx, &shape, None)?, &shape, cx.scale(10, 20))
}

fn random_puts_and_collectives_match_the_model(cx: &Context, team: Team) -> Verdict {
    let (ranks, len) = (team.size(), cx.scale(96, 1 << 16));
    let shape = Shape {
        ranks,
        streams: 2,
        len,
        actions: 60,
        kernels: true,
        graphs: true,
        puts: true,
        ..Shape::default()
    };
    run_programs(cx, &Machine::new(cx, &shape, Some(&team))?, &shape, cx.scale(2, 10))
}
