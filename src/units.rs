//! Sizes, times and prices on the command line.

use std::time::Duration;

use bytesize::ByteSize;
use rouse_api::fields::Time;

pub fn size(text: &str) -> Result<ByteSize, &'static str> {
    text.trim().parse().map_err(|_| "it is not a size; write it as in 512MiB, 4Gi or 80GB")
}

pub fn time(text: &str) -> Result<Duration, String> {
    Time::try_from(text.to_owned()).map(|time| time.0)
}

pub fn price(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|price| (0.0..1e12).contains(price)).ok_or("use a number without a currency, such as 2.5")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_quantity_has_one_value() {
        for text in ["4GiB", "4Gi", "4 GiB", "4gib", "4096Mi", "4.0Gi", "4294967296", "4Gi\r"] {
            assert_eq!(size(text), Ok(ByteSize::gib(4)), "{text}");
        }
        for text in ["90s", "1m30s", "1m 30s", "1.5m", "90000ms", "90sec", "90s\r"] {
            assert_eq!(time(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert_eq!(size("4G"), Ok(ByteSize::gb(4)));
        assert!(["", "4Gigs", "-1Gi", "1,5Gi"].iter().all(|text| size(text).is_err()));
        assert!(["", "90", "1:30", "-1s"].iter().all(|text| time(text).is_err()));
    }
}
