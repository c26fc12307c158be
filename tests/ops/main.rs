//! Tensors, properties of every op, driven by one table, and what the table cannot show.

mod complex;
mod conventions;
mod costs;
mod decomposed;
mod devices;
mod edges;
mod fused;
mod gradcheck;
mod halves;
mod limits;
mod linalg;
mod networks;
mod products;
mod programs;
mod properties;
mod refusals;
mod results;
mod sampling;
mod sizes;
mod special;
mod stripes;
mod table;
mod tensor;
mod thresholds;
mod traced;
mod values;
