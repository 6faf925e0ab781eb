//! Reading what a step has sent about an object: numbers and strings, in the order in which it added them.

pub struct Description<'a> {
    rest: &'a [u8],
    /// What the object's source file has added, if anything.
    pub supplement: &'a str,
}

impl<'a> Description<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, supplement: "" }
    }

    pub fn with(self, supplement: &'a str) -> Self {
        Self { supplement, ..self }
    }

    pub fn number(&mut self) -> Option<u64> {
        let (word, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(u64::from_ne_bytes(*word))
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = usize::try_from(self.number()?).ok()?;
        let (padded, rest) = self.rest.split_at_checked(len.checked_next_multiple_of(8)?)?;
        self.rest = rest;
        Some(&padded[..len])
    }
}

#[cfg(test)]
pub mod tests {
    /// A string as a step adds it.
    pub fn string(bytes: &[u8]) -> Vec<u8> {
        let mut added = [&bytes.len().to_ne_bytes(), bytes].concat();
        added.resize(added.len().next_multiple_of(8), 0);
        added
    }
}
