//! Flux's job ids, which its commands print in decimal or in base 58.

use std::fmt;

const DIGITS: &str = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz";

/// Unique within one instance, and higher for a later job. It prints as `flux jobs` does in ASCII.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize)]
pub(super) struct FluxId(pub u64);

impl FluxId {
    pub fn parse(text: &str) -> Option<Self> {
        let Some(digits) = text.strip_prefix(['f', 'ƒ']).filter(|rest| !rest.is_empty()) else {
            return text.parse().ok().map(Self);
        };
        let add = |sum: u64, digit| sum.checked_mul(58)?.checked_add(DIGITS.find(digit)? as u64);
        digits.chars().try_fold(0, add).map(Self)
    }
}

impl fmt::Display for FluxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shifted = std::iter::successors(Some(self.0), |rest| (*rest >= 58).then(|| rest / 58));
        let digits: Vec<u8> = shifted.map(|rest| DIGITS.as_bytes()[(rest % 58) as usize]).collect();
        write!(f, "f{}", digits.into_iter().rev().map(char::from).collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_the_same_id() {
        for text in ["ƒ2MGZ5ts", "f2MGZ5ts", "51371835392"] {
            assert_eq!(FluxId::parse(text), Some(FluxId(51_371_835_392)));
        }
        assert_eq!(FluxId(369_350_410_240).to_string(), "fAhjEPzP");
        for id in [0, 57, 58, u64::MAX].map(FluxId) {
            assert_eq!(FluxId::parse(&id.to_string()), Some(id));
        }
        for text in ["", "f", "f0", "7_1", "fzzzzzzzzzzzz", "flux-submit: ERROR"] {
            assert_eq!(FluxId::parse(text), None, "{text}");
        }
    }
}
