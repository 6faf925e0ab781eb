//! The grammar of an event list. It knows no names, so it leaves open whether `a:b` is a tracepoint or has modifiers.
//!
//! ```text
//! list   = item ("," item)*
//! item   = [word] "{" event ("," event)* "}" [":" word] | event
//! event  = "mem:" number ["/" number] tail | word tail
//! tail   = (":" word)* ["/" [term ("," term)*] "/" [[":"] word]]
//! term   = word ["=" (word | "'" text "'")]
//! ```

use winnow::ascii::multispace0;
use winnow::combinator::{alt, cut_err, delimited, eof, opt, peek, preceded, repeat, separated, terminated};
use winnow::error::ContextError;
use winnow::stream::LocatingSlice;
use winnow::token::{one_of, take_till, take_while};
use winnow::{ModalResult, Parser};

use super::Mistake;

const LONGEST_LIST: usize = 1 << 16;
const LONGEST_WORD: usize = 255;

type Input<'a> = LocatingSlice<&'a str>;
type Parsed<T> = ModalResult<T, ContextError<&'static str>>;

/// A piece of the list, and the byte that it starts at.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Word<'a> {
    pub text: &'a str,
    pub at: usize,
}

/// A group, or a lone event.
#[derive(Debug, PartialEq)]
pub struct Item<'a> {
    pub events: Vec<Typed<'a>>,
    pub braces: bool,
    pub modifiers: Option<Word<'a>>,
}

/// One event as typed.
#[derive(Debug, PartialEq)]
pub struct Typed<'a> {
    pub head: Word<'a>,
    /// The address and length, if it is a breakpoint.
    pub watch: Option<(Word<'a>, Option<Word<'a>>)>,
    /// The words after each colon, up to the terms.
    pub parts: Vec<Word<'a>>,
    pub terms: Option<Vec<Term<'a>>>,
    /// The word after the terms.
    pub modifiers: Option<Word<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term<'a> {
    pub name: Word<'a>,
    pub value: Option<Word<'a>>,
}

impl Word<'_> {
    pub fn is(&self, name: &str) -> bool {
        self.text.eq_ignore_ascii_case(name)
    }

    pub fn mistake(&self, message: impl Into<String>) -> Mistake {
        Mistake::new(self.at, message)
    }

    pub fn number(&self) -> Result<u64, Mistake> {
        number(self.text)
            .ok_or_else(|| self.mistake(format!("`{}` is not a decimal or 0x number of at most 64 bits", self.text)))
    }
}

/// A decimal number, or a hexadecimal one after `0x`.
pub fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

pub fn parse(list: &str) -> Result<Vec<Item<'_>>, Mistake> {
    if list.len() > LONGEST_LIST {
        return Err(Mistake::new(0, format!("an event list may have at most {LONGEST_LIST} bytes")));
    }
    let end = (multispace0, cut_err(eof).context("a comma or the end of the list"));
    terminated(separated(1.., cut_err(item), sign(',')), end).parse(Input::new(list)).map_err(|error| {
        let expected = error.inner().context().next().unwrap_or(&"an event");
        Mistake::new(error.offset(), format!("bad event list: expected {expected}"))
    })
}

fn sign<'a>(sign: char) -> impl FnMut(&mut Input<'a>) -> Parsed<()> {
    move |input| (multispace0, sign, multispace0).void().parse_next(input)
}

fn word<'a>(input: &mut Input<'a>) -> Parsed<Word<'a>> {
    let letter = |c: char| c.is_ascii_alphanumeric() || "_-.*?[]!@".contains(c);
    let (text, span) = preceded(multispace0, take_while(1..=LONGEST_WORD, letter).with_span()).parse_next(input)?;
    Ok(Word { text, at: span.start })
}

fn needed<'a>(what: &'static str) -> impl FnMut(&mut Input<'a>) -> Parsed<Word<'a>> {
    move |input| cut_err(word).context(what).parse_next(input)
}

fn item<'a>(input: &mut Input<'a>) -> Parsed<Item<'a>> {
    if opt((opt(word), sign('{'))).parse_next(input)?.is_none() {
        return Ok(Item { events: vec![event(input)?], braces: false, modifiers: None });
    }
    let events = separated(1.., event, sign(',')).parse_next(input)?;
    cut_err(sign('}')).context("a comma or the `}` that ends the group").parse_next(input)?;
    let modifiers = opt(preceded(sign(':'), needed("modifiers"))).parse_next(input)?;
    Ok(Item { events, braces: true, modifiers })
}

fn event<'a>(input: &mut Input<'a>) -> Parsed<Typed<'a>> {
    let head = needed("an event").parse_next(input)?;
    let mut watch = None;
    if head.is("mem") && opt(sign(':')).parse_next(input)?.is_some() {
        let length = preceded((sign('/'), peek(one_of('0'..='9'))), word);
        watch = Some((needed("an address"), opt(length)).parse_next(input)?);
    }
    let parts = repeat(0.., preceded(sign(':'), needed("modifiers or a tracepoint's name"))).parse_next(input)?;
    let close = cut_err(sign('/')).context("a comma or the `/` that ends the terms");
    let terms: Option<Vec<_>> = opt(delimited(sign('/'), separated(0.., term, sign(',')), close)).parse_next(input)?;
    let modifiers = match terms {
        Some(_) => opt(alt((preceded(sign(':'), needed("modifiers")), word))).parse_next(input)?,
        None => None,
    };
    Ok(Typed { head, watch, parts, terms, modifiers })
}

fn term<'a>(input: &mut Input<'a>) -> Parsed<Term<'a>> {
    let text = take_till(1.., |c: char| c == '\'' || c.is_control()).with_span();
    let quoted = delimited('\'', text, cut_err('\'').context("a closing quote"));
    let value =
        alt((quoted.map(|(text, span): (_, std::ops::Range<_>)| Word { text, at: span.start }), needed("a value")));
    let (name, value) = (word, opt(preceded(sign('='), value))).parse_next(input)?;
    Ok(Term { name, value })
}
