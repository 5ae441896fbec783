//! The name under which ranks find each other.

use std::fmt;
use std::str::FromStr;

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use symgpu_hal::{Error, Result};

use crate::errors::system;
use crate::os::syscall;

/// Names a team that is about to form. One rank makes it and passes it to the others, as text, bytes or through serde.
///
/// ```
/// # use symgpu_team::{Team, TeamId};
/// # let platform = symgpu_mock::Mock::new().devices(2).platform()?;
/// let text = TeamId::new()?.to_string();
/// // On each rank, which here is the only one:
/// let team = Team::join(&platform, &text.parse()?, 0, 1)?;
/// assert_eq!(team.size(), 1);
/// # Ok::<(), symgpu_hal::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct TeamId([u8; 16]);

impl TeamId {
    /// A random id. It holds no resource.
    pub fn new() -> Result<Self> {
        let mut bytes = [0; 16];
        // Requests this small are never cut short.
        syscall(|| rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty())))
            .map_err(|errno| system("get random bytes", errno).during("TeamId::new"))?;
        Ok(Self(bytes))
    }

    /// The id as bytes.
    pub fn to_bytes(self) -> [u8; 16] {
        self.0
    }

    /// The id that [`to_bytes`](Self::to_bytes) gave these for.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The id of a name, by 128-bit FNV-1a, which every build computes alike.
    pub(crate) fn named(name: impl AsRef<[u8]>) -> Self {
        const BASIS: u128 = 0x6c62272e07bb014262b821756295c58d;
        const PRIME: u128 = 1 << 88 | 0x13b;
        let hash =
            name.as_ref().iter().fold(BASIS, |hash, &byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME));
        Self(hash.to_be_bytes())
    }
}

impl fmt::Display for TeamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for TeamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TeamId({self})")
    }
}

impl FromStr for TeamId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // An id that comes through a file or a pipe has a line end.
        let text = text.trim();
        let digits = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let number = u128::from_str_radix(text, 16).ok().filter(|_| digits).ok_or_else(|| {
            Error::invalid("a team's id is 32 hexadecimal digits; pass on what TeamId::new gave")
                .during("TeamId::from_str")
        })?;
        Ok(Self(number.to_be_bytes()))
    }
}

impl From<TeamId> for String {
    fn from(id: TeamId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for TeamId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_survives_a_text_file() {
        let id = TeamId::named("job");
        assert_eq!(format!(" {id}\r\n").to_uppercase().parse(), Ok(id));
    }
}
