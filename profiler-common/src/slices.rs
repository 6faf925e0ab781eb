//! Slices of time, as the kernel side keeps them.
//!
//! A row or a page of a histogram belongs to one slice, so time costs no drain. The programs have only the monotonic clock, but
//! slices begin on round times of the wall clock. So they name a slice by the moment on the monotonic clock at which it began.

/// In place of a slice's start: the values arose at some time since the last drain.
pub const NO_SLICE: u64 = 0;

/// In a row of spans that began in an earlier slice than they ended in, these two of `Sums::values` have the number of the spans,
/// and the sum of their parts in the last slice. Each slice in between has its whole length from each span, and the first has the rest.
pub const CROSSING_SPANS: usize = 0;
pub const IN_LAST_SLICE: usize = 1;

/// The starts of the first and the last slice that the values of a row lie in.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "userspace", derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable))]
pub struct Period {
    pub first_ns: u64,
    pub last_ns: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Slicing {
    /// With 0 there are no slices.
    pub length_ns: u64,
    /// The wall clock less the monotonic one.
    pub offset_ns: u64,
}

impl Slicing {
    /// When the slice that holds `time_ns` began. That may be before the machine did, so it wraps around.
    #[inline(always)]
    pub fn start_of(self, time_ns: u64) -> u64 {
        let into_slice = time_ns.wrapping_add(self.offset_ns).checked_rem(self.length_ns);
        into_slice.map_or(NO_SLICE, |ns| time_ns.wrapping_sub(ns))
    }

    /// The period of a span that ends at `now_ns`.
    #[inline(always)]
    pub fn period(self, now_ns: u64, span_ns: u64) -> Period {
        let last_ns = self.start_of(now_ns);
        let is_crossing = span_ns > now_ns.wrapping_sub(last_ns);
        Period { first_ns: if is_crossing { self.start_of(now_ns.saturating_sub(span_ns)) } else { last_ns }, last_ns }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_period_has_round_times_around_its_span(
            length_ns in 1..5000u64, offset_ns in 1u64 << 60..1 << 61, began_ns in 0..9000u64, span_ns in 0..9000u64,
        ) {
            let Period { first_ns, last_ns } = Slicing { length_ns, offset_ns }.period(began_ns + span_ns, span_ns);
            for (start_ns, time_ns) in [(first_ns, began_ns), (last_ns, began_ns + span_ns)] {
                prop_assert_eq!(start_ns.wrapping_add(offset_ns), (time_ns + offset_ns) / length_ns * length_ns);
            }
        }
    }
}
