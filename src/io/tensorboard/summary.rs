//! Scalars, histograms and images as the protocol buffers that TensorBoard reads, under its field numbers.

use prost::{Message, Oneof};

use crate::error::{ensure, error};
use crate::{DType, Result, Tensor};

/// As many as TensorBoard draws.
const BUCKETS: usize = 30;

#[derive(Message)]
pub(super) struct Event {
    #[prost(double, tag = "1")]
    pub wall_time: f64,
    #[prost(uint64, tag = "2")]
    pub step: u64,
    #[prost(string, optional, tag = "3")]
    pub file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    pub summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    pub session_log: Option<SessionLog>,
}

#[derive(Message)]
pub(super) struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

impl SessionLog {
    pub const START: Self = Self { status: 1 };
}

#[derive(Message)]
pub(super) struct Summary {
    #[prost(message, repeated, tag = "1")]
    pub values: Vec<Value>,
}

#[derive(Message)]
pub(super) struct Value {
    #[prost(string, tag = "1")]
    pub tag: String,
    #[prost(oneof = "Content", tags = "2, 4, 5")]
    pub content: Option<Content>,
}

#[derive(Oneof)]
pub(super) enum Content {
    #[prost(float, tag = "2")]
    Scalar(f32),
    #[prost(message, tag = "4")]
    Image(Image),
    #[prost(message, tag = "5")]
    Histogram(Histogram),
}

#[derive(Message)]
pub(super) struct Image {
    #[prost(uint32, tag = "1")]
    height: u32,
    #[prost(uint32, tag = "2")]
    width: u32,
    #[prost(uint32, tag = "3")]
    channels: u32,
    #[prost(bytes, tag = "4")]
    png: Vec<u8>,
}

#[derive(Message)]
pub(super) struct Histogram {
    #[prost(double, tag = "1")]
    min: f64,
    #[prost(double, tag = "2")]
    max: f64,
    #[prost(double, tag = "3")]
    count: f64,
    #[prost(double, tag = "4")]
    sum: f64,
    #[prost(double, tag = "5")]
    sum_of_squares: f64,
    #[prost(double, repeated, tag = "6")]
    right_edges: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    counts: Vec<f64>,
}

impl Histogram {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let tensor = tensor.fetched()?.converted(DType::F64)?;
        let values = tensor.values::<f64>();
        let non_finite = values.iter().filter(|value| !value.is_finite()).count();
        ensure!(non_finite == 0, "{non_finite} of the {} values are NaN or infinite", values.len());
        let Some(&first) = values.first() else { return Ok(Self::default()) };
        let (min, max) = values.iter().fold((first, first), |(min, max), &value| (value.min(min), value.max(max)));

        let buckets = if min == max { 1 } else { BUCKETS };
        // Divided first, because `max - min` can overflow.
        let width = max / buckets as f64 - min / buckets as f64;
        let inner_edges = (1..buckets).map(|index| width.mul_add(index as f64, min).min(max));
        let right_edges: Vec<_> = inner_edges.chain([max]).collect();
        let mut counts = vec![0.0; buckets];
        for value in values {
            counts[right_edges[..buckets - 1].partition_point(|edge| edge <= value)] += 1.0;
        }
        let (sum, sum_of_squares) = (values.iter().sum(), values.iter().map(|value| value * value).sum());
        Ok(Self { min, max, count: values.len() as f64, sum, sum_of_squares, right_edges, counts })
    }
}

impl Image {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let (color, height, width) = match *tensor.shape() {
            [height, width] | [1, height, width] => (png::ColorType::Grayscale, height, width),
            [3, height, width] => (png::ColorType::Rgb, height, width),
            [4, height, width] => (png::ColorType::Rgba, height, width),
            _ => {
                let expected = "[height, width], or [channels, height, width] with 1, 3 or 4 channels";
                return Err(error!(InvalidArgument, "an image is {expected}, but this is {}", tensor.spec()));
            }
        };
        let [Ok(height @ 1..), Ok(width @ 1..)] = [height, width].map(u32::try_from) else {
            return Err(error!(InvalidArgument, "no image has the shape {:?}", tensor.shape()));
        };
        let channels_last: &[usize] = if tensor.rank() == 3 { &[1, 2, 0] } else { &[0, 1] };
        let samples = tensor.fetched()?.permuted(channels_last).converted(DType::F32)?;
        let scale = if tensor.dtype().is_integer() { 1.0 } else { 255.0 };
        let pixels: Vec<u8> = samples.values::<f32>().iter().map(|sample| (sample * scale).round() as u8).collect();

        let mut png = Vec::new();
        let mut encoder = png::Encoder::new(&mut png, width, height);
        encoder.set_color(color);
        let encoded = encoder.write_header().and_then(|mut writer| writer.write_image_data(&pixels));
        encoded.map_err(std::io::Error::from)?;
        Ok(Self { height, width, channels: color.samples() as u32, png })
    }
}
