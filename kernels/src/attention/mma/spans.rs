//! Dividing a stream's tiles among the planes of its splits.

use super::lanes::own_plane;
use super::{pass_tokens, planes};
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Span, Work, share};
use crate::common::excess;
use crate::common::tokens::coded_end;
use cubecl::prelude::*;

/// Tokens that a cube reads in the time of a step's store.
const STORE_TOKENS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Division {
    Even,
    /// Each stream's first split has stored.
    BesideStore,
    /// The planes go on to an old tier, whose plan gave the splits.
    BeforeOld,
}

/// The positions whose codes some row of the cube reads.
#[cube]
pub(super) fn coded(call: &Call, work: &Work, #[comptime] blueprint: Blueprint) -> Span {
    let layout = comptime!(blueprint.spec.layout);
    Span {
        start: work.coded_start(call, 0usize, layout),
        stop: work.coded_end(call, comptime!(blueprint.rows - 1), layout),
    }
}

/// This plane's.
#[cube]
pub(super) fn own(
    call: &Call,
    work: &Work,
    coded: &Span,
    #[comptime] division: Division,
    #[comptime] blueprint: Blueprint,
) -> Span {
    match division {
        Division::Even => even(call, work, coded, blueprint),
        Division::BesideStore => beside_store(work, coded, blueprint),
        Division::BeforeOld => before_old(work, coded, blueprint),
    }
}

#[cube]
fn even(call: &Call, work: &Work, coded: &Span, #[comptime] blueprint: Blueprint) -> Span {
    let (planes, tile) = comptime!((planes(blueprint) as u32, pass_tokens(blueprint) as u32));
    let plane = own_plane(comptime!(blueprint.geometry));
    work.span(call, coded, plane, planes, tile, comptime!(blueprint.spec.layout))
}

/// Spare tiles go to each cube's last planes, since the first ones get the old tier's and the exact tokens.
#[cube]
fn before_old(work: &Work, coded: &Span, #[comptime] blueprint: Blueprint) -> Span {
    let (planes, tile) = comptime!((planes(blueprint) as u32, pass_tokens(blueprint) as u32));
    let parts = planes * work.splits;
    let part = own_plane(comptime!(blueprint.geometry)) * work.splits + work.split;
    share(coded.start, coded.stop, parts - 1 - part, parts, tile)
}

/// The first split takes every tile that it writes, and otherwise so few that all end together.
#[cube]
fn beside_store(work: &Work, coded: &Span, #[comptime] blueprint: Blueprint) -> Span {
    let tile = comptime!(pass_tokens(blueprint));
    let end = (coded.stop as usize + tile - 1) / tile;
    let tiles = excess(end, coded.start as usize / tile);
    let fair = excess((tiles + STORE_TOKENS / tile) / work.splits as usize, STORE_TOKENS / tile);
    let first_written =
        coded_end(work.visibility.stored as usize, comptime!(blueprint.spec.layout)) / tile;
    let boundary = (min(end - fair, first_written) * tile) as u32;

    let (stores, planes) = (work.split == 0, comptime!(planes(blueprint) as u32));
    share(
        select(stores, max(boundary, coded.start), coded.start),
        select(stores, coded.stop, boundary),
        select(stores, 0u32, work.split - 1) * planes + own_plane(comptime!(blueprint.geometry)),
        select(stores, 1u32, work.splits - 1) * planes,
        comptime!(tile as u32),
    )
}
