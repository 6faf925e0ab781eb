//! Choosing which frames of a stack to show, where a runtime's frames and native ones are mixed.

use std::borrow::Cow;

use super::{Frame, Place, Profile, Stack, Sums, add};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Frames {
    /// Without the interpreter's or VM's own frames, in stacks that have frames of its language
    #[default]
    App,
    /// Without Python, Java, JavaScript, Ruby and PHP frames
    Native,
    /// Every frame
    All,
}

fn is_managed(frame: &Frame) -> bool {
    matches!(frame.place, Place::Managed(_))
}

impl Profile {
    /// The profile with only these frames. Rows that are then alike are added up, and a note says what is left out.
    pub fn showing(&self, frames: Frames) -> Cow<'_, Self> {
        let (is_hidden, left_out): (fn(&Frame) -> bool, _) = match frames {
            _ if !self.all_frames().any(is_managed) => return Cow::Borrowed(self),
            Frames::All => return Cow::Borrowed(self),
            Frames::App => (|frame| frame.is_runtime, "the runtime's own frames count as their callers"),
            Frames::Native => (is_managed, "only native frames are shown"),
        };
        let mut shown = self.without_stacks();
        let mut ids = vec![None; self.frames.len()];
        for (stack, sums) in &self.stacks {
            // A thread that only the runtime runs on, such as a collector's, would have nothing left.
            let is_mixed = stack.frames.iter().any(|&id| is_managed(self.frame(id)));
            let kept = stack.frames.iter().filter(|&&id| !is_mixed || !is_hidden(self.frame(id)));
            let frames = shown.copy_frames(self, kept, &mut ids);
            shown.sums_mut(Stack { frames, ..stack.clone() }).merge(sums);
        }
        shown.note(format!("{left_out}; --frames all shows every frame"));
        Cow::Owned(shown)
    }

    /// The rows that have one value, with no other value, and with no slices.
    pub fn only_column(&self, index: usize) -> Self {
        let column = self.columns[index].clone();
        let mut part = Self { start_ns: self.start_ns, duration_ns: self.duration_ns, ..Self::default() };
        (part.notes, part.events) = (self.notes.clone(), Vec::from_iter(self.event(&column.key).cloned()));
        let mut ids = vec![None; self.frames.len()];
        for (stack, sums) in self.stacks.iter().filter(|(_, sums)| sums.values[index] > 0) {
            let frames = part.copy_frames(self, stack.frames.iter(), &mut ids);
            part.stacks.insert(Stack { frames, ..stack.clone() }, Sums::new(sums.samples, vec![sums.values[index]]));
            add(&mut part.samples.kept, sums.samples);
        }
        for (path, cgroup) in &self.cgroups {
            let own = part.cgroups.entry(path.clone()).or_default();
            (own.container, own.processes) = (cgroup.container.clone(), cgroup.processes.clone());
        }
        (part.samples.seen, part.columns) = (part.samples.kept, vec![column]);
        part
    }

    /// All but the stacks and their frames.
    pub fn without_stacks(&self) -> Self {
        Self {
            start_ns: self.start_ns,
            duration_ns: self.duration_ns,
            timeline: self.timeline.clone(),
            target: self.target,
            events: self.events.clone(),
            notes: self.notes.clone(),
            samples: self.samples.clone(),
            columns: self.columns.clone(),
            cgroups: self.cgroups.clone(),
            neighbours: self.neighbours.clone(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::testing;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn hiding_frames_loses_no_value(profile in testing::arbitrary(), is_app: bool) {
            let shown = profile.showing(if is_app { Frames::App } else { Frames::Native });
            let total = |profile: &Profile| profile.stacks.values().fold(Sums::default(), |mut total, sums| {
                total.add(sums);
                total
            });
            prop_assert_eq!(total(&shown), total(&profile));
            for stack in shown.stacks.keys() {
                let has = |wanted: fn(&Frame) -> bool| stack.frames.iter().any(|&id| wanted(shown.frame(id)));
                prop_assert!(!has(is_managed) || is_app && !has(|frame| frame.is_runtime));
            }
        }
    }
}
