//! Slurm's compressed lists of nodes and of counts.

/// Far more than any cluster has, and little enough to hold in memory.
const MAX_HOSTS: usize = 1 << 18;

/// Expands a list such as `login,n[001-003,7]`.
pub(crate) fn expand(list: &str) -> Option<Vec<String>> {
    let mut inside = false;
    let patterns = list.split(|c| {
        inside = c == '[' || inside && c != ']';
        c == ',' && !inside
    });
    let mut hosts = Vec::new();
    for mut pattern in patterns {
        let mut names = vec![String::new()];
        while let Some((prefix, rest)) = pattern.split_once('[') {
            let (ranges, rest) = rest.split_once(']')?;
            let numbers = numbers(ranges)?;
            if names.len().checked_mul(numbers.len())? > MAX_HOSTS {
                return None;
            }
            let longer = |name| numbers.iter().map(move |number| format!("{name}{prefix}{number}"));
            (names, pattern) = (names.into_iter().flat_map(longer).collect(), rest);
        }
        hosts.extend(names.into_iter().map(|name| name + pattern));
        if hosts.len() > MAX_HOSTS || hosts.last()?.is_empty() {
            return None;
        }
    }
    Some(hosts)
}

fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len().min(64);
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        if last.checked_sub(first)? >= MAX_HOSTS - numbers.len() {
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
mod tests {
    use super::*;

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
}
