//! Hand tracking: a tall Jacobian, from one pass of forward mode with a tangent for each column.

use std::array::from_fn;

use gradtape::scalar::{Dual, Real};
use serde_json::Value;

use crate::protocol::{Answer, Result, field, plain, timed, unknown};

/// A rotation and a translation of the whole hand, and four angles for each finger.
const POSE: usize = 26;
/// Each point depends on its own two surface coordinates alone, so all the points share two columns for them.
const COLUMNS: usize = 2 + POSE;

/// The first three rows of a matrix in homogeneous coordinates.
type Affine<T> = [[T; 4]; 3];

struct Hand {
    /// Each bone comes after its parent.
    parents: Vec<Option<usize>>,
    base_relatives: Vec<Affine<f64>>,
    inverse_base_absolutes: Vec<Affine<f64>>,
    base_positions: Vec<[f64; 4]>,
    /// For each vertex, the weight of each bone.
    weights: Vec<Vec<f64>>,
    triangles: Vec<[usize; 3]>,
    is_mirrored: bool,
    /// For each measured point, its vertex or its triangle.
    correspondences: Vec<usize>,
    points: Vec<[f64; 3]>,
}

fn apply<T: Real>(map: &Affine<T>, point: [T; 3]) -> [T; 3] {
    from_fn(|i| map[i][0] * point[0] + map[i][1] * point[1] + map[i][2] * point[2] + map[i][3])
}

fn compose<T: Real>(a: &Affine<T>, b: &Affine<T>) -> Affine<T> {
    let product = |i: usize, j: usize| a[i][0] * b[0][j] + a[i][1] * b[1][j] + a[i][2] * b[2][j];
    from_fn(|i| from_fn(|j| if j == 3 { product(i, j) + a[i][3] } else { product(i, j) }))
}

fn constant<T: Real>(map: &Affine<f64>) -> Affine<T> {
    map.map(|row| row.map(T::of))
}

fn identity<T: Real>() -> Affine<T> {
    from_fn(|i| from_fn(|j| if i == j { T::one() } else { T::zero() }))
}

fn turn_about<T: Real>(axis: usize, angle: T) -> Affine<T> {
    let (mut map, (sin, cos), (i, j)) = (identity(), angle.sin_cos(), ((axis + 1) % 3, (axis + 2) % 3));
    (map[i][i], map[i][j], map[j][i], map[j][j]) = (cos, -sin, sin, cos);
    map
}

/// A rotation about a vector by its length, and then a translation.
fn placement<T: Real>(rotation: &[T], translation: &[T]) -> Affine<T> {
    let (mut map, angle) = (identity(), rotation.iter().map(|it| it.square()).sum::<T>().sqrt());
    let (axis, (sin, cos)): ([T; 3], _) = (from_fn(|i| rotation[i] / angle), angle.sin_cos());
    for i in 0..3 {
        let (j, k) = ((i + 1) % 3, (i + 2) % 3);
        if angle.value() >= 1e-4 {
            let along = axis[i] * (T::one() - cos);
            map[i][i] = along * axis[i] + cos;
            map[i][j] = along * axis[j] - axis[k] * sin;
            map[i][k] = along * axis[k] + axis[j] * sin;
        }
        map[i][3] = translation[i];
    }
    map
}

impl Hand {
    /// For each bone, the map from where a vertex rests to where the bone takes it.
    fn bones<T: Real>(&self, angles: &[T]) -> Vec<Affine<T>> {
        let mut relatives: Vec<Affine<T>> = self.base_relatives.iter().map(constant).collect();
        // After the wrist, a finger has four bones. The second bends and spreads, and the last two bend.
        for (bones, angles) in relatives[1..].chunks_mut(4).zip(angles.chunks(4)) {
            bones[1] = compose(&bones[1], &compose(&turn_about(2, angles[1]), &turn_about(0, angles[0])));
            bones[2] = compose(&bones[2], &turn_about(0, angles[2]));
            bones[3] = compose(&bones[3], &turn_about(0, angles[3]));
        }
        let mut absolutes = Vec::with_capacity(relatives.len());
        for (relative, parent) in relatives.iter().zip(&self.parents) {
            absolutes.push(parent.map_or(*relative, |parent| compose(&absolutes[parent], relative)));
        }
        absolutes.iter().zip(&self.inverse_base_absolutes).map(|(bone, rest)| compose(bone, &constant(rest))).collect()
    }

    fn vertices<T: Real>(&self, pose: &[T]) -> Vec<[T; 3]> {
        let (bones, placement) = (self.bones(&pose[6..]), placement(&pose[..3], &pose[3..6]));
        let vertex = |(&[x, y, z, _], weights): (&[f64; 4], &Vec<f64>)| {
            let mut position = [T::zero(); 3];
            for (bone, &weight) in bones.iter().zip(weights) {
                for (sum, row) in position.iter_mut().zip(bone) {
                    *sum += (row[0] * x + row[1] * y + row[2] * z + row[3]) * weight;
                }
            }
            if self.is_mirrored {
                position[0] = -position[0];
            }
            apply(&placement, position)
        };
        self.base_positions.iter().zip(&self.weights).map(vertex).collect()
    }

    /// Three for each point. The parameters are the pose and then, if any, each point's coordinates in its triangle.
    fn errors<T: Real>(&self, parameters: &[T]) -> Vec<T> {
        let (pose, surface) = parameters.split_at(POSE);
        let (vertices, mut errors) = (self.vertices(pose), Vec::with_capacity(3 * self.points.len()));
        for (index, (point, &place)) in self.points.iter().zip(&self.correspondences).enumerate() {
            let on_hand = if surface.is_empty() {
                vertices[place]
            } else {
                let [a, b, c] = self.triangles[place].map(|corner| &vertices[corner]);
                let (u, v) = (surface[2 * index], surface[2 * index + 1]);
                let w = T::one() - u - v;
                from_fn(|i| u * a[i] + v * b[i] + w * c[i])
            };
            errors.extend((0..3).map(|i| T::of(point[i]) - on_hand[i]));
        }
        errors
    }

    fn jacobian(&self, parameters: &[f64]) -> Vec<[f64; COLUMNS]> {
        let column = |input: usize| if input < POSE { 2 + input } else { (input - POSE) % 2 };
        let tangents: Vec<_> = (0..parameters.len()).map(|input| from_fn(|i| f64::from(i == column(input)))).collect();
        Dual::jvp(parameters, &tangents, |parameters| self.errors(parameters)).1
    }
}

pub fn evaluate(function: &str, input: &Value) -> Result<Answer> {
    let (data, model) = (&input["data"], &input["data"]["model"]);
    let affine = |maps: Vec<[[f64; 4]; 4]>| maps.into_iter().map(|[x, y, z, _]| [x, y, z]).collect();
    let parents: Vec<isize> = field!(model, "parents");
    let hand = Hand {
        parents: parents.into_iter().map(|parent| parent.try_into().ok()).collect(),
        base_relatives: affine(field!(model, "base_relatives")),
        inverse_base_absolutes: affine(field!(model, "inverse_base_absolutes")),
        base_positions: field!(model, "base_positions"),
        weights: field!(model, "weights"),
        triangles: field!(model, "triangles"),
        is_mirrored: field!(model, "is_mirrored"),
        correspondences: field!(data, "correspondences"),
        points: field!(data, "points"),
    };
    let (pose, surface): ([f64; POSE], Vec<[f64; 2]>) = (field!(input, "theta"), field!(input, "us"));
    let (parameters, first) = ([&pose, surface.as_flattened()].concat(), if surface.is_empty() { 2 } else { 0 });
    let rows = |rows: Vec<[f64; COLUMNS]>| Ok(rows.iter().map(|row| &row[first..]).collect());
    match function {
        "objective" => timed(input, || hand.errors(&parameters), plain),
        "jacobian" => timed(input, || hand.jacobian(&parameters), rows),
        _ => unknown(function),
    }
}
