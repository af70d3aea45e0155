//! Slurm's compressed lists of nodes and of counts.

/// Far more than any cluster has, and little enough to hold in memory.
const MAX_HOSTS: usize = 1 << 18;
/// No host has a longer name.
const MAX_NAME_BYTES: usize = 255;

/// Expands a list such as `login,n[001-003,7]`.
pub(crate) fn expand(list: &str) -> Option<Vec<String>> {
    let mut inside = false;
    let patterns = list.split(|c| {
        inside = c == '[' || inside && c != ']';
        c == ',' && !inside
    });
    let mut hosts = Vec::new();
    for mut pattern in patterns {
        // Each prefix with its numbers. The size is known before any name is made.
        let (mut parts, mut count, mut longest) = (Vec::new(), 1, 0);
        while let Some((prefix, rest)) = pattern.split_once('[') {
            let (ranges, rest) = rest.split_once(']')?;
            let numbers = numbers(ranges, (MAX_HOSTS - hosts.len()) / count)?;
            count *= numbers.len();
            longest += prefix.len() + numbers.iter().map(String::len).max()?;
            parts.push((prefix, numbers));
            pattern = rest;
        }
        if !(1..=MAX_NAME_BYTES).contains(&(longest + pattern.len())) || hosts.len() == MAX_HOSTS {
            return None;
        }
        hosts.extend((0..count).map(|at| {
            let (mut name, mut stride) = (String::with_capacity(longest + pattern.len()), count);
            for (prefix, numbers) in &parts {
                stride /= numbers.len();
                name.extend([*prefix, &numbers[at / stride % numbers.len()]]);
            }
            name + pattern
        }));
    }
    Some(hosts)
}

/// At least one number, and at most `most`.
fn numbers(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len().min(64);
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        if last.checked_sub(first)? >= most - numbers.len() {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// The count for one node in a list such as `2(x3),1`.
pub(super) fn count_at(list: &str, mut node: u32) -> Option<u32> {
    for entry in list.split(',') {
        let (count, times) = entry.trim_end_matches(')').split_once("(x").unwrap_or((entry, "1"));
        match node.checked_sub(times.parse().ok()?) {
            Some(rest) => node = rest,
            None => return count.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// What expanding a list may hold.
    pub const ALLOWANCE: u64 = 128 << 20;

    #[test]
    fn lists_expand() {
        for (list, hosts) in [
            ("n1", "n1"),
            ("nodeA,nodeB[001,003]", "nodeA nodeB001 nodeB003"),
            ("n[9-10],m[09-10]-ib", "n9 n10 m09-ib m10-ib"),
            ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), hosts);
        }
        for list in ["", "n[", "n[2-1]", "n[a]", "n[0-99999999999]", "a[0-999]b[0-999]"] {
            assert_eq!(expand(list), None, "{list}");
        }
        assert_eq!([2, 3, 4].map(|node| count_at("2(x3),1", node)), [Some(2), Some(1), None]);
    }

    #[test]
    fn fuzz_the_lists() {
        let lists = ["nodeA,nodeB[001,003]", "r[1-2]n[09-10]-ib", "n[0-299]", "2(x3),1"];
        sendoff_testing::fuzz(&lists, ALLOWANCE, |list| {
            assert!(expand(list).is_none_or(|hosts| hosts.iter().all(|host| !host.is_empty())));
            count_at(list, 2);
        });
    }

    #[test]
    fn a_long_name_is_refused_before_it_is_multiplied() {
        for list in ["n".repeat(100_000) + "[1-9999]", format!("n[1-9999]{}", "[0]".repeat(9999))] {
            assert!(sendoff_testing::peak_bytes(|| assert_eq!(expand(&list), None)) < 8 << 20);
        }
    }

    #[test]
    fn the_longest_list_fits_its_allowance() {
        let list = format!("{}[1-{MAX_HOSTS}]", "n".repeat(MAX_NAME_BYTES - 6));
        let peak =
            sendoff_testing::peak_bytes(|| assert_eq!(expand(&list).unwrap().len(), MAX_HOSTS));
        assert!(peak < ALLOWANCE, "{peak}");
    }
}
