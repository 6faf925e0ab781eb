//! The tables in which HotSpot describes its own structures to debuggers: `gHotSpotVMStructs` and `gHotSpotVMTypes`.

use std::collections::HashMap;

use crate::runtimes::Memory;

/// Each holds the address of a table, the size of its entries, or the offset of one of their members.
pub const VARIABLES: [&str; 11] = [
    "gHotSpotVMStructs",
    "gHotSpotVMStructEntryArrayStride",
    "gHotSpotVMStructEntryTypeNameOffset",
    "gHotSpotVMStructEntryFieldNameOffset",
    "gHotSpotVMStructEntryIsStaticOffset",
    "gHotSpotVMStructEntryOffsetOffset",
    "gHotSpotVMStructEntryAddressOffset",
    "gHotSpotVMTypes",
    "gHotSpotVMTypeEntryArrayStride",
    "gHotSpotVMTypeEntryTypeNameOffset",
    "gHotSpotVMTypeEntrySizeOffset",
];

/// Real tables have about 800.
const MOST_ENTRIES: u64 = 8192;

pub struct Tables {
    /// By `Class::_member`, its offset, or its address if it is static. By `Class`, its size.
    entries: HashMap<String, u64>,
}

impl Tables {
    /// `None` until the VM has filled them in.
    pub fn read(variables: &[u64; VARIABLES.len()], memory: &Memory) -> Option<Self> {
        let values: Vec<u64> = variables.iter().map(|&address| memory.word(address)).collect::<Option<_>>()?;
        let [members, member_bytes, class, member, is_static, offset, address, types, type_bytes, type_name, size] =
            values.try_into().ok().filter(|values: &[u64; VARIABLES.len()]| values[1] != 0 && values[8] != 0)?;
        let rows = |first: u64, bytes: u64, name: u64| {
            let entries = (0..MOST_ENTRIES).map(move |index| first.wrapping_add(index.wrapping_mul(bytes)));
            entries.map_while(move |entry| Some((entry, memory.string_at(entry.wrapping_add(name))?)))
        };
        let mut entries = HashMap::new();
        for (entry, class) in rows(members, member_bytes, class) {
            let value = if memory.read::<u32>(entry.wrapping_add(is_static))? == 0 { offset } else { address };
            let name = format!("{class}::{}", memory.string_at(entry.wrapping_add(member))?);
            entries.insert(name, memory.word(entry.wrapping_add(value))?);
        }
        for (entry, name) in rows(types, type_bytes, type_name) {
            entries.insert(name, memory.word(entry.wrapping_add(size))?);
        }
        Some(Self { entries })
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The address of a static member. Names that it has had are separated by spaces.
    pub fn address(&self, names: &str) -> Result<u64, String> {
        let found = names.split(' ').find_map(|name| self.entries.get(name));
        found.copied().ok_or_else(|| format!("its tables lack {}", names.split(' ').next().unwrap_or_default()))
    }

    /// The offset of a member, or the size of a class, which must not be above `most`.
    pub fn offset(&self, names: &str, most: u16) -> Result<u16, String> {
        let offset = u16::try_from(self.address(names)?).ok().filter(|&offset| offset <= most);
        offset.ok_or_else(|| format!("its tables have an unlikely value for {names}"))
    }
}
