//! Appending events to a run's folder.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use prost::Message;

use super::summary::{Content, Event, Histogram, Image, SessionLog, Summary, Value};
use crate::io::bytes::masked_crc;
use crate::io::fs::{Location, WritableFile, sync};
use crate::platform::{process_id, unix_time};
use crate::{Result, Tensor};

/// Logs scalars, histograms and images to a folder that `tensorboard --logdir` shows as one run.
///
/// Each event is handed to the file system at once. A `/` in a tag groups charts.
///
/// ```
/// use gradtape::Tensor;
/// use gradtape::io::EventWriter;
///
/// let mut log = EventWriter::create("mem://runs/first")?;
/// log.scalar("train/loss", 0.25, 100)?;
/// log.histogram("weights", &Tensor::new([0.1, -0.4, 0.3]), 100)?;
/// # Ok::<(), gradtape::Error>(())
/// ```
pub struct EventWriter {
    folder: Location,
    /// Readers stop at a torn record, so after a failed write there is none, and the next event starts a new file.
    file: Option<Box<dyn WritableFile>>,
}

impl EventWriter {
    /// Starts an event file in `folder`, which is created if need be. Earlier ones stay, so a resumed run continues.
    ///
    /// # Errors
    /// Those of the file system.
    pub fn create(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = Location::new(folder.as_ref())?;
        Ok(Self { file: Some(start_file(&folder)?), folder })
    }

    /// Says that the run goes on from a checkpoint, and that `step` is the next to be logged. TensorBoard then drops what
    /// was logged earlier for that step and later ones.
    ///
    /// # Errors
    /// Those of the file system.
    pub fn resume_at(&mut self, step: u64) -> Result<()> {
        // TensorBoard takes the first such mark in a folder for the start of the run, and only acts on later ones.
        (0..2).try_for_each(|_| self.write(Event { step, session_log: Some(SessionLog::START), ..Event::default() }))
    }

    /// Logs a number, which TensorBoard keeps as an f32.
    ///
    /// # Errors
    /// Those of the file system.
    pub fn scalar(&mut self, tag: &str, value: f64, step: u64) -> Result<()> {
        self.log(tag, Ok(Content::Scalar(value as f32)), step)
    }

    /// Logs how the elements are spread over 30 equal buckets between the least and the greatest.
    ///
    /// # Errors
    /// If an element is NaN or infinite, and those of the file system.
    pub fn histogram(&mut self, tag: &str, values: &Tensor, step: u64) -> Result<()> {
        self.log(tag, Histogram::of(values).map(Content::Histogram), step)
    }

    /// Logs an image: `[height, width]`, or `[channels, height, width]` in grey, RGB or RGBA.
    ///
    /// Floats run from 0 to 1 and integers from 0 to 255. What lies outside is clamped, and NaN is 0.
    ///
    /// # Errors
    /// For any other shape, and those of the file system.
    pub fn image(&mut self, tag: &str, image: &Tensor, step: u64) -> Result<()> {
        self.log(tag, Image::of(image).map(Content::Image), step)
    }

    /// Returns once the events so far would survive a crash of the machine.
    ///
    /// # Errors
    /// Those of the file system.
    pub fn sync(&mut self) -> Result<()> {
        self.file.as_mut().map_or(Ok(()), |file| sync(&mut **file)).map_err(|error| self.folder.blame(error))
    }

    fn log(&mut self, tag: &str, content: Result<Content>, step: u64) -> Result<()> {
        let content = content.map_err(|error| error.context(format_args!("logging {tag:?}")))?;
        let summary = Summary { values: vec![Value { tag: tag.to_owned(), content: Some(content) }] };
        self.write(Event { step, summary: Some(summary), ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let event = Event { wall_time: unix_time().as_secs_f64(), ..event };
        let mut file = self.file.take().map_or_else(|| start_file(&self.folder), Ok)?;
        append(&mut *file, &event).map_err(|error| self.folder.blame(error))?;
        self.file = Some(file);
        Ok(())
    }
}

impl std::fmt::Debug for EventWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "EventWriter({})", self.folder)
    }
}

fn start_file(folder: &Location) -> Result<Box<dyn WritableFile>> {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    // TensorBoard reads a run's files in the order of their names.
    let (time, process, count) = (unix_time(), process_id(), STARTED.fetch_add(1, Ordering::Relaxed));
    let name = format!("events.out.tfevents.{:010}.{:09}.{process}.{count:06}", time.as_secs(), time.subsec_nanos());
    let mut file = folder.child(&name).create()?;
    let version =
        Event { wall_time: time.as_secs_f64(), file_version: Some("brain.Event:2".into()), ..Event::default() };
    append(&mut *file, &version).map_err(|error| folder.blame(error))?;
    Ok(file)
}

/// A record is a length and then the data, each followed by its checksum.
fn append(file: &mut dyn WritableFile, event: &Event) -> std::io::Result<()> {
    let data = event.encode_to_vec();
    let len = (data.len() as u64).to_le_bytes();
    file.write_all(&[&len[..], &masked_crc(&len).to_le_bytes(), &data, &masked_crc(&data).to_le_bytes()].concat())?;
    file.flush()
}
