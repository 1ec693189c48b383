//! The methods of a list, and lists as sets.

use std::cmp::Ordering;

use levada_proto::Value::{Bool, Int, Text};

use super::conversions::as_text;
use super::{Outcome, checked_range};
use crate::expr::comparison::{Set, compare};
use crate::expr::operand::Operand::{self, Plain};
use crate::expr::operand::{Items, ListBuilder};
use crate::expr::{Budget, Error, check_depth};

pub(super) fn call(name: &str, items: Items, rest: &[Operand], budget: &mut Budget) -> Outcome {
    match (name, rest) {
        ("size", []) => return Ok(Some(Int(items.len() as i64).into())),
        ("slice", [Plain(Int(start)), Plain(Int(end))]) => {
            let range = checked_range(*start, *end, items.len())?;
            budget.spend(range.len())?;
            return Ok(Some(Operand::list(range.filter_map(|position| items.get(position)))?));
        }
        _ => budget.spend(items.len())?,
    }
    Ok(Some(match (name, rest) {
        ("join", []) => join(items, "", budget)?,
        ("join", [Plain(Text(separator))]) => join(items, separator, budget)?,
        ("flatten", []) => flatten(items, 1, budget)?,
        ("flatten", [Plain(Int(levels))]) => {
            let levels =
                (*levels).try_into().map_err(|_| "`flatten` needs a depth of 0 or more")?;
            flatten(items, levels, budget)?
        }
        ("reverse", []) => Operand::list(items.iter().rev())?,
        ("sort", []) => {
            let mut items = budget.open_all(items)?;
            check_sortable(&items, budget)?;
            items.sort_by(order);
            Operand::list(items)?
        }
        ("distinct", []) => {
            let (mut seen, mut list) = (Set::default(), ListBuilder::default());
            for item in items.iter() {
                if seen.insert(&item, budget)? {
                    list.push(item);
                }
            }
            list.finish()?
        }
        (_, [other]) if let Some(others) = other.items() => Plain(Bool(match name {
            "sets.contains" => count_in(items, others, budget)? == others.len(),
            "sets.intersects" => count_in(items, others, budget)? > 0,
            "sets.equivalent" => {
                count_in(items, others, budget)? == others.len()
                    && count_in(others, items, budget)? == items.len()
            }
            _ => return Ok(None),
        })),
        _ => return Ok(None),
    }))
}

fn join(items: Items, separator: &str, budget: &mut Budget) -> Result<Operand, Error> {
    budget.spend_on_bytes(separator.len().saturating_mul(items.len()))?;
    let pieces = items.values.iter().map(|item| as_text(budget.unpack(item)?, budget));
    Ok(Text(pieces.collect::<Result<Vec<_>, _>>()?.join(separator).into()).into())
}

fn flatten(items: Items, levels: u64, budget: &mut Budget) -> Result<Operand, Error> {
    fn add(
        items: Items,
        levels: u64,
        depth: u32,
        flat: &mut ListBuilder,
        budget: &mut Budget,
    ) -> Result<(), Error> {
        check_depth(depth)?;
        for item in items.iter() {
            if u64::from(depth) < levels
                && let opened = budget.open(item.clone())?
                && let Some(inner) = opened.items()
            {
                budget.spend(inner.len())?;
                add(inner, levels, depth + 1, flat, budget)?;
            } else {
                flat.push(item);
            }
        }
        Ok(())
    }
    let mut flat = ListBuilder::default();
    add(items, levels, 0, &mut flat, budget)?;
    Ok(flat.finish()?)
}

/// Sorts items by their unpacked keys. Those with equal keys keep their order.
pub(in crate::expr) fn sort_by_keys(
    items: Vec<Operand>,
    keys: &[Operand],
    budget: &mut Budget,
) -> Result<Operand, Error> {
    check_sortable(keys, budget)?;
    let mut pairs = Vec::from_iter(keys.iter().zip(items));
    pairs.sort_by(|a, b| order(a.0, b.0));
    Ok(Operand::list(pairs.into_iter().map(|pair| pair.1))?)
}

/// Pays for sorting the keys, and checks that they have an order.
fn check_sortable(keys: &[Operand], budget: &mut Budget) -> Result<(), Error> {
    let bytes = |key: &Operand| key.as_value().map_or(16, |it| it.weight().total_bytes() as usize);
    budget.spend_on_sorting(keys.len(), keys.iter().map(bytes).sum())?;
    keys.iter().filter_map(Operand::as_value).try_for_each(|key| budget.wait_for_store(key))?;
    match keys.iter().find(|key| compare(key, &keys[0]).is_none()) {
        Some(key) => {
            let (first, other) = (keys[0].type_name(), key.type_name());
            Err(format!("cannot sort by comparing {first} with {other}").into())
        }
        None => Ok(()),
    }
}

fn order(a: &Operand, b: &Operand) -> Ordering {
    compare(a, b).unwrap_or(Ordering::Equal)
}

/// Counts the items of `wanted` that `members` has too.
fn count_in(members: Items, wanted: Items, budget: &mut Budget) -> Result<usize, Error> {
    let mut set = Set::default();
    members.iter().try_for_each(|member| set.insert(&member, budget).map(drop))?;
    wanted.iter().map(|item| set.contains(&item, budget).map(usize::from)).sum()
}
