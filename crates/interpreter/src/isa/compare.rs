//! Comparisons.

use super::{Effect, on_registers};
use crate::listing::Line;
use std::cmp::Ordering::{self, Equal, Greater, Less};

pub fn decode(line: &Line) -> Option<Effect> {
    let (relation, kind) = line.name.strip_prefix("v_cmp_")?.rsplit_once('_')?;
    let [to, a, b] = line.operands()?;
    if kind.ends_with("64") {
        let holds = integer_relation(relation, kind)?;
        return on_registers(move |wave| {
            let (a, b) = (wave.read_wide(&a), wave.read_wide(&b));
            wave.write_mask(&to, |lane| holds(a[lane], b[lane]));
        });
    }
    let holds: Box<dyn Fn(u32, u32) -> bool + Send + Sync> = match (relation, kind) {
        ("class", "f32") => Box::new(|a, classes| classes >> class_of(f32::from_bits(a)) & 1 == 1),
        (_, "f32") => {
            let orders = float_orders(relation)?;
            Box::new(move |a, b| {
                orders[f32::from_bits(a).partial_cmp(&f32::from_bits(b)).map_or(3, index_of)]
            })
        }
        _ => {
            let holds = integer_relation(relation, kind)?;
            Box::new(move |a, b| holds(a.into(), b.into()))
        }
    };
    on_registers(move |wave| {
        let (a, b) = (wave.read(&a), wave.read(&b));
        wave.write_mask(&to, |lane| holds(a[lane], b[lane]));
    })
}

pub fn integer_relation(relation: &str, kind: &str) -> Option<impl Fn(u64, u64) -> bool + use<>> {
    let orders = orders(relation)?;
    let compare: fn(u64, u64) -> Ordering = match kind {
        "u16" => |a, b| (a as u16).cmp(&(b as u16)),
        "i16" => |a, b| (a as i16).cmp(&(b as i16)),
        "u32" => |a, b| (a as u32).cmp(&(b as u32)),
        "i32" => |a, b| (a as i32).cmp(&(b as i32)),
        "u64" => |a, b| a.cmp(&b),
        _ => return None,
    };
    Some(move |a, b| orders[index_of(compare(a, b))])
}

/// Whether a relation holds for less, equal, greater and unordered operands.
fn orders(relation: &str) -> Option<[bool; 4]> {
    let holding: &[Ordering] = match relation {
        "lt" => &[Less],
        "le" => &[Less, Equal],
        "eq" => &[Equal],
        "ge" => &[Equal, Greater],
        "gt" => &[Greater],
        "ne" | "lg" => &[Less, Greater],
        "o" => &[Less, Equal, Greater],
        _ => return None,
    };
    Some(
        [Some(Less), Some(Equal), Some(Greater), None]
            .map(|order| order.is_some_and(|order| holding.contains(&order))),
    )
}

fn float_orders(relation: &str) -> Option<[bool; 4]> {
    match relation.strip_prefix('n').or((relation == "u").then_some("o")) {
        Some(opposite) => Some(orders(opposite)?.map(|holds| !holds)),
        None => orders(relation),
    }
}

fn index_of(order: Ordering) -> usize {
    (order as i8 + 1) as usize
}

/// The two NaNs, and then from minus infinity to plus infinity.
fn class_of(value: f32) -> u32 {
    use std::num::FpCategory::*;
    let size = match value.classify() {
        Nan => return value.to_bits() >> 22 & 1,
        Zero => 0,
        Subnormal => 1,
        Normal => 2,
        Infinite => 3,
    };
    if value.is_sign_negative() { 5 - size } else { 6 + size }
}
