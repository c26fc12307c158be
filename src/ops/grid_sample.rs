//! Reading images between their pixels.

use super::{Operand, or_refuse, same_float};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor};

/// The options of [`Tensor::grid_sample`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct GridOptions {
    border: bool,
    align_corners: bool,
}

impl GridOptions {
    /// Zeros surround the image, and -1 and 1 are its outer edges.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a place outside the image reads the nearest one on its border, and not zeros.
    pub fn border(self, border: bool) -> Self {
        Self { border, ..self }
    }

    /// Whether -1 and 1 are the centres of the outermost pixels.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// The two pixels around each coordinate, along an axis of this size.
    #[track_caller]
    fn taps(self, coordinates: &Tensor, size: usize) -> [Tap; 2] {
        let count = coordinates.count_of(&[size], coordinates.dtype());
        let last = &count - 1.0;
        let place = (coordinates + 1.0) * 0.5;
        let place = if self.align_corners { place * &last } else { place * &count - 0.5 };
        // Far outside all is zero, and stays so at an infinite place.
        let place = if self.border { place.clamp(0.0, &last) } else { place.clamp(-2.0, count + 1.0) };
        let low = place.stop_gradient().floor();
        let (share, low) = (place - &low, low.cast(DType::I64));
        [(low.clone(), 1.0 - &share), (low + 1, share)].map(|(at, weight)| {
            let pixel = at.clamp(0, coordinates.count_of(&[size], DType::I64) - 1);
            Tap { is_inside: pixel.eq(at), pixel, weight }
        })
    }
}

struct Tap {
    /// The nearest within the image.
    pixel: Tensor,
    is_inside: Tensor,
    weight: Tensor,
}

impl Tensor {
    /// Reads images `[batch, channels, height, width]` by bilinear interpolation, to give
    /// `[batch, channels, rows, columns]`. `grid` is `[batch, rows, columns, 2]`: for each result, its place across and
    /// then down the image, from -1 to 1. Both inputs have derivatives.
    ///
    /// ```
    /// # use gradtape::{GridOptions, prelude::*};
    /// let (image, middle) = (Tensor::new([[[[1.0, 2.0], [3.0, 6.0]]]]), Tensor::new([[[[0.0, 0.0]]]]));
    /// assert_eq!(image.grid_sample(middle, GridOptions::new()).item::<f64>(), 3.0);
    /// ```
    ///
    /// # Panics
    /// If the shapes or dtypes do not fit, or the images have no pixels.
    #[track_caller]
    pub fn grid_sample(&self, grid: impl Operand, options: GridOptions) -> Tensor {
        sample(self, &grid.into_input(self.dtype()), options)
    }
}

#[track_caller]
fn sample(images: &Tensor, grid: &Tensor, options: GridOptions) -> Tensor {
    or_refuse("GridSample", &[images, grid], check(images, grid));
    let ([batch, channels, height, width], coordinates) = (images.dims(), grid.widened().unstack(3));
    let pixels = images.widened().permute([0, 2, 3, 1]).reshape([batch * height * width, channels]);
    let first_rows = images.positions(batch).reshape([batch, 1, 1]) * images.count_of(&[height], DType::I64);
    let (columns, mut terms) = (options.taps(&coordinates[0], width), Vec::new());
    for row in options.taps(&coordinates[1], height) {
        let start = (&first_rows + row.pixel) * images.count_of(&[width], DType::I64);
        for column in &columns {
            let is_inside = row.is_inside.logical_and(&column.is_inside).unsqueeze(-1);
            let values = is_inside.select(pixels.take(&start + &column.pixel, 0), 0.0);
            terms.push(values * (&row.weight * &column.weight).unsqueeze(-1));
        }
    }
    terms.into_iter().sum::<Tensor>().permute([0, 3, 1, 2]).into_dtype(images.dtype())
}

fn check(images: &Tensor, grid: &Tensor) -> Result<()> {
    same_float(&[images.spec(), grid.spec()])?;
    ensure!(
        images.rank() == 4 && !images.shape()[2..].contains(&0),
        "the images must be [batch, channels, height, width], with pixels"
    );
    let batch = images.shape()[0];
    ensure!(matches!(*grid.shape(), [size, _, _, 2] if size == batch), "the grid must be [{batch}, rows, columns, 2]");
    Ok(())
}
