//! `string.format(list)`. A clause is `%`, an optional precision such as `.2`, and a letter.

use levada_proto::Value::{self, Bool, Bytes, Float, Text};

use super::conversions::as_text;
use crate::expr::operand::Items;
use crate::expr::operand::Operand::{self, Plain};
use crate::expr::operators::as_float;
use crate::expr::{Budget, Error, check_depth};

const DEFAULT_PRECISION: usize = 6;
const MAX_PRECISION: usize = 100;
/// The cost of writing one piece, apart from its length.
const PIECE_UNITS: usize = 4;

pub(super) fn format(mut text: &str, items: Items, budget: &mut Budget) -> Result<String, Error> {
    let mut output = Output { text: String::new(), budget };
    let mut arguments = items.iter();
    while let Some((plain, clause)) = text.split_once('%') {
        output.write(plain)?;
        if let Some(rest) = clause.strip_prefix('%') {
            output.write("%")?;
            text = rest;
            continue;
        }
        let (precision, rest) = precision(clause)?;
        let mut rest = rest.chars();
        let letter = rest.next().filter(|letter| "sdfexXob".contains(*letter));
        let letter = letter.ok_or("a `%` must begin %s, %d, %f, %e, %x, %X, %o, %b or %%")?;
        let argument = arguments.next().ok_or_else(|| {
            format!("the format has more clauses than the list's {} items", items.len())
        })?;
        output.clause(letter, precision, argument)?;
        text = rest.as_str();
    }
    output.write(text)?;
    Ok(output.text)
}

/// Returns the precision with which a clause begins, and what follows it.
fn precision(clause: &str) -> Result<(usize, &str), Error> {
    let Some(digits) = clause.strip_prefix('.') else { return Ok((DEFAULT_PRECISION, clause)) };
    let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
    match digits[..digits.len() - rest.len()].parse() {
        Ok(precision @ 0..=MAX_PRECISION) => Ok((precision, rest)),
        _ => Err(format!("a precision must be a number from 0 to {MAX_PRECISION}").into()),
    }
}

struct Output<'a, 'b> {
    text: String,
    budget: &'a mut Budget<'b>,
}

impl Output<'_, '_> {
    fn write(&mut self, piece: &str) -> Result<(), Error> {
        self.budget.spend(PIECE_UNITS + piece.len() / 32)?;
        self.text.push_str(piece);
        Ok(())
    }

    /// Writes the digits of a float, each of which takes about a unit to find.
    fn write_digits(&mut self, digits: &str) -> Result<(), Error> {
        self.budget.spend(digits.len())?;
        self.write(digits)
    }

    fn clause(&mut self, letter: char, precision: usize, argument: Operand) -> Result<(), Error> {
        let argument = self.budget.open(argument)?;
        match (letter, &argument) {
            ('s', _) => self.any(argument, 0),
            ('d', Plain(value)) if as_float(value).is_some() => self.any(argument, 0),
            ('f', Plain(value)) if let Some(number) = as_float(value) => {
                self.write_digits(&format!("{number:.precision$}"))
            }
            ('e', Plain(value)) if let Some(number) = as_float(value) => {
                let written = format!("{number:.precision$e}");
                let (digits, exponent) = written.split_once('e').unwrap_or_default();
                self.write_digits(&format!("{digits}e{:+03}", exponent.parse::<i32>()?))
            }
            ('b', Plain(Bool(flag))) => self.write(if *flag { "1" } else { "0" }),
            ('b' | 'o' | 'x' | 'X', Plain(value)) if let Some(number) = value.as_integer() => {
                let (sign, size) = (if number < 0 { "-" } else { "" }, number.unsigned_abs());
                self.write(&match letter {
                    'b' => format!("{sign}{size:b}"),
                    'o' => format!("{sign}{size:o}"),
                    'x' => format!("{sign}{size:x}"),
                    _ => format!("{sign}{size:X}"),
                })
            }
            ('x' | 'X', Plain(value @ Text(text))) => {
                self.spend_on_rewriting(value)?;
                self.hexadecimal(letter, text.as_bytes())
            }
            ('x' | 'X', Plain(value @ Bytes(bytes))) => {
                self.spend_on_rewriting(value)?;
                self.hexadecimal(letter, &bytes.contents()?)
            }
            _ => Err(format!("`%{letter}` does not work on {}", argument.type_name()).into()),
        }
    }

    fn spend_on_rewriting(&mut self, value: &Value) -> Result<(), Error> {
        self.budget.spend(value.weight().total_bytes() as usize / 4)?;
        self.budget.wait_for_store(value)
    }

    fn hexadecimal(&mut self, letter: char, bytes: &[u8]) -> Result<(), Error> {
        self.write(&if letter == 'x' { hex::encode(bytes) } else { hex::encode_upper(bytes) })
    }

    /// Writes anything, as `%s` does.
    fn any(&mut self, argument: Operand, depth: u32) -> Result<(), Error> {
        check_depth(depth)?;
        let argument = self.budget.open(argument)?;
        if let Some(items) = argument.items() {
            self.write("[")?;
            for (position, item) in items.iter().enumerate() {
                self.write(if position > 0 { ", " } else { "" })?;
                self.any(item, depth + 1)?;
            }
            return self.write("]");
        }
        if let Some(entries) = argument.entries() {
            self.budget.spend(entries.len())?;
            let mut entries = Vec::from_iter(entries);
            let key_bytes = entries.iter().map(|entry| entry.0.len() + 8).sum();
            self.budget.spend_on_sorting(entries.len(), key_bytes)?;
            entries.sort_by_key(|entry| entry.0);
            self.write("{")?;
            for (position, (key, value)) in entries.into_iter().enumerate() {
                let comma = if position > 0 { ", " } else { "" };
                [comma, key, ": "].into_iter().try_for_each(|piece| self.write(piece))?;
                self.any(value, depth + 1)?;
            }
            return self.write("}");
        }
        let value = argument.into_value();
        match &value {
            Float(number) => self.write_digits(&number.to_string()),
            Bytes(bytes) => {
                self.spend_on_rewriting(&value)?;
                self.write(&lossy(&bytes.contents()?))
            }
            _ => as_text(&value, self.budget).and_then(|text| self.write(&text)),
        }
    }
}

/// Decodes UTF-8, with one replacement character for each run of wrong bytes.
fn lossy(bytes: &[u8]) -> String {
    let mut text = String::new();
    for (position, chunk) in bytes.utf8_chunks().enumerate() {
        text.push_str(chunk.valid());
        let continues_run = position > 0 && chunk.valid().is_empty();
        if !chunk.invalid().is_empty() && !continues_run {
            text.push(char::REPLACEMENT_CHARACTER);
        }
    }
    text
}
