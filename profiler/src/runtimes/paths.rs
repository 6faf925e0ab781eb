//! The part of a source file's path that goes into a frame's name.

/// A path without the part that says where the runtime or the application is installed. It begins after the last folder
/// that `holds_libraries`, and otherwise has the file and its folder.
pub fn short(path: &str, holds_libraries: impl Fn(&str) -> bool) -> String {
    let path = path.replace("/./", "/");
    let slashes: Vec<usize> = path.match_indices('/').map(|(index, _)| index).collect();
    let library = slashes.windows(2).rev().find(|pair| holds_libraries(&path[pair[0] + 1..pair[1]]));
    let start = library.map(|pair| pair[1]).or(slashes.iter().rev().nth(1).copied()).map_or(0, |slash| slash + 1);
    path[start..].trim_start_matches("./").into()
}
