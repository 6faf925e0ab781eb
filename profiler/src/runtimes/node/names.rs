//! From the description of a function to its frames.

use std::sync::Arc;

use encoding_rs::UTF_16LE;
use percent_encoding::percent_decode_str;
use profiler_common::runtimes::node::{NO_SCRIPT, TOP_LEVEL, object, piece};

use crate::profile::{Frame, Language, Place, Symbol};
use crate::runtimes::{Description, paths};

/// A frame's position is its line, or 0.
pub fn name_frames(mut description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
    let (name, file) = match description.number()? {
        object::REGEXP => ("<regexp>".into(), None),
        kind => {
            let (first_line, own, script) = (description.number()?, text(&mut description)?, text(&mut description)?);
            let file = Some(path_of(&script)).filter(|path| !path.is_empty());
            // One that is assigned to a member, as in `Cart.total`, is as good as named. Any other inferred name may be that of
            // a list or an object with many functions.
            let is_named = !own.is_empty() && (kind == object::FUNCTION || own.contains('.'));
            (name(&own, is_named, file.as_deref(), first_line), file)
        }
    };
    // Promises and the like call each other through built-in functions that have no name.
    let is_runtime = name == BUILTIN;
    let (name, file): (Arc<str>, Option<Arc<str>>) = (name.into(), file.map(Into::into));
    let frame = |&line: &u64| {
        let symbol = Symbol::new(name.clone(), file.clone(), Some(line as u32));
        Frame { is_runtime, ..Frame::new(Place::Managed(Language::Node), vec![symbol]) }
    };
    Some(positions.iter().map(frame).collect())
}

const BUILTIN: &str = "<built-in>";

fn text(description: &mut Description) -> Option<String> {
    // A character that takes two units may lie in two pieces.
    let mut units = Vec::new();
    loop {
        match description.number()? {
            piece::END => return Some(UTF_16LE.decode_without_bom_handling(&units).0.into()),
            piece::LATIN_1 => units.extend(description.bytes()?.iter().flat_map(|&byte| [byte, 0])),
            _ => units.extend(description.bytes()?),
        }
    }
}

/// An ECMAScript module is known by its URL.
fn path_of(script: &str) -> String {
    script.strip_prefix("file://").map_or(script.into(), |path| percent_decode_str(path).decode_utf8_lossy().into())
}

fn name(own: &str, is_named: bool, path: Option<&str>, first_line: u64) -> String {
    let short = |path: &str| match path.starts_with("node:") {
        true => path.into(),
        false => paths::short(path, |folder| ["node_modules", "nodejs"].contains(&folder)),
    };
    let own = if own.is_empty() { "<anonymous>" } else { own };
    match (path.map(short), first_line) {
        (Some(file), _) if is_named => format!("{own} ({file})"),
        (None, _) if is_named => own.into(),
        (_, NO_SCRIPT) => BUILTIN.into(),
        (file, TOP_LEVEL) => format!("<module> ({})", file.as_deref().unwrap_or("eval")),
        (file, 0) => format!("{own} ({})", file.as_deref().unwrap_or("eval")),
        (file, line) => format!("{own} ({}:{line})", file.as_deref().unwrap_or("eval")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtimes::description::tests::string;

    #[test]
    fn names_are_the_same_wherever_the_code_is_installed() {
        let named = |own: &str, script, line| name(own, !own.is_empty(), Some(&path_of(script)), line);
        assert_eq!(named("total", "/srv/shop/cart.js", 3), "total (shop/cart.js)");
        assert_eq!(named("", "file:///srv/my%20shop/cart.mjs", 12), "<anonymous> (my shop/cart.mjs:12)");
        assert_eq!(named("", "/srv/shop/cart.js", TOP_LEVEL), "<module> (shop/cart.js)");
        for folder in ["/app/node_modules/.pnpm/express@4/node_modules", "/usr/share/nodejs"] {
            assert_eq!(
                name("next", true, Some(&format!("{folder}/express/lib/route.js")), 9),
                "next (express/lib/route.js)"
            );
        }
        assert_eq!(named("emit", "node:internal/streams/legacy", 9), "emit (node:internal/streams/legacy)");
        assert_eq!([name("map", true, None, NO_SCRIPT), name("", false, None, 2)], ["map", "<anonymous> (eval:2)"]);
        assert_eq!([NO_SCRIPT, TOP_LEVEL].map(|line| name("", false, None, line)), [BUILTIN, "<module> (eval)"]);
        assert_eq!(name("routes", false, Some("/srv/shop/site.js"), 7), "routes (shop/site.js:7)");
    }

    #[test]
    fn pieces_of_both_widths_are_joined() {
        let part = |kind: u64, bytes: &[u8]| [kind.to_ne_bytes().to_vec(), string(bytes)].concat();
        let pieces =
            [part(piece::LATIN_1, b"gr\xf6"), part(piece::UTF_16, b"\x42\xd8"), part(piece::UTF_16, b"\xb7\xdf")];
        let bytes = [pieces.concat(), piece::END.to_ne_bytes().into()].concat();
        assert_eq!(text(&mut Description::new(&bytes)).unwrap(), "grö𠮷");
    }
}
