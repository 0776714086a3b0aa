//! The versions of ggml whose private interface is known.

use std::ops::RangeInclusive;

type Version = [u32; 3];

/// With the `GGML_BACKEND_API_VERSION` of each range. `tools/test-llama headers` checks a new one.
const KNOWN: [(RangeInclusive<Version>, i32); 3] = [
    ([0, 9, 5]..=[0, 24, u32::MAX], 2),
    ([0, 26, 0]..=[0, 26, u32::MAX], 3),
    ([1, 0, 0]..=[1, 0, u32::MAX], 3),
];

pub const KNOWN_IN_WORDS: &str = "0.9.5 to 0.24, 0.26 and 1.0";

/// For what `ggml_version` returns, which may end in a suffix such as `-dev`.
pub fn api_version(text: &str) -> Option<i32> {
    let numbers: Option<Vec<u32>> =
        text.split('-').next()?.split('.').map(|part| part.parse().ok()).collect();
    let version = Version::try_from(numbers?).ok()?;
    KNOWN.iter().find(|(range, _)| range.contains(&version)).map(|&(_, api)| api)
}

#[test]
fn only_known_versions_have_an_api() {
    for (text, api) in [("0.9.5", 2), ("0.12.0", 2), ("0.24.3-dev", 2), ("0.26.0", 3), ("1.0.1", 3)] {
        assert_eq!(api_version(text), Some(api), "{text}");
    }
    for text in ["0.9.4", "0.0.6191", "0.27.0", "1.1.0", "2.0.0", "1.0", "1.0.0.0", "1.x.0", "unknown", ""] {
        assert_eq!(api_version(text), None, "{text}");
    }
}
