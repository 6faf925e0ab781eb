//! From the linker's names to the programmer's.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

use crate::binaries::text;

/// Each level of a nested template takes about five of these.
const DEEPEST: u32 = 1024;
/// Back references let a short name expand to gigabytes.
const LONGEST_EXPANSION: usize = 256 << 10;

/// As reports show it: without parameters or Rust's hash. Any other name stays as it is.
pub fn demangle(raw: &[u8]) -> String {
    render(raw, DemangleOptions::new().no_params().no_return_type())
}

/// With C++ parameters, which tell overloads apart.
pub fn signature(raw: &[u8]) -> String {
    render(raw, DemangleOptions::new().no_return_type())
}

fn render(raw: &[u8], options: DemangleOptions) -> String {
    // GCC names the function that constructs a file's globals after that file's first symbol.
    if let Some(first) = raw.strip_prefix(b"_GLOBAL__sub_I_").filter(|first| first.starts_with(b"_Z")) {
        return text(format!("_GLOBAL__sub_I_{}", render(first, options)).as_bytes());
    }
    let mut name = Cut(String::new());
    let mangled = raw.starts_with(b"_Z") || raw.starts_with(b"_R");
    let written = if !mangled {
        false
    } else if let Some(rust) = str::from_utf8(raw).ok().and_then(|raw| rustc_demangle::try_demangle(raw).ok()) {
        write!(name, "{rust:#}").is_ok()
    } else {
        // The types of the result and the parameters come last. If they are not understood, the name still is.
        let parsed = Symbol::with_tail_and_options(raw, &ParseOptions::default().recursion_limit(DEEPEST));
        parsed.is_ok_and(|(cpp, _)| cpp.structured_demangle(&mut name, &options.recursion_limit(DEEPEST)).is_ok())
    };
    match written {
        true => text(name.0.as_bytes()),
        // The end that tells it from others is missing, so the mangled one stands in.
        false if name.0.len() >= LONGEST_EXPANSION => text(&[name.0.as_bytes(), raw].concat()),
        false => text(raw),
    }
}

/// Stops the demangler once there is enough.
struct Cut(String);

impl Write for Cut {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        self.0.push_str(more);
        if self.0.len() < LONGEST_EXPANSION { Ok(()) } else { Err(fmt::Error) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::binaries::LONGEST_NAME;

    #[test]
    fn knows_each_scheme_and_leaves_the_rest() {
        assert_eq!(demangle(b"_ZN4shop4Cart3addEi"), "shop::Cart::add");
        assert_eq!(signature(b"_ZN4shop4Cart3addEi"), "shop::Cart::add(int)");
        assert_eq!(demangle(b"_ZN4shop3add17h0123456789abcdefE"), "shop::add");
        assert_eq!(demangle(b"_RNvCs1234_4shop3add"), "shop::add");
        assert_eq!(demangle(b"i"), "i");
        assert_eq!(demangle(b"_Z\xff"), "_Z\u{fffd}");
    }

    #[test]
    fn a_name_is_shown_though_its_result_type_is_not_understood() {
        let swap = b"_ZSt4swapI3RowENSt9enable_ifIXsrSt6__and_IJSt6__not_ISt15__is_tuple_likeIT_EESt21is_move_constructibleIS5_E\
                     St18is_move_assignableIS5_EEE5valueEvE4typeERS5_SF_";
        assert_eq!(demangle(swap), "std::swap<Row>");
        assert_eq!(demangle(b"_GLOBAL__sub_I__ZN4shop4cartE"), "_GLOBAL__sub_I_shop::cart");
    }

    #[test]
    fn deep_and_long_names_keep_their_ends_and_stay_apart() {
        let (open, close) = ("I6Branch".repeat(150), "E".repeat(150));
        let name = |(leaf, method)| demangle(format!("_ZN4Tree{open}I{leaf}E{close}{method}Ev").as_bytes());
        let names = [("i", "4load"), ("i", "5store"), ("l", "4load")].map(name);
        assert!(names.iter().all(|name| name.starts_with("Tree<") && name.len() <= LONGEST_NAME), "{names:?}");
        assert!(names[0].ends_with("::load") && names[1].ends_with("::store") && names[0] != names[2], "{names:?}");
    }
}
