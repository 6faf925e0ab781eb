//! Joining the address that a precise event gave to the stack of its interrupt.
//!
//! PEBS and IBS note which instruction was sampled, and interrupt a little later. By then the thread may have made a
//! call, or returned from one. The leaf is always the precise address. Its callers are certain only if its function is
//! still on the stack; otherwise [`Frame::SKID`] stands between it and the frames that are known.

use crate::profile::{Frame, FrameId, Place, Profile};

/// Puts `precise` on top of `frames`, whose part from `first` on is the interrupt's stack in the same address space,
/// from the root to the leaf.
pub fn put_on_top(frames: &mut Vec<FrameId>, first: usize, precise: FrameId, profile: &mut Profile) {
    let is_same = |&other: &FrameId| other == precise || is_one_function(profile.frame(other), profile.frame(precise));
    match frames[first..].iter().rposition(is_same) {
        Some(index) => frames.truncate(first + index),
        None => {
            // The interrupted function may be the caller of the sampled one, or the next that their caller called.
            frames.truncate(first.max(frames.len().saturating_sub(1)));
            frames.push(profile.intern(Frame::marker(Frame::SKID)));
        }
    }
    frames.push(precise);
}

fn is_one_function(a: &Frame, b: &Frame) -> bool {
    let module =
        |frame: &'_ Frame| if let Place::File { module, .. } = &frame.place { Some(module.clone()) } else { None };
    let has_same_name = a.symbols.first().zip(b.symbols.first()).is_some_and(|(a, b)| a.name == b.name);
    (has_same_name || a.function_start.is_some() && a.function_start == b.function_start) && module(a) == module(b)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(interrupt: &str, first: usize, precise: &str) -> String {
        let mut profile = Profile::default();
        let mut frames: Vec<_> = interrupt.split(' ').map(|name| profile.intern(Frame::marker(name))).collect();
        let precise = profile.intern(Frame::marker(precise));
        put_on_top(&mut frames, first, precise, &mut profile);
        frames.iter().flat_map(|&id| profile.frame(id).names()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn only_a_function_that_is_still_on_the_stack_keeps_its_caller() {
        assert_eq!(joined("main a b", 0, "b"), "main a b");
        assert_eq!(joined("main a b", 0, "a"), "main a");
        assert_eq!(joined("main a b", 0, "c"), "main a [skid] c");
        // The sample was in the kernel, and the interrupt came back in user code.
        assert_eq!(joined("main read", 2, "read"), "main read [skid] read");
    }
}
