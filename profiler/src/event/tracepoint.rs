//! A tracepoint's id and the layout of its record, from its `format` file.

use anyhow::{Result, bail};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tracepoint {
    pub id: u64,
    /// Without the `common_` fields, whose bytes an eBPF program may not read.
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    /// In bytes from the start of the record.
    pub offset: u32,
    pub size: u32,
    pub signed: bool,
    /// It is one number: not an array, a string or a pointer.
    pub integer: bool,
}

impl Field {
    /// Reads the like of `field:size_t count; offset:32; size:8; signed:0;`.
    fn parse(line: &str) -> Option<Self> {
        let part = |key| line.split(';').find_map(|part| part.trim().strip_prefix(key));
        let declaration = part("field:")?;
        let name = declaration.trim_end_matches(|c| c != '[' && declaration.ends_with(']')).trim_end_matches('[');
        let size = part("size:")?.parse().ok()?;
        Some(Self {
            name: name.rsplit([' ', '*']).next()?.to_owned(),
            offset: part("offset:")?.parse().ok()?,
            size,
            signed: part("signed:") == Some("1"),
            integer: matches!(size, 1 | 2 | 4 | 8)
                && !declaration.contains(['[', '*'])
                && !declaration.contains("_loc "),
        })
    }
}

impl Tracepoint {
    pub(super) fn parse(format: &str) -> Option<Self> {
        let id = format.lines().find_map(|line| line.strip_prefix("ID:"))?.trim().parse().ok()?;
        let fields = format.lines().filter_map(Field::parse).filter(|field| !field.name.starts_with("common_"));
        Some(Self { id, fields: fields.collect() })
    }

    pub fn integer_field(&self, name: &str) -> Result<Field> {
        let integers = || self.fields.iter().filter(|field| field.integer);
        let name = name.trim();
        let exact = integers().find(|field| field.name == name);
        if let Some(field) = exact.or_else(|| integers().find(|field| field.name.eq_ignore_ascii_case(name))) {
            return Ok(field.clone());
        }
        let names: Vec<_> = integers().map(|field| field.name.as_str()).collect();
        if names.is_empty() {
            bail!("the tracepoint has no integer field, so `{name}` cannot be a weight");
        }
        bail!("the tracepoint has no integer field `{name}`; it has {}", names.join(", "))
    }
}
