//! The qualified name in a D symbol, by the mangling of D's ABI. Types are read only to get past them.

use std::cell::Cell;

const DEEPEST: usize = 64;
const MOST_PARTS: u32 = 4096;

struct Parser<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    /// Parts that may still be read. Looking ahead could otherwise take exponential time.
    fuel: &'a Cell<u32>,
}

/// Such as `app.Cart.total`. A template's arguments are left out.
pub fn demangle(text: &str) -> Option<String> {
    if text == "_Dmain" {
        return Some("D main".to_owned());
    }
    let mut parser = Parser {
        text,
        at: 0,
        depth: 0,
        fuel: &Cell::new(MOST_PARTS),
    };
    parser.eat("_D").then_some(())?;
    let mut names = Vec::new();
    // What was read before a part that is not understood is still the right scope.
    let is_whole = parser.qualified_name(&mut names).is_some();
    names.dedup();
    (!names.is_empty()).then(|| names.join(".") + if is_whole { "" } else { "..." })
}

impl<'a> Parser<'a> {
    fn peek(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    fn next(&mut self) -> Option<u8> {
        self.peek().inspect(|_| self.at += 1)
    }

    fn eat(&mut self, start: &str) -> bool {
        let is_there = self
            .text
            .get(self.at..)
            .is_some_and(|rest| rest.starts_with(start));
        self.at += if is_there { start.len() } else { 0 };
        is_there
    }

    fn number(&mut self) -> Option<usize> {
        let start = self.at;
        while self.peek().is_some_and(|it| it.is_ascii_digit()) {
            self.at += 1;
        }
        self.text.get(start..self.at)?.parse().ok()
    }

    fn identifier(&mut self) -> Option<&'a str> {
        let end = self.number()?.checked_add(self.at)?;
        self.text.get(std::mem::replace(&mut self.at, end)..end)
    }

    /// `Q` and a distance in base 26, whose last digit is in lower case.
    fn back_reference(&mut self) -> Option<Parser<'a>> {
        let (from, mut distance) = (self.at, 0usize);
        self.eat("Q").then_some(())?;
        loop {
            let digit = self.next().filter(u8::is_ascii_alphabetic)?;
            distance = distance
                .checked_mul(26)?
                .checked_add(usize::from(digit & 0x1f) - 1)?;
            if digit.is_ascii_lowercase() {
                return from.checked_sub(distance).map(|at| Parser { at, ..*self });
            }
        }
    }

    fn is_at_name(&self) -> bool {
        let mut ahead = Parser { ..*self };
        let first = match ahead.peek() {
            Some(b'Q') => ahead.back_reference().and_then(|it| it.peek()),
            first => first,
        };
        first.is_some_and(|it| it.is_ascii_digit()) || ahead.eat("__T") || ahead.eat("__U")
    }

    fn name(&mut self) -> Option<&'a str> {
        match self.peek()? {
            b'Q' => self.back_reference()?.identifier(),
            _ => self.identifier(),
        }
    }

    fn qualified_name(&mut self, names: &mut Vec<&'a str>) -> Option<()> {
        self.nested(|parser| {
            while parser.is_at_name() {
                let is_template = parser.eat("__T") || parser.eat("__U");
                names.extend(Some(parser.name()?).filter(|name| !name.is_empty()));
                while is_template && !parser.eat("Z") {
                    parser.template_argument()?;
                }
                // A function that has others inside it is followed by its parameters.
                let mut ahead = Parser { ..*parser };
                if matches!(ahead.peek(), Some(b'M' | b'F' | b'U' | b'W' | b'R'))
                    && ahead.parameters().is_some()
                    && ahead.is_at_name()
                {
                    *parser = ahead;
                }
            }
            Some(())
        })
    }

    fn template_argument(&mut self) -> Option<()> {
        self.eat("H");
        match self.next()? {
            b'T' => self.skip_type(),
            b'S' if self.eat("_D") => self
                .qualified_name(&mut Vec::new())
                .and_then(|()| self.skip_type()),
            b'S' => self.qualified_name(&mut Vec::new()),
            b'X' => self.identifier().map(drop),
            b'V' => match self.skip_type().and_then(|()| self.next())? {
                b'n' => Some(()),
                b'i' | b'N' => self.number().map(drop),
                b'a' | b'w' | b'd' => {
                    self.at = self.number()?.checked_mul(2)?.checked_add(self.at + 1)?;
                    Some(())
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// A function's type, up to its result.
    fn parameters(&mut self) -> Option<()> {
        while ["M", "x", "y", "O", "Ng"].iter().any(|it| self.eat(it)) {}
        self.next().filter(|it| b"FUWR".contains(it))?;
        let marks = [
            "Na", "Nb", "Nc", "Nd", "Ne", "Nf", "Ni", "Nj", "Nk", "Nl", "Nm", "M", "I", "J", "K",
            "L",
        ];
        loop {
            while marks.iter().any(|it| self.eat(it)) {}
            if ["X", "Y", "Z"].iter().any(|it| self.eat(it)) {
                return Some(());
            }
            self.skip_type()?;
        }
    }

    fn skip_type(&mut self) -> Option<()> {
        self.nested(|parser| match parser.peek()? {
            b'Q' => parser.back_reference().map(drop),
            b'F' | b'U' | b'W' | b'R' => parser.parameters().and_then(|()| parser.skip_type()),
            _ => match parser.next()? {
                b'N' if parser.next()? == b'n' => Some(()),
                b'A' | b'P' | b'D' | b'N' | b'O' | b'x' | b'y' => parser.skip_type(),
                b'G' => parser.number().and_then(|_| parser.skip_type()),
                b'H' => parser.skip_type().and_then(|()| parser.skip_type()),
                b'C' | b'S' | b'E' | b'T' => parser.qualified_name(&mut Vec::new()),
                b'z' => parser.next().map(drop),
                basic => basic.is_ascii_lowercase().then_some(()),
            },
        })
    }

    fn nested(&mut self, read: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        self.fuel.set(self.fuel.get().checked_sub(1)?);
        self.depth += 1;
        let result = (self.depth <= DEEPEST).then(|| read(self))?;
        self.depth -= 1;
        result
    }
}
