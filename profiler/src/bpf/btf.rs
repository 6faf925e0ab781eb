//! Member offsets and tracepoints from the kernel's BTF.
//!
//! Only structures, enums, typedefs and functions are indexed, in place. Readers that build every type of a kernel cost more time and
//! memory than the rest of start-up together.

use foldhash::HashMap;

const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const FUNCTION: u32 = 12;

/// A view of a BTF blob in this machine's byte order.
pub struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Where each type starts in `types`, by id.
    starts: Vec<u32>,
    /// A name can belong to several structures, of different parts of the kernel.
    structs: HashMap<&'a [u8], Vec<u32>>,
    enums: Vec<u32>,
    typedefs: Vec<u32>,
    functions: Vec<u32>,
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The three words that every type starts with.
struct Type {
    name: u32,
    kind: u32,
    entries: usize,
    has_bitfields: bool,
    /// The type that this one refers to, for kinds that do; a structure's size.
    inner: u32,
    /// Where its entries start.
    rest: usize,
}

impl<'a> Btf<'a> {
    pub fn parse(blob: &'a [u8]) -> Option<Self> {
        let section = |at| {
            blob.get(word(blob, 4)? as usize..)?.get(word(blob, at)? as usize..)?.get(..word(blob, at + 4)? as usize)
        };
        if word(blob, 0)? as u16 != 0xeb9f {
            return None;
        }
        let (structs, enums, typedefs, functions) = Default::default();
        let mut btf = Self {
            types: section(8)?,
            strings: section(16)?,
            starts: vec![u32::MAX],
            structs,
            enums,
            typedefs,
            functions,
        };
        let mut at = 0;
        while at < btf.types.len() {
            let id = btf.starts.len() as u32;
            btf.starts.push(at as u32);
            let found = btf.get(id)?;
            match found.kind {
                STRUCT => btf.structs.entry(btf.string(found.name)?).or_default().push(id),
                ENUM => btf.enums.push(id),
                TYPEDEF => btf.typedefs.push(id),
                FUNCTION => btf.functions.push(id),
                _ => {}
            }
            // The size of what follows, by the kinds of `linux/btf.h`.
            at = found.rest
                + match found.kind {
                    2 | 7..=12 | 16 | 18 => 0,
                    1 | 14 | 17 => 4,
                    ARRAY => 12,
                    ENUM | 13 => 8 * found.entries,
                    STRUCT | UNION | 15 | 19 => 12 * found.entries,
                    // Newer kinds describe inlined code, and come after the types.
                    _ => break,
                };
        }
        Some(btf)
    }

    fn get(&self, id: u32) -> Option<Type> {
        let at = *self.starts.get(id as usize)? as usize;
        let info = word(self.types, at + 4)?;
        Some(Type {
            name: word(self.types, at)?,
            kind: info >> 24 & 31,
            entries: info as usize & 0xffff,
            has_bitfields: info >> 31 != 0,
            inner: word(self.types, at + 8)?,
            rest: at + 12,
        })
    }

    fn string(&self, at: u32) -> Option<&'a [u8]> {
        self.strings.get(at as usize..)?.split(|&byte| byte == 0).next()
    }

    /// The offset in bytes and the type of a member, which may sit in an unnamed structure or union.
    fn member(&self, id: u32, name: &str, depth: u32) -> Option<(u32, u32)> {
        let (holder, depth) = (self.get(id)?, depth.checked_sub(1)?);
        match holder.kind {
            STRUCT | UNION => (0..holder.entries).find_map(|index| {
                let [own, inner, bits] = [0, 4, 8].map(|field| word(self.types, holder.rest + 12 * index + field));
                let offset = if holder.has_bitfields { bits? & 0xff_ffff } else { bits? } / 8;
                match self.string(own?)? {
                    b"" => {
                        self.member(inner?, name, depth).and_then(|(more, id)| Some((offset.checked_add(more)?, id)))
                    }
                    own => (own == name.as_bytes()).then_some((offset, inner?)),
                }
            }),
            // Typedefs, qualifiers and tags.
            8..=11 | 18 => self.member(holder.inner, name, depth),
            _ => None,
        }
    }

    /// The name of each tracepoint, and the id of the type that gives its arguments.
    pub fn tracepoints(&self) -> impl Iterator<Item = (&'a [u8], u32)> {
        self.typedefs.iter().filter_map(|&id| Some((self.string(self.get(id)?.name)?.strip_prefix(b"btf_trace_")?, id)))
    }

    /// The id of the function called `name`.
    pub fn function(&self, name: &str) -> Option<u32> {
        let name = [name.as_bytes(), b"\0"].concat();
        let is_named = |id: &u32| {
            self.get(*id)
                .and_then(|it| self.strings.get(it.name as usize..))
                .is_some_and(|rest| rest.starts_with(&name))
        };
        self.functions.iter().copied().find(is_named)
    }

    /// The value of an enum's constant.
    pub fn constant(&self, name: &str) -> Option<u32> {
        self.enums.iter().filter_map(|&id| self.get(id)).find_map(|found| {
            let is_named = |at: &usize| word(self.types, *at).and_then(|own| self.string(own)) == Some(name.as_bytes());
            word(self.types, (0..found.entries).map(|index| found.rest + 8 * index).find(is_named)? + 4)
        })
    }

    /// The size of a structure.
    pub fn size(&self, structure: &str) -> Option<u32> {
        Some(self.get(*self.structs.get(structure.as_bytes())?.first()?)?.inner)
    }

    /// The offset of `structure.member.member`. A final `[CONSTANT]` indexes a member that is an array of pointers.
    pub fn offset(&self, path: &str) -> Option<u32> {
        let (path, element) = match path.split_once('[') {
            Some((path, index)) => (path, Some(self.constant(index.strip_suffix(']')?)?.checked_mul(8)?)),
            None => (path, None),
        };
        let (structure, members) = path.split_once('.')?;
        self.structs.get(structure.as_bytes())?.iter().find_map(|&id| {
            let step = |(offset, id): (u32, u32), name| {
                self.member(id, name, 16).and_then(|(more, id)| Some((offset.checked_add(more)?, id)))
            };
            let (offset, member) = members.split('.').try_fold((element.unwrap_or(0), id), step)?;
            (element.is_none() || self.get(member)?.kind == ARRAY).then_some(offset)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `struct s { int a; union { int b; }; t c; int s[4]; }` with `typedef struct s t`, and `enum { K = 3 }`.
    fn blob() -> Vec<u8> {
        let strings = b"\0s\0a\0b\0c\0K\0";
        let types: &[&[u32]] = &[
            &[0, 1 << 24, 4, 32],
            &[1, STRUCT << 24 | 4, 48, 3, 1, 0, 0, 3, 64, 7, 4, 128, 1, 6, 256],
            &[0, UNION << 24 | 1, 4, 5, 1, 0],
            &[0, 8 << 24, 2],
            &[0, ENUM << 24 | 1, 4, 9, 3],
            &[0, ARRAY << 24, 0, 1, 1, 4],
        ];
        let types = types.concat();
        let len = types.len() as u32 * 4;
        let words = [0x1_eb9f, 24, 0, len, len, strings.len() as u32].into_iter().chain(types);
        words.flat_map(u32::to_ne_bytes).chain(*strings).collect()
    }

    #[test]
    fn finds_members_through_unions_and_typedefs() {
        let blob = blob();
        let btf = Btf::parse(&blob).unwrap();
        let offsets = ["s.a", "s.b", "s.c.b", "s.s[K]", "s.c[K]", "s.d", "x.a"].map(|path| btf.offset(path));
        assert_eq!(offsets, [Some(0), Some(8), Some(24), Some(56), None, None, None]);
        assert_eq!(["s", "x"].map(|name| btf.size(name)), [Some(48), None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn damage_gives_no_panic_and_no_invented_member(at in 0..blob().len(), byte: u8) {
            let mut blob = blob();
            blob[at] = byte;
            if let Some(btf) = Btf::parse(&blob) {
                btf.offset("s.c.c.b[K]");
                prop_assert_eq!(btf.offset("s.missing"), None);
            }
        }
    }
}
