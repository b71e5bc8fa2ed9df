//! Runs the library's real scripts in Lua 5.1, with Redis's conversions of values.
//!
//! Scripts keep no state, so one interpreter on each thread serves every node of every run, and
//! each script is compiled once.

use std::cell::RefCell;
use std::rc::Rc;

use mlua::{Function, Lua, LuaString, MultiValue, Table, Value};
use rustc_hash::FxHashMap;

use super::commands::Store;
use super::resp::Reply;

/// A script's SHA-1, in hexadecimal.
pub(super) type Digest = [u8; 40];

thread_local! {
    static INTERPRETER: Interpreter = Interpreter::new().expect("the Lua interpreter starts");
}

/// Compiles a script unless this thread already has.
pub(super) fn compile(source: &[u8]) -> mlua::Result<Digest> {
    INTERPRETER.with(|interpreter| interpreter.compile(source))
}

/// Runs a script against `store`. Another thread may have been the one to compile it.
pub(super) fn run(
    (digest, source): (&Digest, &[u8]),
    keys: &[&[u8]],
    arguments: &[&[u8]],
    store: &mut Store,
) -> Reply {
    INTERPRETER.with(|interpreter| {
        std::mem::swap(store, &mut interpreter.store.borrow_mut());
        let reply = interpreter.run((digest, source), keys, arguments);
        std::mem::swap(store, &mut interpreter.store.borrow_mut());
        // Errors of commands come back as replies. Short of rubbish, anything else is a bug in the
        // script, which the client would only take for a faulty node.
        reply.unwrap_or_else(|error| match store.keys.has_rubbish || store.lenient {
            true => Reply::error(format!("ERR the script failed: {error}")),
            false => panic!("a script failed: {error}"),
        })
    })
}

struct Interpreter {
    lua: Lua,
    /// The data of the node whose script is running.
    store: Rc<RefCell<Store>>,
    enter: Function,
    digests: RefCell<FxHashMap<Vec<u8>, Digest>>,
    compiled: RefCell<FxHashMap<Digest, Function>>,
}

impl Interpreter {
    fn new() -> mlua::Result<Self> {
        let lua = Lua::new();
        let store = Rc::new(RefCell::new(Store::default()));
        let shared = store.clone();
        let command = lua.create_function(move |lua, values: MultiValue| {
            let (mut bytes, mut ends) = (Vec::with_capacity(256), Vec::with_capacity(values.len()));
            for value in &values {
                append_argument(value, &mut bytes)?;
                ends.push(bytes.len());
            }
            let mut start = 0;
            let words = ends.iter().map(|&end| &bytes[std::mem::replace(&mut start, end)..end]);
            let reply = shared.borrow_mut().run(&words.collect::<Vec<_>>());
            let failed = matches!(reply, Reply::Error(_));
            Ok((to_lua(lua, reply)?, failed))
        })?;
        let enter = lua.load(include_str!("sandbox.lua")).call(command)?;
        Ok(Self { lua, store, enter, digests: RefCell::default(), compiled: RefCell::default() })
    }

    fn compile(&self, source: &[u8]) -> mlua::Result<Digest> {
        if let Some(digest) = self.digests.borrow().get(source) {
            return Ok(*digest);
        }
        let text = str::from_utf8(source).map_err(mlua::Error::external)?;
        let script = redis::Script::new(text);
        let digest = script.get_hash().as_bytes().try_into().expect("a SHA-1 has 40 digits");
        let function = self.lua.load(text).set_name("script").into_function()?;
        self.compiled.borrow_mut().insert(digest, function);
        self.digests.borrow_mut().insert(source.to_vec(), digest);
        Ok(digest)
    }

    fn run(
        &self,
        (digest, source): (&Digest, &[u8]),
        keys: &[&[u8]],
        arguments: &[&[u8]],
    ) -> mlua::Result<Reply> {
        if !self.compiled.borrow().contains_key(digest) {
            self.compile(source)?;
        }
        let script = &self.compiled.borrow()[digest];
        let words = keys.iter().chain(arguments).map(|word| LuaString::wrap(*word));
        let words: mlua::Variadic<_> = words.collect();
        from_lua(self.enter.call((script, keys.len(), words))?)
    }
}

fn append_argument(value: &Value, bytes: &mut Vec<u8>) -> mlua::Result<()> {
    match value {
        Value::String(text) => bytes.extend_from_slice(&text.as_bytes()),
        Value::Integer(number) => bytes.extend(itoa::Buffer::new().format(*number).bytes()),
        Value::Number(number) => bytes.extend(number.to_string().bytes()),
        _ => {
            return Err(mlua::Error::runtime("command arguments must be strings or numbers"));
        }
    }
    Ok(())
}

/// Scripts see RESP2: null is `false`, a score is a string, and scored members are not paired.
fn to_lua(lua: &Lua, reply: Reply) -> mlua::Result<Value> {
    Ok(match reply {
        Reply::Null => Value::Boolean(false),
        Reply::Integer(number) => Value::Number(number as f64),
        Reply::Double(number) => Value::String(lua.create_string(number.to_string())?),
        Reply::Bulk(bytes) => Value::String(lua.create_string(bytes)?),
        Reply::Status(text) => Value::Table(lua.create_table_from([("ok", text)])?),
        Reply::Error(text) => Value::Table(lua.create_table_from([("err", text)])?),
        Reply::Array(items) => {
            let mut values = Vec::with_capacity(items.len());
            for item in items {
                match item {
                    Reply::Array(pair) if matches!(pair[..], [_, Reply::Double(_)]) => {
                        for half in pair {
                            values.push(to_lua(lua, half)?);
                        }
                    }
                    item => values.push(to_lua(lua, item)?),
                }
            }
            Value::Table(lua.create_sequence_from(values)?)
        }
        Reply::Map(_) | Reply::Push(_) | Reply::Several(_) => {
            unreachable!("no command on data answers so")
        }
    })
}

fn from_lua(value: Value) -> mlua::Result<Reply> {
    Ok(match value {
        Value::Boolean(true) => Reply::Integer(1),
        Value::Integer(number) => Reply::Integer(number),
        Value::Number(number) => Reply::Integer(number as i64),
        Value::String(text) => Reply::bulk(&text.as_bytes()[..]),
        Value::Table(table) => from_table(&table)?,
        _ => Reply::Null,
    })
}

fn from_table(table: &Table) -> mlua::Result<Reply> {
    let items = table.sequence_values().map(|item| from_lua(item?));
    let items: Vec<_> = items.collect::<mlua::Result<_>>()?;
    if items.is_empty() {
        if let Some(text) = table.raw_get("err")? {
            return Ok(Reply::Error(text));
        }
        if let Some(text) = table.raw_get("ok")? {
            return Ok(Reply::Status(text));
        }
    }
    Ok(Reply::Array(items))
}
