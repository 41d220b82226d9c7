//! HotSpot's compressed integers, from `utilities/unsigned5.hpp`.

pub struct Stream<'a> {
    bytes: &'a [u8],
    /// 1 in the encoding that never writes a zero byte.
    excluded: u8,
}

impl<'a> Stream<'a> {
    pub fn new(bytes: &'a [u8], excludes_zero: bool) -> Self {
        Self { bytes, excluded: excludes_zero.into() }
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.bytes.split_off_first().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for position in 0..5 {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.excluded)?) << (6 * position));
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    pub fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// The encoder as the Pack200 specification gives it, with H = 64.
    fn encode(mut value: u32, excluded: u32) -> Vec<u8> {
        let low = 192 - excluded;
        let mut bytes = vec![];
        while value >= low && bytes.len() < 4 {
            bytes.push((excluded + low + (value - low) % 64) as u8);
            value = (value - low) / 64;
        }
        bytes.push((excluded + value) as u8);
        bytes
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn integers_come_back(value: i32, shift in 0..32, excludes_zero: bool) {
            let value = value >> shift;
            let bytes = [value as u32, ((value << 1) ^ (value >> 31)) as u32].map(|word| encode(word, excludes_zero.into())).concat();
            let mut stream = Stream::new(&bytes, excludes_zero);
            prop_assert_eq!((stream.unsigned(), stream.signed(), stream.byte()), (Some(value as u32), Some(value), None));
        }
    }
}
