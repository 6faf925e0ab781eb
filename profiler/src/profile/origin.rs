//! Whose code a function is: the application's, a library's, a runtime's or the kernel's.
//!
//! Nothing records this, so it is told from where package managers put things, and from the names of common libraries.

use super::{Frame, Language, Place, Symbol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Application,
    Library,
    Runtime,
    Kernel,
    /// A marker, or code with no name.
    Unknown,
}

/// Parts of the paths of libraries' source files.
const LIBRARY_FOLDERS: &[&str] = &[
    "site-packages/",
    "dist-packages/",
    "/gems/",
    "/vendor_ruby/",
    "node_modules/",
    "/share/nodejs/",
    "/vendor/",
    "/share/php/",
    "/pkg/mod/",
    "/go/src/",
    "/.cargo/",
    "/rustc/",
    "/usr/include/",
];
/// A Java frame does not say which archive its class came from.
const JAVA_LIBRARIES: &[&str] = &[
    "javax.",
    "jakarta.",
    "com.sun.",
    "kotlin.",
    "kotlinx.",
    "scala.",
    "org.springframework.",
    "org.apache.",
    "org.eclipse.",
    "org.hibernate.",
    "org.slf4j.",
    "ch.qos.",
    "com.fasterxml.",
    "com.google.",
    "io.netty.",
    "io.grpc.",
    "reactor.",
];
/// The standard libraries of C++ and Rust are compiled into their users.
const NATIVE_LIBRARIES: &[&str] = &["std::", "__gnu_cxx::", "core::", "alloc::", "<std::", "<core::", "<alloc::"];
const GO_RUNTIME: &[&str] = &["runtime.", "runtime/internal/", "internal/runtime/"];

impl Frame {
    /// The origin of each of its [`names`](Self::names).
    pub fn origins(&self) -> impl Iterator<Item = Origin> {
        let unnamed = if self.place == Place::Kernel { Origin::Kernel } else { Origin::Unknown };
        self.symbols.iter().map(|symbol| self.origin_of(symbol)).chain(self.symbols.is_empty().then_some(unnamed))
    }

    fn origin_of(&self, Symbol { name, file, .. }: &Symbol) -> Origin {
        let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let is_packaged = file.as_deref().is_some_and(|file| LIBRARY_FOLDERS.iter().any(|part| file.contains(part)));
        let is_library = match &self.place {
            Place::Kernel => return Origin::Kernel,
            Place::Elsewhere if name.ends_with(Self::KERNEL_SUFFIX) => return Origin::Kernel,
            _ if self.kind() == "marker" => return Origin::Unknown,
            _ if self.is_runtime || starts(GO_RUNTIME) && !matches!(self.place, Place::Managed(_)) => {
                return Origin::Runtime;
            }
            Place::Managed(Language::Java) => self.is_of_standard_library() || starts(JAVA_LIBRARIES),
            Place::Managed(_) => self.is_of_standard_library(),
            Place::File { module, .. } if module.file_name().contains(".so") || module.path == "[vdso]" => true,
            _ => starts(NATIVE_LIBRARIES),
        };
        if is_library || is_packaged { Origin::Library } else { Origin::Application }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::Origin::*;
    use super::*;
    use crate::profile::Module;

    #[test]
    fn code_is_told_apart_in_each_language() {
        let file =
            |path: &str| Place::File { module: Arc::new(Module { path: path.into(), build_id: None }), offset: 0 };
        let [python, java, node] = [Language::Python, Language::Java, Language::Node].map(Place::Managed);
        for (place, name, source, origin) in [
            (file("/srv/shop"), "checkout", "/src/shop.c", Application),
            (file("/lib/libc.so.6"), "memcpy", "memcpy.S", Library),
            (file("/srv/shop"), "std::vector<int>::push_back", "vector", Library),
            (file("/srv/shop"), "runtime.mallocgc", "/usr/local/go/src/runtime/malloc.go", Runtime),
            (file("/srv/shop"), "chi.(*Mux).ServeHTTP", "/go/pkg/mod/chi/mux.go", Library),
            (python.clone(), "total", "/srv/shop/cart.py", Application),
            (python.clone(), "loads", "/usr/lib/python3.11/json/__init__.py", Library),
            (python, "render", "/venv/lib/python3.11/site-packages/django/base.py", Library),
            (java.clone(), "com.shop.Cart.total", "Cart.java", Application),
            (java, "org.springframework.web.Filter.run", "Filter.java", Library),
            (node.clone(), "runtime.start", "/srv/shop/runtime.js", Application),
            (node, "handle", "/srv/shop/node_modules/express/router.js", Library),
            (Place::Kernel, "vfs_read", "", Kernel),
            (Place::Elsewhere, "vfs_read_[k]", "", Kernel),
            (Place::Elsewhere, Frame::TRUNCATED, "", Unknown),
        ] {
            let frame = Frame::new(place, vec![Symbol::new(name.into(), Some(source.into()), None)]);
            assert_eq!(Vec::from_iter(frame.origins()), [origin], "{name}");
        }
        let interpreter =
            Frame { is_runtime: true, ..Frame::new(file("/lib/libpython.so"), vec![Symbol::named("eval")]) };
        assert_eq!(Vec::from_iter(interpreter.origins()), [Runtime]);
        assert_eq!(Vec::from_iter(Frame::new(file("/srv/shop"), Vec::new()).origins()), [Unknown]);
    }
}
