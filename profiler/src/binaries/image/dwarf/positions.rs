//! Where an instruction came from, in the terms by which a compiler finds it again in a changed source file.

use std::ops::Range;

use gimli::{AttributeValue, Reader as _, UnitOffset, UnitRef};
use serde::{Deserialize, Serialize};

use super::{Dwarf, Reader};
use crate::binaries::image::DEEPEST_INLINING;

/// `DW_AT_GNU_discriminator`, on an inlined call.
const DISCRIMINATOR: gimli::DwAt = gimli::DwAt(0x2136);
/// From an inlined copy to its function, and from that to its declaration, with some to spare.
const MOST_REFERENCES: usize = 4;

const MOST_LINES: usize = 1 << 16;

/// A place in one function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// As the linker has it.
    pub function: String,
    /// From the function's first line.
    pub line_offset: u16,
    /// Tells apart the blocks of one line.
    pub discriminator: u64,
}

impl Dwarf {
    /// For each address its positions, outermost first. It has none unless all are known.
    pub fn positions(&self, addresses: &[Option<u64>]) -> Vec<Vec<Position>> {
        let ranges = self.discriminators.get_or_init(|| self.read_discriminators());
        let at = |address: u64| {
            let before = ranges[..ranges.partition_point(|(range, _)| range.start <= address)].last();
            self.positions_at(address, before.filter(|(range, _)| range.contains(&address)).map_or(0, |it| it.1))
        };
        addresses.iter().map(|address| address.and_then(at).unwrap_or_default()).collect()
    }

    /// Where each row of the line table begins, in the function that holds `address`.
    pub fn lines_around(&self, address: u64) -> Option<Vec<u64>> {
        let unit = self.units.context_at(address)?.find_dwarf_and_unit(address).skip_all_loads()?;
        let mut frames = self.units.context_at(address)?.find_frames(address).skip_all_loads().ok()?;
        let outermost = std::iter::from_fn(|| frames.next().ok()?).last()?.dw_die_offset?;
        let (mut ranges, mut starts) = (unit.die_ranges(&unit.entry(outermost).ok()?).ok()?, Vec::new());
        while let Some(range) = ranges.next().ok()?.filter(|_| starts.len() < MOST_LINES) {
            let rows = self.units.context_at(address)?.find_location_range(range.begin, range.end).ok()?;
            starts.extend(rows.map(|(start, ..)| start).take(MOST_LINES));
        }
        Some(starts)
    }

    fn positions_at(&self, address: u64, mut discriminator: u64) -> Option<Vec<Position>> {
        let unit = self.units.context_at(address)?.find_dwarf_and_unit(address).skip_all_loads()?;
        let (mut frames, mut positions) =
            (self.units.context_at(address)?.find_frames(address).skip_all_loads().ok()?, Vec::new());
        while let Some(frame) = frames.next().ok()? {
            (positions.len() <= DEEPEST_INLINING).then_some(())?;
            let (entry, line) = (frame.dw_die_offset?, frame.location?.line.filter(|&line| line > 0)?);
            let function = frame.function?.name.to_string_lossy().ok()?.into_owned();
            let line_offset = u64::from(line).wrapping_sub(self.first_line(unit, entry, MOST_REFERENCES)?) as u16;
            positions.push(Position { function, line_offset, discriminator });
            discriminator =
                unit.entry(entry).ok()?.attr_value(DISCRIMINATOR).and_then(|it| it.udata_value()).unwrap_or(0);
        }
        positions.reverse();
        Some(positions)
    }

    fn first_line(&self, unit: UnitRef<Reader>, entry: UnitOffset, references_left: usize) -> Option<u64> {
        let entry = unit.entry(entry).ok()?;
        if let Some(line) = entry.attr_value(gimli::DW_AT_decl_line) {
            return line.udata_value();
        }
        let left = references_left.checked_sub(1)?;
        match entry.attr_value(gimli::DW_AT_abstract_origin).or(entry.attr_value(gimli::DW_AT_specification))? {
            AttributeValue::UnitRef(other) => self.first_line(unit, other, left),
            // With link-time optimisation, a function is inlined into other units.
            AttributeValue::DebugInfoRef(other) => {
                let mut headers = unit.dwarf.units();
                let mut headers = std::iter::from_fn(|| headers.next().ok()?);
                let (offset, header) = headers.find_map(|header| Some((other.to_unit_offset(&header)?, header)))?;
                self.first_line(unit.dwarf.unit(header).ok()?.unit_ref(unit.dwarf), offset, left)
            }
            _ => None,
        }
    }

    /// The addresses whose rows in the line tables have a discriminator, in rising order. addr2line does not keep those.
    fn read_discriminators(&self) -> Vec<(Range<u64>, u64)> {
        let (mut headers, mut ranges) = (self.units.sections.units(), Vec::new());
        while let Ok(Some(header)) = headers.next() {
            let Some(program) = self.units.sections.unit(header).ok().and_then(|unit| unit.line_program) else {
                continue;
            };
            let (mut rows, mut open) = (program.rows(), None);
            while let Ok(Some((_, row))) = rows.next_row() {
                let ended = open.take().filter(|&(start, _)| start < row.address());
                ranges.extend(ended.map(|(start, discriminator)| (start..row.address(), discriminator)));
                open = (!row.end_sequence() && row.discriminator() != 0).then(|| (row.address(), row.discriminator()));
            }
        }
        ranges.sort_unstable_by_key(|(range, _)| range.start);
        ranges
    }
}
