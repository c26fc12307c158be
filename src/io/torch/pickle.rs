//! The stack machine of Python's pickles, in protocols 2 to 5, without the instructions that make objects of classes.

use std::collections::HashMap;
use std::io::Read;

use super::calls;
use super::value::{Heap, Id, MAX_VALUES, Value, malformed, too_many};
use crate::Result;
use crate::io::bytes::{MAX_HEADER_BYTES, check_limit};
use crate::io::corrupt;
use crate::io::fs::read_error;

pub(super) struct Pickle {
    pub heap: Heap,
    pub root: Id,
    /// How many bytes it took.
    pub len: u64,
}

impl Pickle {
    /// Reads one, and no byte past its end.
    pub fn read(stream: &mut dyn Read) -> Result<Self> {
        let (heap, memo) = (Heap::default(), HashMap::new());
        let mut machine = Machine { stream, len: 0, copied: 0, heap, stack: Vec::new(), marks: Vec::new(), memo };
        loop {
            match machine.array()? {
                [b'.'] => return Ok(Self { root: machine.pop()?, heap: machine.heap, len: machine.len }),
                [code] => machine.execute(code)?,
            }
            if machine.stack.len().max(machine.marks.len()).max(machine.memo.len()) > MAX_VALUES {
                return Err(too_many());
            }
        }
    }
}

struct Machine<'a> {
    stream: &'a mut dyn Read,
    len: u64,
    /// How many bytes and items calls have copied. A few instructions could repeat a large copy without end.
    copied: u64,
    heap: Heap,
    stack: Vec<Id>,
    /// Where the open groups start on the stack.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl Machine<'_> {
    /// The comments give the names that Python's `pickletools` has for the instructions.
    fn execute(&mut self, code: u8) -> Result<()> {
        match code {
            0x80 => self.number(1).map(drop), // PROTO
            0x95 => self.number(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            b'0' => self.pop().map(drop),
            b'1' => self.pop_group().map(drop),
            b'q' | b'r' | 0x94 => self.remember(code), // BINPUT, LONG_BINPUT, MEMOIZE
            b'h' | b'j' => self.recall(code),          // BINGET, LONG_BINGET
            b'a' => self.pop_last(1).and_then(|items| self.append(items, false)),
            b'e' | 0x90 => self.pop_group().and_then(|items| self.append(items, false)), // APPENDS, ADDITEMS
            b's' => self.pop_last(2).and_then(|items| self.append(items, true)),
            b'u' => self.pop_group().and_then(|items| self.append(items, true)),
            b'b' => {
                let (state, target) = (self.pop()?, self.top()?);
                self.charge(state)?;
                calls::build(&mut self.heap, target, state)
            }
            _ => {
                let value = self.value(code)?;
                self.stack.push(self.heap.add(value)?);
                Ok(())
            }
        }
    }

    /// The instructions that make a new value.
    fn value(&mut self, code: u8) -> Result<Value> {
        Ok(match code {
            b'N' => Value::Nothing,
            0x88 | 0x89 => Value::Bool(code == 0x88),
            b'K' => Value::Int(self.number(1)? as i64),
            b'M' => Value::Int(self.number(2)? as i64),
            b'J' => Value::Int(i32::from_le_bytes(self.array()?).into()),
            0x8a => integer(&self.counted(1)?),
            0x8b => integer(&self.counted(4)?),
            b'G' => Value::Float(f64::from_be_bytes(self.array()?)),
            // The first of each pair is Python 2's `str`.
            b'U' | 0x8c => text(self.counted(1)?),
            b'T' | b'X' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b'C' => Value::Bytes(self.counted(1)?.into()),
            b'B' => Value::Bytes(self.counted(4)?.into()),
            0x8e | 0x96 => Value::Bytes(self.counted(8)?.into()),
            b')' | b']' | 0x8f => Value::Sequence(Vec::new()),
            b't' | 0x91 => Value::Sequence(self.pop_group()?), // TUPLE, FROZENSET
            0x85..=0x87 => Value::Sequence(self.pop_last(usize::from(code - 0x84))?),
            b'}' => Value::Dict(Vec::new()),
            b'c' => calls::global(&self.line()?, &self.line()?)?,
            // STACK_GLOBAL
            0x93 => match [self.pop()?, self.pop()?].map(|id| &self.heap[id]) {
                [Value::Text(name), Value::Text(module)] => calls::global(module, name)?,
                _ => return Err(malformed("a name")),
            },
            // REDUCE
            b'R' => {
                let (arguments, callable) = (self.pop()?, self.pop()?);
                self.charge(arguments)?;
                calls::call(&self.heap, callable, arguments)?
            }
            // BINPERSID
            b'Q' => self.pop().and_then(|id| calls::storage(&self.heap, id))?,
            _ => {
                return Err(corrupt(format!(
                    "the pickle has an unknown instruction, {code:#04x}, at {}",
                    self.len - 1
                )));
            }
        })
    }

    fn remember(&mut self, code: u8) -> Result<()> {
        let key = if code == 0x94 { self.memo.len() as u64 } else { self.number(if code == b'q' { 1 } else { 4 })? };
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, code: u8) -> Result<()> {
        let key = self.number(if code == b'h' { 1 } else { 4 })?;
        self.stack.push(*self.memo.get(&key).ok_or_else(|| malformed("a remembered value"))?);
        Ok(())
    }

    fn append(&mut self, mut more: Vec<Id>, are_pairs: bool) -> Result<()> {
        let target = self.top()?;
        match &mut self.heap[target] {
            Value::Sequence(items) if !are_pairs => items.append(&mut more),
            Value::Dict(items) if are_pairs && more.len().is_multiple_of(2) => items.append(&mut more),
            _ => return Err(malformed("a list or a dictionary")),
        }
        Ok(())
    }

    /// Counts what a call with these arguments may copy.
    fn charge(&mut self, arguments: Id) -> Result<()> {
        let size = |id: &Id| match &self.heap[*id] {
            Value::Text(text) => text.len(),
            Value::Bytes(bytes) => bytes.len(),
            Value::Sequence(items) | Value::Dict(items) => items.len(),
            _ => 0,
        };
        let inner = self.heap.items(arguments).unwrap_or_default().iter().map(size);
        self.copied += inner.chain([size(&arguments)]).map(|size| size as u64).sum::<u64>();
        check_limit("what the pickle builds", self.copied, 8 * self.len)
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(|| malformed("a value"))
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(|| malformed("a value"))
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(|| malformed("a value"))?;
        Ok(self.stack.split_off(start))
    }

    fn pop_group(&mut self) -> Result<Vec<Id>> {
        let start = self.marks.pop().filter(|&start| start <= self.stack.len()).ok_or_else(|| malformed("a mark"))?;
        Ok(self.stack.split_off(start))
    }

    fn advance(&mut self, len: u64) -> Result<()> {
        self.len = self.len.saturating_add(len);
        check_limit("the pickle", self.len, MAX_HEADER_BYTES)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.advance(bytes.len() as u64)?;
        self.stream.read_exact(bytes).map_err(read_error)
    }

    /// An unsigned number of `width` bytes.
    fn number(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count. Memory grows with what is there, never with what the count claims.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let (len, mut bytes) = (self.number(width)?, Vec::new());
        self.advance(len)?;
        (&mut self.stream).take(len).read_to_end(&mut bytes).map_err(read_error)?;
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(corrupt("truncated: the pickle ends too soon")) }
    }

    fn line(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        loop {
            match self.array()? {
                [b'\n'] => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
                [byte] => bytes.push(byte),
            }
        }
    }
}

fn text(bytes: Vec<u8>) -> Value {
    String::from_utf8(bytes).map_or_else(|error| Value::Bytes(error.into_bytes().into()), |it| Value::Text(it.into()))
}

/// From little-endian two's complement.
fn integer(bytes: &[u8]) -> Value {
    let mut all = [if bytes.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 }; 16];
    let Some(low) = all.get_mut(..bytes.len()) else { return Value::HugeInt };
    low.copy_from_slice(bytes);
    i128::from_le_bytes(all).try_into().map_or(Value::HugeInt, Value::Int)
}
