//! From the description of a method or a block to its frames.

use std::ops::Range;
use std::sync::Arc;

use profiler_common::frame::ObjectId;
use profiler_common::runtimes::ruby::function;

use crate::profile::{Frame, Language, Place, Symbol};
use crate::runtimes::{Description, paths};

/// The description of a function.
struct Function<'a> {
    kind: u64,
    is_singleton: bool,
    /// The class and the method; and unless it is written in C, the label and the path.
    strings: Vec<Text<'a>>,
    /// The interpreter's, if a string lies in that.
    file: Option<ObjectId>,
}

enum Text<'a> {
    Copied(&'a [u8]),
    InFile(Range<u64>),
}

impl<'a> Function<'a> {
    fn read(description: &mut Description<'a>) -> Option<Self> {
        let (kind, is_singleton) = (description.number()?, description.number()? != 0);
        let text = |_| match (description.bytes()?, description.number()?) {
            (bytes, 0) => Some(Text::Copied(bytes)),
            (_, place) => Some(Text::InFile(place >> 16..(place >> 16) + (place & 0xffff))),
        };
        let strings = (0..if kind == function::C_METHOD { 2 } else { 4 }).map(text).collect::<Option<_>>()?;
        Some(Self { kind, is_singleton, strings, file: description.number().map(ObjectId) })
    }
}

pub fn constants_of(mut description: Description) -> Option<(ObjectId, Vec<Range<u64>>)> {
    let Function { strings, file, .. } = Function::read(&mut description)?;
    let places = strings.into_iter().filter_map(|text| if let Text::InFile(place) = text { Some(place) } else { None });
    Some((file?, places.collect()))
}

/// A frame's position is its line, or 0.
pub fn name_frames(mut description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
    let Function { kind, is_singleton, strings, .. } = Function::read(&mut description)?;
    let (mut strings, mut constants) = (strings.into_iter(), description.supplement.split_terminator('\0'));
    let mut text = || match strings.next()? {
        Text::Copied(bytes) => Some(String::from_utf8_lossy(bytes)),
        Text::InFile(_) => constants.next().map(Into::into),
    };
    let (class, method) = (text()?, text()?);
    let method = qualified(&class, is_singleton, &method);
    let (name, file) = match kind {
        function::C_METHOD => (method, None),
        _ => {
            let (label, file) = (text()?, text()?);
            let own = if kind == function::METHOD { method } else { within(&label, &method) };
            (format!("{own} ({})", short_path(&file)), Some(Arc::<str>::from(file)))
        }
    };
    let name: Arc<str> = name.into();
    let frame = |&line: &u64| {
        let symbol = Symbol::new(name.clone(), file.clone(), Some(line as u32));
        Frame::new(Place::Managed(Language::Ruby), vec![symbol])
    };
    Some(positions.iter().map(frame).collect())
}

/// A class that has no name is left out. So is one inside such a class, whose name begins with an address.
fn qualified(class: &str, is_singleton: bool, method: &str) -> String {
    match class.is_empty() || class.starts_with('#') {
        true => method.into(),
        false => format!("{class}{}{method}", if is_singleton { '.' } else { '#' }),
    }
}

/// A label such as `block in total` with the whole name of the method, if there is one, in place of its last part.
fn within(label: &str, method: &str) -> String {
    let inner = label.rsplit_once(" in ").map(|(inner, _)| inner).filter(|_| !method.is_empty());
    inner.map_or_else(|| label.into(), |inner| format!("{inner} in {method}"))
}

/// A library's path begins as `require` takes it.
fn short_path(path: &str) -> String {
    let is_installed = path.contains("/gems/") || path.contains("/ruby/");
    let is_version = |folder: &str| folder.ends_with(".0") && folder.split('.').all(|part| part.parse::<u8>().is_ok());
    paths::short(path, |folder| is_installed && (["lib", "vendor_ruby"].contains(&folder) || is_version(folder)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_named_after_its_method() {
        assert_eq!(
            within("block (2 levels) in total", &qualified("Cart", false, "total")),
            "block (2 levels) in Cart#total"
        );
        assert_eq!(
            within("rescue in block in build", &qualified("A::B", true, "build")),
            "rescue in block in A::B.build"
        );
        assert_eq!(within("block in run", &qualified("#<Module:0x7f00>::Job", false, "run")), "block in run");
        assert_eq!(
            (within("block in <main>", ""), within("<class:Cart>", "a")),
            ("block in <main>".into(), "<class:Cart>".into())
        );
    }

    #[test]
    fn a_path_is_the_same_wherever_it_is_installed() {
        for (path, short) in [
            ("/usr/local/bundle/gems/actionpack-7.1.0/lib/action_controller/metal.rb", "action_controller/metal.rb"),
            ("/usr/local/lib/ruby/3.3.0/net/http.rb", "net/http.rb"),
            ("/usr/lib/ruby/vendor_ruby/rack/head.rb", "rack/head.rb"),
            ("/var/lib/shop/app/models/cart.rb", "models/cart.rb"),
            ("<internal:kernel>", "<internal:kernel>"),
        ] {
            assert_eq!(short_path(path), short);
        }
    }
}
