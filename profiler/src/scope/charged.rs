//! What the memory controller charges to a cgroup.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::profile::Charged;

/// Version 1 writes about the largest signed number for no limit.
const NO_LIMIT: u64 = 1 << 62;

/// The figures of the cgroup at `folder`. Those of one with children include theirs, so it gets none.
pub(super) fn read(folder: &Path) -> Option<Charged> {
    (folder.metadata().ok()?.nlink() == 2).then_some(())?;
    parse(|name| std::fs::read_to_string(folder.join(name)).ok())
}

/// `file` gives the text of a control file, of either version.
fn parse(file: impl Fn(&str) -> Option<String>) -> Option<Charged> {
    let number = |name| file(name)?.trim().parse::<u64>().ok();
    let stat = file("memory.stat")?;
    let field =
        |name: &str| stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u64>().ok());
    let (total, anonymous, cache, kernel, limit) = match field("anon") {
        Some(anonymous) => {
            let kernel = field("kernel").unwrap_or(0).saturating_add(field("sock").unwrap_or(0));
            (number("memory.current")?, anonymous, field("file")?, kernel, number("memory.max"))
        }
        None => {
            let kernel = number("memory.kmem.usage_in_bytes").unwrap_or(0);
            (number("memory.usage_in_bytes")?, field("rss")?, field("cache")?, kernel, number("memory.limit_in_bytes"))
        }
    };
    let (shared, limit) = (field("shmem").unwrap_or(0), limit.filter(|&limit| limit < NO_LIMIT));
    Some(Charged { total, anonymous, file: cache.saturating_sub(shared), shared, kernel, limit })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn both_versions_give_the_same_figures(parts: [u32; 5], limit: Option<u32>) {
            let ([total, anonymous, file, shared, kernel], limit) = (parts.map(u64::from), limit.map(u64::from));
            let cache = file + shared;
            let v1 = parse(|name| Some(match name {
                "memory.stat" => format!("cache {cache}\nrss_huge 7\nrss {anonymous}\nshmem {shared}\ntotal_rss 9\n"),
                "memory.usage_in_bytes" => format!("{total}\n"),
                "memory.kmem.usage_in_bytes" => format!("{kernel}\n"),
                "memory.limit_in_bytes" => format!("{}\n", limit.unwrap_or(9_223_372_036_854_771_712)),
                _ => return None,
            }));
            let v2 = parse(|name| Some(match name {
                "memory.stat" => format!("anon_thp 7\nanon {anonymous}\nfile {cache}\nkernel_stack 9\nkernel {kernel}\nshmem {shared}\n"),
                "memory.current" => format!("{total}\n"),
                "memory.max" => limit.map_or("max\n".into(), |limit| format!("{limit}\n")),
                _ => return None,
            }));
            prop_assert_eq!([v1, v2], [Some(Charged { total, anonymous, file, shared, kernel, limit }); 2]);
        }
    }
}
