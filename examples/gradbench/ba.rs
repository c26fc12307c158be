//! Bundle adjustment: a sparse Jacobian, with one small dense block for each observation.

use std::array::from_fn;

use gradtape::scalar::{Real, derivative, jacobian};
use serde_json::{Value, json};

use crate::protocol::{Answer, Result, field, timed, unknown};

/// A rotation, a centre, a focal length, a principal point and two coefficients of distortion.
const CAMERA: usize = 11;
/// What an observation depends on: a camera, a point and a weight.
const BLOCK: usize = CAMERA + 3 + 1;

struct Scene {
    cameras: Vec<[f64; CAMERA]>,
    points: Vec<[f64; 3]>,
    observations: Vec<Observation>,
}

struct Observation {
    camera: usize,
    point: usize,
    weight: f64,
    feature: [f64; 2],
}

/// A matrix in compressed rows.
struct Sparse {
    row_starts: Vec<u32>,
    columns: Vec<u32>,
    values: Vec<f64>,
}

fn dot<T: Real>(a: [T; 3], b: [T; 3]) -> T {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

fn cross<T: Real>(a: [T; 3], b: [T; 3]) -> [T; 3] {
    [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]
}

/// Rodrigues' formula. The rotation's length is its angle.
fn rotate<T: Real>(rotation: [T; 3], point: [T; 3]) -> [T; 3] {
    let angle = dot(rotation, rotation).sqrt();
    if angle.is_zero() {
        let turn = cross(rotation, point);
        return from_fn(|i| point[i] + turn[i]);
    }
    let (axis, (sin, cos)) = (rotation.map(|it| it / angle), angle.sin_cos());
    let (turn, along) = (cross(axis, point), dot(axis, point) * (T::one() - cos));
    from_fn(|i| point[i] * cos + turn[i] * sin + axis[i] * along)
}

fn reprojection_error<T: Real>(block: &[T], feature: [f64; 2]) -> [T; 2] {
    let (camera, point, weight) = (&block[..CAMERA], &block[CAMERA..], block[BLOCK - 1]);
    let [x, y, z] = rotate(from_fn(|i| camera[i]), from_fn(|i| point[i] - camera[3 + i]));
    let flat = [x / z, y / z];
    let radius_squared = flat[0].square() + flat[1].square();
    let scale = ((camera[10] * radius_squared + camera[9]) * radius_squared + 1.0) * camera[6];
    from_fn(|i| weight * (flat[i] * scale + camera[7 + i] - feature[i]))
}

fn weight_error<T: Real>(weight: T) -> T {
    T::one() - weight.square()
}

impl Scene {
    fn block(&self, seen: &Observation) -> [f64; BLOCK] {
        let mut block = [seen.weight; BLOCK];
        block[..CAMERA].copy_from_slice(&self.cameras[seen.camera]);
        block[CAMERA..BLOCK - 1].copy_from_slice(&self.points[seen.point]);
        block
    }

    fn errors(&self) -> (Vec<[f64; 2]>, Vec<f64>) {
        let errors = |seen| (reprojection_error(&self.block(seen), seen.feature), weight_error(seen.weight));
        self.observations.iter().map(errors).unzip()
    }

    fn jacobian(&self) -> Sparse {
        let (count, first_point) = (self.observations.len(), CAMERA * self.cameras.len());
        let first_weight = first_point + 3 * self.points.len();
        let mut matrix = Sparse::with_capacity(3 * count, (2 * BLOCK + 1) * count);
        for (index, seen) in self.observations.iter().enumerate() {
            let columns: [usize; BLOCK] = from_fn(|i| match i {
                ..CAMERA => CAMERA * seen.camera + i,
                _ if i < BLOCK - 1 => first_point + 3 * seen.point + i - CAMERA,
                _ => first_weight + index,
            });
            let block = jacobian(&self.block(seen), |block| reprojection_error(block, seen.feature));
            for row in block.as_slice().expect("it is in rows").chunks(BLOCK) {
                matrix.push_row(&columns, row);
            }
        }
        for (index, seen) in self.observations.iter().enumerate() {
            matrix.push_row(&[first_weight + index], &[derivative(seen.weight, weight_error)]);
        }
        matrix
    }
}

impl Sparse {
    fn with_capacity(rows: usize, entries: usize) -> Self {
        let mut row_starts = Vec::with_capacity(rows + 1);
        row_starts.push(0);
        Self { row_starts, columns: Vec::with_capacity(entries), values: Vec::with_capacity(entries) }
    }

    fn push_row(&mut self, columns: &[usize], values: &[f64]) {
        self.columns.extend(columns.iter().map(|&column| column as u32));
        self.values.extend(values);
        self.row_starts.push(self.values.len() as u32);
    }
}

/// The input repeats itself, so only the first 30 numbers of a list and its last are sent.
fn excerpt<T: Copy + Into<Value>>(list: &[T]) -> Value {
    list.iter().take(2 * BLOCK).chain(list.last()).copied().collect()
}

pub fn evaluate(function: &str, input: &Value) -> Result<Answer> {
    let [cameras, points, count]: [usize; 3] = [field!(input, "n"), field!(input, "m"), field!(input, "p")];
    let (weight, feature) = (field!(input, "w"), field!(input, "feat"));
    let observation = |index| Observation { camera: index % cameras, point: index % points, weight, feature };
    let scene = Scene {
        cameras: vec![field!(input, "cam"); cameras],
        points: vec![field!(input, "x"); points],
        observations: (0..count).map(observation).collect(),
    };
    let errors = |(reprojection, weight): (Vec<[f64; 2]>, Vec<f64>)| {
        Ok(json!({
            "reproj_error": {"elements": reprojection[0], "repeated": count},
            "w_err": {"element": weight[0], "repeated": count},
        }))
    };
    let matrix = |it: Sparse| {
        Ok(json!({"rows": excerpt(&it.row_starts), "cols": excerpt(&it.columns), "vals": excerpt(&it.values)}))
    };
    match function {
        "objective" => timed(input, || scene.errors(), errors),
        "jacobian" => timed(input, || scene.jacobian(), matrix),
        _ => unknown(function),
    }
}
