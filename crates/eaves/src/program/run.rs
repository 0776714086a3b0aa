//! Runs a function over one tile, an instruction at a time.
//!
//! What does not vary by pair is computed first, once for the tile. The pairs follow in parts: in prefill, one vector of
//! rows against all keys, and in decode, one row.

use std::cell::Cell;

use super::code::{Input, Instruction, Op};
use super::registers::{Class, Heads, Register, Registers, SPREAD};
use super::{Program, Stray};
use crate::base::{Real, SparseSum};
use crate::isa::Maps;
use crate::micro::{Column, MapOp};
use crate::spec::TileIndices;

pub(super) struct Run<'r, T: 'static> {
    pub program: &'r Program<'r>,
    pub maps: &'r Maps<T>,
    pub tile: &'r TileIndices<'r>,
    pub code: &'r [Instruction],
    pub registers: &'r Registers,
    pub memory: &'r [Cell<T>],
    pub scores: &'r [Cell<T>],
    /// Holds the gradient at first, if there is one. It may be `scores`.
    pub result: &'r [Cell<T>],
}

/// A part of the pairs, or `None` for an instruction that is run once for the tile.
type Part = Option<usize>;

impl<'r, T: Real> Run<'r, T> {
    pub fn all(&self, mut parameters: Option<&mut SparseSum>) {
        let (lanes, steps) = (self.lanes(), || self.code.iter().zip(&self.registers.each).enumerate());
        for (index, (instruction, register)) in steps().filter(|(_, (_, own))| own.class != Class::Pair) {
            if matches!(instruction.op, Op::Scatter(_)) {
                self.sums(index).iter().for_each(|sum| sum.set(T::ZERO));
                continue;
            }
            self.execute(index, None);
            if register.meets_pairs && register.class == self.outer() {
                let from = Column { data: self.memory, start: register.start, step: 1 };
                let to = Column { start: register.start + SPREAD, step: lanes as isize, ..from };
                self.maps.map(MapOp::Spread, &[from; 3], &to, self.len(register.class));
            }
        }
        let rows = self.tile.rows.len();
        for part in (0..if self.decodes() { rows } else { rows.div_ceil(lanes) }).map(Some) {
            for (index, (instruction, register)) in steps() {
                match (instruction.op, register.class) {
                    (Op::Scatter(table), Class::Pair) => {
                        self.scatter(table, index, part, parameters.as_deref_mut())
                    }
                    (Op::Scatter(_), _) => {
                        let [sums, terms] =
                            [index, instruction.operands()[2]].map(|own| self.column(own, part));
                        self.maps.map(MapOp::Add, &[sums, terms, terms], &sums, self.vectors(Class::Pair));
                    }
                    (_, Class::Pair) => self.execute(index, part),
                    _ => {}
                }
            }
        }
        for (index, (instruction, _)) in steps().filter(|(_, (_, own))| own.class != Class::Pair) {
            if let Op::Scatter(table) = instruction.op {
                self.scatter(table, index, None, parameters.as_deref_mut());
            }
        }
    }

    fn lanes(&self) -> usize {
        self.maps.geometry.lanes
    }

    fn decodes(&self) -> bool {
        self.tile.strides[1] == 1
    }

    /// The class whose values are the same in all lanes of the scores.
    fn outer(&self) -> Class {
        if self.decodes() { Class::Row } else { Class::Key }
    }

    /// How many values a class has, or for pairs one part has.
    fn len(&self, class: Class) -> usize {
        let (rows, keys) = (self.tile.rows.len(), self.tile.keys.len());
        match class {
            Class::Uniform => 1,
            Class::Row => rows,
            Class::Key => keys,
            Class::Diagonal => self.maps.geometry.padded(rows) + (keys - 1) * self.tile.group,
            Class::Pair => keys * if self.decodes() { 1 } else { self.lanes() },
        }
    }

    fn vectors(&self, class: Class) -> usize {
        self.maps.geometry.padded(self.len(class)) >> self.lanes().trailing_zeros()
    }

    /// Where an instruction's values are: in order, or as a part of the pairs meets them.
    #[inline]
    fn column(&self, index: usize, part: Part) -> Column<'r, T> {
        let (Register { class, start, .. }, lanes) = (self.registers.each[index], self.lanes());
        let own = |offset: usize, step: isize| Column { data: self.memory, start: start + offset, step };
        let in_tile = |data, part: usize| match self.tile.strides {
            [1, width] => Column { data, start: part * lanes, step: width as isize },
            [width, _] => Column { data, start: part * width, step: lanes as isize },
        };
        let (group, along) = (self.tile.group, lanes as isize);
        match (class, part, self.code[index].op) {
            (Class::Uniform, ..) => own(0, 0),
            (_, None, _) => own(0, along),
            (_, Some(part), Op::Input(Input::Score)) => in_tile(self.scores, part),
            (_, Some(part), Op::Input(Input::Gradient)) => in_tile(self.result, part),
            (_, Some(part), _) if index + 1 == self.code.len() => in_tile(self.result, part),
            (Class::Row, Some(part), _) => own(part * lanes + if self.decodes() { SPREAD } else { 0 }, 0),
            (Class::Key, ..) => own(if self.decodes() { 0 } else { SPREAD }, along),
            (Class::Diagonal, Some(part), _) => {
                own(part * lanes + (self.tile.keys.len() - 1) * group, -(group as isize))
            }
            (Class::Pair, ..) => own(0, along),
        }
    }

    fn execute(&self, index: usize, part: Part) {
        let (instruction, lanes) = (&self.code[index], self.lanes());
        let (to, count) = (self.column(index, part), self.vectors(self.registers.each[index].class));
        let operands = || instruction.three_operands().map(|operand| self.column(operand, part));
        let vectors = || {
            let [a, b, _] = operands();
            (0..count).map(move |vector| [a, b, to].map(|column| column.vector(vector, lanes)))
        };
        match instruction.op {
            Op::Input(Input::Score | Input::Gradient) | Op::Scatter(_) => {}
            Op::Input(input) => self.read(input, &self.memory[to.start..][..count * lanes], part),
            Op::Constant(value) => to.vector(0, lanes).iter().for_each(|to| to.set(T::of(value))),
            Op::Vector(op) => self.maps.map(op, &operands(), &to, count),
            Op::Scalar(function) => {
                let mut last = None;
                for [a, b, to] in vectors() {
                    for ((a, b), to) in a.iter().zip(b).zip(to) {
                        // Lanes often repeat, and the function is slow.
                        let operands = [a, b].map(|operand| operand.get().to_f64().to_bits());
                        let known = last.filter(|(known, _)| *known == operands).map(|(_, value)| value);
                        let value =
                            known.unwrap_or_else(|| T::of(function(a.get().to_f64(), b.get().to_f64())));
                        last = Some((operands, value));
                        to.set(value);
                    }
                }
            }
            Op::Integer(op) => vectors().for_each(|vectors| op.run(vectors)),
            Op::CheckDivisor => {
                let has_zero =
                    |lanes: &[Cell<T>]| lanes.iter().fold(false, |any, x| any | (x.get() == T::ZERO));
                if vectors().any(|[divisors, ..]| has_zero(divisors)) {
                    self.find_stray(None, index, part);
                }
            }
            Op::Load(table, reading) => {
                let plane = &self.program.tables[table].plane;
                if !vectors().fold(true, |are_inside, vectors| plane.look_up(reading, vectors) & are_inside) {
                    self.find_stray(Some(table), index, part);
                }
            }
        }
    }

    /// Fills an input's register. Spare lanes repeat a row or key that exists, where they can.
    fn read(&self, input: Input, to: &[Cell<T>], part: Part) {
        let TileIndices { item, rows, ref keys, group, .. } = *self.tile;
        let (head, query) = rows[0];
        let row = |index: usize| rows[index.min(rows.len() - 1)];
        let fill = |value: &mut dyn FnMut(usize) -> i64| {
            to.iter().enumerate().for_each(|(index, to)| to.set(T::of(value(index) as f64)));
        };
        // The heads and queries of the rows, and of as many as would follow them.
        let mut place = (head % group, query);
        let mut next_row = || {
            let (member, query) = place;
            place = if member + 1 == group { (0, query + 1) } else { (member + 1, query) };
            (member, query)
        };
        let (first_head, lanes) = (head - head % group, self.lanes());
        match (input, part) {
            (Input::Score | Input::Gradient, _) => {}
            (Input::Item, _) => fill(&mut |_| item as i64),
            (Input::Head, _) if Heads::of(self.tile) == Heads::Any => fill(&mut |index| row(index).0 as i64),
            (Input::Head, _) => fill(&mut |_| (first_head + next_row().0) as i64),
            (Input::Query, _) => fill(&mut |index| row(index).1 as i64),
            (Input::Key, _) => fill(&mut |index| (keys.start + index).min(keys.end - 1) as i64),
            (Input::Distance, None) => fill(&mut |_| next_row().1 as i64 - (keys.end - 1) as i64),
            (Input::Distance, Some(part)) if self.decodes() => {
                fill(&mut |index| rows[part].1 as i64 - (keys.start + index) as i64);
            }
            (Input::Distance, Some(part)) => fill(&mut |index| {
                let (key, lane) = (index >> lanes.trailing_zeros(), index & (lanes - 1));
                row(part * lanes + lane).1 as i64 - (keys.start + key) as i64
            }),
        }
    }

    /// Records an index that is out of the table's range, or else a divisor of zero, unless only hidden keys and spare lanes have it.
    #[cold]
    fn find_stray(&self, table: Option<usize>, index: usize, part: Part) {
        let (tile, lanes) = (self.tile, self.lanes());
        let part_of = |row: usize| if self.decodes() { row } else { row / lanes };
        let value = |operand: usize, row: usize, key: usize| {
            let Register { class, start, .. } = self.registers.each[operand];
            let (vector, lane) = if self.decodes() { (key / lanes, key % lanes) } else { (key, row % lanes) };
            let cell = match class {
                // These may not have been spread.
                Class::Row => &self.memory[start + row],
                Class::Key => &self.memory[start + key],
                _ => &self.column(operand, Some(part_of(row))).vector(vector, lanes)[lane],
            };
            cell.get()
        };
        let [a, b, _] = self.code[index].three_operands();
        for row in (0..tile.rows.len()).filter(|&row| part.is_none_or(|part| part == part_of(row))) {
            if self.program.stray.get().is_some() {
                return;
            }
            let is_stray = |&key: &usize| {
                let (a, b) = (value(a, row, key), value(b, row, key));
                table.map_or(a == T::ZERO, |table| self.program.tables[table].plane.position(a, b).is_none())
            };
            let stray = (0..tile.keys.len()).filter(is_stray).fold(0_u128, |keys, key| keys | 1 << key);
            if let seen @ 1.. = if stray == 0 { 0 } else { stray & (tile.seen)(row) } {
                let ((head, query), key) = (tile.rows[row], tile.keys.start + seen.trailing_zeros() as usize);
                self.program.stray.get_or_init(|| Stray { table, place: [tile.item, head, query, key] });
            }
        }
    }

    /// Where a scatter sums its terms: one vector for each value that is the same in all lanes, and else one lane.
    fn sums(&self, index: usize) -> &'r [Cell<T>] {
        let (Register { class, start, .. }, lanes) = (self.registers.each[index], self.lanes());
        match class {
            Class::Uniform => &self.memory[start..][..lanes],
            _ if class == self.outer() => &self.memory[start + SPREAD..][..self.len(class) * lanes],
            _ => &self.memory[start..][..self.vectors(class) * lanes],
        }
    }

    /// Adds a part's terms, or the sums of all parts, to the table's gradient.
    fn scatter(&self, table: usize, index: usize, part: Part, parameters: Option<&mut SparseSum>) {
        let (Some(parameters), table) = (parameters, &self.program.tables[table]) else { return };
        let (class, lanes) = (self.registers.each[index].class, self.lanes());
        let [rows, columns, terms] =
            self.code[index].three_operands().map(|operand| self.column(operand, part));
        let mut add = |row: &Cell<T>, column: &Cell<T>, term: f64| {
            if let Some(at) = table.plane.position(row.get(), column.get()).filter(|_| term != 0.0) {
                parameters.add(table.first_parameter.saturating_add(at), term);
            }
        };
        let each = if class == Class::Uniform || class == self.outer() { lanes } else { 1 };
        for vector in 0..self.vectors(class) {
            let places = rows.vector(vector, lanes).iter().zip(columns.vector(vector, lanes));
            if class == Class::Pair {
                for ((row, column), term) in places.zip(terms.vector(vector, lanes)) {
                    add(row, column, term.get().to_f64());
                }
            } else {
                for ((row, column), sums) in places.zip(self.sums(index).chunks(each).skip(vector * lanes)) {
                    add(row, column, sums.iter().map(|sum| sum.get().to_f64()).sum());
                }
            }
        }
    }
}
