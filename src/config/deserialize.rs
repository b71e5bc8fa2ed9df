//! Reads a [`Config`] with serde. A derived implementation would quote values in its errors, and so
//! passwords. This one turns each value into text, which is also all that some formats have.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};

use super::Config;
use super::value::Slot;
use crate::error::{Error, Result, require};

#[derive(Deserialize)]
#[serde(untagged)]
enum Value {
    Text(String),
    Switch(bool),
    Number(f64),
    List(Vec<String>),
    Other(de::IgnoredAny),
}

impl Value {
    fn put(self, name: &str, slot: Slot<'_>) -> Result<()> {
        require!(!slot.is_set(), "{name} is given twice");
        let expected = match (self, slot) {
            (Self::List(lists), Slot::Nodes(nodes)) => {
                *nodes = Some(lists);
                return Ok(());
            }
            (Self::Text(text), slot) if slot.is_blank(text.as_ref()) => return Ok(()),
            (Self::Text(text), slot) => return slot.set(name, text.as_ref()),
            (_, Slot::Nodes(_)) => "text, or a list of texts",
            // A prefix of 007 would become 7.
            (_, Slot::Text(_) | Slot::File(_)) => "text; put it in quotes",
            (Self::Switch(switch), slot) => return slot.set(name, switch.to_string().as_ref()),
            (Self::Number(number), slot) => return slot.set(name, number.to_string().as_ref()),
            (Self::List(_) | Self::Other(_), _) => "a single value",
        };
        Err(Error::Invalid(format!("{name} must be {expected}")))
    }
}

/// From a table of settings, or from a string of just the nodes.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Settings)
    }
}

struct Settings;

impl<'de> Visitor<'de> for Settings {
    type Value = Config;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of settings, such as nodes and prefix")
    }

    fn visit_str<E: de::Error>(self, nodes: &str) -> Result<Config, E> {
        Ok(Config { nodes: Some(vec![nodes.into()]), ..Config::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Config, A::Error> {
        let mut config = Config::default();
        while let Some(name) = map.next_key::<String>()? {
            let slot = config.slot(&name).map_err(de::Error::custom)?;
            if let Some(value) = map.next_value::<Option<Value>>()? {
                value.put(&name, slot).map_err(de::Error::custom)?;
            }
        }
        Ok(config)
    }
}
