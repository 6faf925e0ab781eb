//! From the description of a function to its frames.

use std::sync::Arc;

use profiler_common::runtimes::php::function;

use crate::profile::{Frame, Language, Place, Symbol};
use crate::runtimes::{Description, paths};

/// A frame's position is its line, or 0.
pub fn name_frames(mut description: Description, positions: &[u64]) -> Option<Vec<Frame>> {
    let (kind, first_line) = (description.number()?, description.number()?);
    let mut text = || description.bytes().map(String::from_utf8_lossy);
    let (class, own, file) = (text()?, text()?, text()?);
    let name: Arc<str> = name(kind, &class, &own, &file, first_line).into();
    let file: Option<Arc<str>> = (kind != function::INTERNAL).then(|| file.into());
    let frame = |&line: &u64| {
        let symbol = Symbol::new(name.clone(), file.clone(), Some(line as u32));
        Frame::new(Place::Managed(Language::Php), vec![symbol])
    };
    Some(positions.iter().map(frame).collect())
}

fn name(kind: u64, class: &str, own: &str, file: &str, first_line: u64) -> String {
    let file = paths::short(file, |folder| folder == "vendor");
    // The name of an anonymous class goes on after a zero byte, with a path and a serial number.
    let class = class.split('\0').next().filter(|class| !class.is_empty());
    let prefix = class.map(|class| format!("{class}::")).unwrap_or_default();
    match kind {
        function::TOP_LEVEL => format!("{{main}} ({file})"),
        // Before 8.4 all closures of a namespace have one name.
        _ if own.contains("{closure") => format!("{prefix}{{closure:{file}:{first_line}}}"),
        _ => format!("{prefix}{own}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_the_same_in_every_version_and_wherever_the_code_is_installed() {
        let user = |class, own| name(function::USER, class, own, "/srv/shop/cart.php", 12);
        assert_eq!(
            (user("Shop\\Cart", "total"), user("", "Shop\\spin")),
            ("Shop\\Cart::total".into(), "Shop\\spin".into())
        );
        assert_eq!(user("class@anonymous\0/srv/shop/cart.php:3$0", "run"), "class@anonymous::run");
        for closure in ["Shop\\{closure}", "{closure:Shop\\Cart::total():12}"] {
            assert_eq!(user("Shop\\Cart", closure), "Shop\\Cart::{closure:shop/cart.php:12}");
        }
        let file = "/srv/vendor/twig/twig/src/Resources/core.php";
        assert_eq!(name(function::TOP_LEVEL, "", "", file, 1), "{main} (twig/twig/src/Resources/core.php)");
    }
}
