//! The open axes of a saved function, and the formulas for what depends on them, as JSON.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::function::OpenAxis;
use crate::function::open::Opening;
use crate::function::open::constants::{Contents, Stretch};
use crate::function::open::formula::{Formula, Number, Operator};
use crate::function::open::pattern::{NodePattern, Pattern};
use crate::{DType, Spec, Tensor};

const OPERATORS: [(Operator, &str); 5] =
    [(Operator::Add, "+"), (Operator::Mul, "*"), (Operator::Div, "/"), (Operator::Min, "min"), (Operator::Max, "max")];

/// Tables are added to `tensors`, and named by their place there.
pub(super) fn encode(opening: &Opening, tensors: &mut Vec<Tensor>) -> Json {
    let axis = |OpenAxis { name, range, multiple, places }: &OpenAxis| json!({"name": name, "range": [range.start(), range.end()], "multiple": multiple, "places": places});
    json!({"axes": Json::from_iter(opening.axes.iter().map(axis)), "pattern": encode_pattern(&opening.pattern, tensors)})
}

fn encode_pattern(pattern: &Pattern, tensors: &mut Vec<Tensor>) -> Json {
    let node = |NodePattern { constants, attrs, bodies, measures }: &NodePattern| {
        let attrs = Json::from_iter(attrs.iter().map(|(name, formulas)| (name, encode_formulas(formulas))));
        let bodies = Json::from_iter(bodies.iter().map(|(name, body)| (name, encode_pattern(body, tensors))));
        json!({"constants": encode_constants(constants, tensors), "attrs": attrs, "bodies": bodies, "measures": measures})
    };
    let nodes = Json::from_iter(pattern.nodes.iter().map(node));
    let parameters = Json::from_iter(pattern.parameters.iter().map(|shape| encode_formulas(shape)));
    json!({"parameters": parameters, "nodes": nodes, "results": encode_constants(&pattern.results, tensors)})
}

fn encode_constants(constants: &[(usize, Stretch)], tensors: &mut Vec<Tensor>) -> Json {
    let constant = |(place, Stretch { contents, shape }): &(usize, Stretch)| {
        let contents = match contents {
            Contents::Table(table) => {
                tensors.push(table.clone());
                json!((tensors.len() - 1).to_string())
            }
            Contents::Numbers(spec, numbers) => {
                let numbers = Json::from_iter(numbers.iter().map(encode_number));
                json!({"shape": spec.shape(), "dtype": spec.dtype().to_string(), "numbers": numbers})
            }
        };
        json!({"place": place, "shape": encode_formulas(shape), "contents": contents})
    };
    constants.iter().map(constant).collect()
}

/// Floats are text, since JSON has no infinity.
fn encode_number(number: &Number) -> Json {
    match number {
        Number::Whole(formula) => encode_formula(formula),
        Number::Power { factor, base, exponent } => {
            json!({"factor": factor.to_string(), "base": encode_formula(base), "exponent": exponent.to_string()})
        }
    }
}

fn encode_formulas(formulas: &[Formula]) -> Json {
    formulas.iter().map(encode_formula).collect()
}

fn encode_formula(formula: &Formula) -> Json {
    match formula {
        Formula::Number(number) => json!(number),
        Formula::Measure(index) => json!(["size", index]),
        Formula::Of(operator, operands) => {
            let name = OPERATORS.iter().find(|it| it.0 == *operator).map(|it| it.1);
            json!([name, encode_formula(&operands[0]), encode_formula(&operands[1])])
        }
    }
}

type Tensors = BTreeMap<String, Tensor>;

pub(super) fn decode(json: &Json, tensors: &Tensors) -> Option<Opening> {
    let axis = |json: &Json| {
        let ([start, end], name) = (pair(&json["range"])?, json["name"].as_str()?.to_owned());
        Some(OpenAxis {
            name,
            range: start..=end,
            multiple: size(&json["multiple"])?,
            places: list(&json["places"], &pair)?,
        })
    };
    Some(Opening { axes: list(&json["axes"], &axis)?, pattern: decode_pattern(&json["pattern"], tensors)? })
}

fn decode_pattern(json: &Json, tensors: &Tensors) -> Option<Pattern> {
    let constants = |json: &Json| list(json, &|it| Some((size(&it["place"])?, decode_constant(it, tensors)?)));
    let node = |json: &Json| {
        let mut node = NodePattern { constants: constants(&json["constants"])?, ..Default::default() };
        node.measures = list(&json["measures"], &pair)?;
        for (name, formulas) in json["attrs"].as_object()? {
            node.attrs.push((name.clone(), list(formulas, &decode_formula)?));
        }
        for (name, body) in json["bodies"].as_object()? {
            node.bodies.push((name.clone(), decode_pattern(body, tensors)?));
        }
        Some(node)
    };
    let parameters = list(&json["parameters"], &|shape| list(shape, &decode_formula))?;
    Some(Pattern { parameters, nodes: list(&json["nodes"], &node)?, results: constants(&json["results"])? })
}

fn decode_constant(json: &Json, tensors: &Tensors) -> Option<Stretch> {
    let contents = match &json["contents"] {
        Json::String(name) => Contents::Table(tensors.get(name)?.clone()),
        json => {
            let dtype = DType::ALL.into_iter().find(|dtype| json["dtype"] == dtype.to_string())?;
            Contents::Numbers(Spec::new(list(&json["shape"], &size)?, dtype), list(&json["numbers"], &decode_number)?)
        }
    };
    Some(Stretch { contents, shape: list(&json["shape"], &decode_formula)? })
}

fn decode_number(json: &Json) -> Option<Number> {
    let float = |key: &str| json[key].as_str()?.parse().ok();
    Some(match json.get("base") {
        Some(base) => {
            Number::Power { factor: float("factor")?, base: decode_formula(base)?, exponent: float("exponent")? }
        }
        None => Number::Whole(decode_formula(json)?),
    })
}

fn decode_formula(json: &Json) -> Option<Formula> {
    match json.as_array().map(Vec::as_slice) {
        None => json.as_i64().map(Formula::Number),
        Some([name, index]) if name == "size" => size(index).map(Formula::Measure),
        Some([name, a, b]) => {
            let (operator, _) = OPERATORS.into_iter().find(|it| name == it.1)?;
            Some(Formula::Of(operator, Box::new([decode_formula(a)?, decode_formula(b)?])))
        }
        Some(_) => None,
    }
}

fn list<T>(json: &Json, each: &dyn Fn(&Json) -> Option<T>) -> Option<Vec<T>> {
    json.as_array()?.iter().map(each).collect()
}

fn size(json: &Json) -> Option<usize> {
    json.as_u64()?.try_into().ok()
}

fn pair(json: &Json) -> Option<[usize; 2]> {
    list(json, &size)?.try_into().ok()
}
