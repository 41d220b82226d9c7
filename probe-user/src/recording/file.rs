//! The file's header, and a checked frame around each chunk.

use super::codec;
use crate::{
    model::{Chunk, Definitions, Run},
    output::units::time,
};
use anyhow::{Context, Result, bail, ensure};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use std::io::{BufRead, Read, Write};

const MAGIC: &[u8; 8] = b"JVMPROBE";
pub const VERSION: u32 = 1;
/// For one chunk, packed or not.
const MAX_BYTES: u64 = 128 << 20;
/// For the paths, frames, methods and threads of a whole recording.
const MAX_DEFINITIONS: usize = 1 << 26;

pub struct Writer<W> {
    out: W,
    has_header: bool,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self { out, has_header: false }
    }

    /// After a failure the file may end in part of a chunk, so nothing more may be appended.
    pub fn append(&mut self, chunk: &Chunk) -> Result<()> {
        let payload = codec::encode(chunk)?;
        ensure!(payload.len() as u64 <= MAX_BYTES, "a second's data exceeds 128 MB; lower --max-contexts");
        let mut packer = GzEncoder::new(Vec::new(), Compression::default());
        packer.write_all(&payload)?;
        self.frame(&packer.finish()?)
    }

    /// Marks the recording as whole.
    pub fn finish(&mut self) -> Result<()> {
        self.frame(&[])
    }

    fn frame(&mut self, body: &[u8]) -> Result<()> {
        if !std::mem::replace(&mut self.has_header, true) {
            self.out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        }
        let length = body.len() as u32;
        Ok(self.out.write_all(&[&length.to_le_bytes(), &(!length).to_le_bytes(), body].concat())?)
    }
}

enum Next {
    Chunk(Box<Chunk>),
    End,
    CutShort,
}

pub struct Reader<R>(R);

impl<R: BufRead> Reader<R> {
    pub fn open(input: R) -> Result<Self> {
        let mut reader = Self(input);
        let header = reader.bytes(12)?;
        ensure!(!header.is_empty(), "it is empty; the run that wrote it ended within its first second");
        let Some(Ok(version)) = header.strip_prefix(MAGIC).map(<[u8; 4]>::try_from) else {
            bail!("it is not a jvmprobe recording; make one with -o FILE.jvmprobe");
        };
        match u32::from_le_bytes(version) {
            1..=VERSION => Ok(reader),
            0 => bail!("its header is corrupt"),
            newer => bail!(
                "it has format version {newer}, and this jvmprobe reads up to {VERSION}; use a newer jvmprobe"
            ),
        }
    }

    /// Damage beyond `needed_ns` is no error.
    pub fn read(mut self, needed_ns: Option<u64>, each: &mut dyn FnMut(Chunk)) -> Result<()> {
        let (mut run, mut reached_ns, mut defined) = (None::<Run>, 0, 0);
        let cause = loop {
            match self.next() {
                Ok(Next::Chunk(chunk)) => {
                    let Definitions { methods, threads, nodes, frames, .. } = &chunk.definitions;
                    defined += methods.len() + threads.len() + nodes.len() + frames.len();
                    ensure!(
                        defined <= MAX_DEFINITIONS,
                        "it defines more than {MAX_DEFINITIONS} paths and names"
                    );
                    run = chunk.definitions.run.clone().or(run);
                    reached_ns = chunk.figures.end_ns.max(reached_ns);
                    each(*chunk);
                }
                Ok(Next::End) if run.is_some() => return Ok(()),
                Ok(Next::End | Next::CutShort) => {
                    break "jvmprobe was killed, ran out of disk, or is still writing";
                }
                Err(_) if needed_ns.is_some_and(|needed_ns| needed_ns <= reached_ns) => {
                    break "the rest is corrupt";
                }
                Err(error) if reached_ns == 0 => bail!("it is corrupt ({error:#})"),
                Err(error) => bail!(
                    "it is corrupt after {} ({error:#}); `jvmprobe report --to {}ms` reads the part before",
                    time(reached_ns as f64),
                    reached_ns / 1_000_000
                ),
            }
        };
        let mut run = run.context("it ends before its first whole chunk, so there is nothing to report")?;
        run.notes.push(format!("The recording is cut short after {}: {cause}.", time(reached_ns as f64)));
        each(Chunk {
            definitions: Definitions { run: Some(run), ..Definitions::default() },
            ..Chunk::default()
        });
        Ok(())
    }

    fn next(&mut self) -> Result<Next> {
        let head = self.bytes(8)?;
        let (&[length, check], _) = head.as_chunks::<4>() else { return Ok(Next::CutShort) };
        let (length, check) = (u32::from_le_bytes(length), u32::from_le_bytes(check));
        // After a power cut, some file systems give zeros for what was not yet written.
        if (length, check) == (0, 0) && (&mut self.0).bytes().all(|byte| matches!(byte, Ok(0))) {
            return Ok(Next::CutShort);
        }
        ensure!(length == !check && u64::from(length) <= MAX_BYTES, "a chunk has a bad length");
        if length == 0 {
            ensure!(self.0.fill_buf()?.is_empty(), "something follows its end");
            return Ok(Next::End);
        }
        let packed = self.bytes(length.into())?;
        if packed.len() < length as usize {
            return Ok(Next::CutShort);
        }
        let mut payload = Vec::new();
        GzDecoder::new(&packed[..]).take(MAX_BYTES + 1).read_to_end(&mut payload)?;
        ensure!(payload.len() as u64 <= MAX_BYTES, "a chunk exceeds 128 MB");
        Ok(Next::Chunk(codec::decode(&payload)?.into()))
    }

    /// Fewer at the end of the file.
    fn bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        (&mut self.0).take(count).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
