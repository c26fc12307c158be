//! A graph as text, and as Graphviz.

use std::fmt::{self, Write};

use super::graph::{Graph, Node, Value};
use super::{Function, inference};
use crate::eager::Attr;
use crate::state::Variable;
use crate::tensor::Tensor;

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// One line for each constant and node, with the bodies of loops and fused groups indented below theirs.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "function({}) {{", self.typed(self.parameters.iter().copied()))?;
        for (value, tensor) in self.constants() {
            writeln!(f, "  {} = {}", self.typed([value]), describe_constant(tensor))?;
        }
        for node in &self.nodes {
            let outputs = if node.outputs.is_empty() { String::new() } else { self.typed(node.outputs()) + " = " };
            writeln!(f, "  {outputs}{:?}({}){}", node.op, list(&node.inputs), settings(node))?;
            for body in node.bodies() {
                body.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))?;
            }
        }
        write!(f, "  return {}\n}}", list(&self.outputs))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({}){}", self.op, list(&self.inputs), settings(self))
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for axis in self.opening().iter().flat_map(|opening| &opening.axes) {
            writeln!(f, "open {axis}")?;
        }
        fmt::Display::fmt(self.graph(), f)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Graph {
    /// The graph in Graphviz's DOT language, for `dot -Tsvg`. A loop or fused group is drawn as one box.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from("digraph function {\n  node [fontname=monospace];\n");
        let mut draw = |id: String, shape: &str, label: String, inputs: &[Value]| {
            let label = label.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', "\\n");
            let _ = writeln!(dot, "  {id} [shape={shape}, label=\"{label}\"];");
            for &input in inputs {
                let from = self.producer(input).map_or(input, Node::output);
                let _ = writeln!(dot, "  v{} -> {id} [label=\"{}\"];", from.0, self.typed([input]));
            }
        };
        for (index, value) in self.parameters.iter().enumerate() {
            draw(format!("v{}", value.0), "ellipse", format!("parameter {index}"), &[]);
        }
        for (value, tensor) in self.constants() {
            draw(format!("v{}", value.0), "plaintext", describe_constant(tensor), &[]);
        }
        for (index, node) in self.nodes.iter().enumerate() {
            let id = node.outputs().next().map_or(format!("effect{index}"), |value| format!("v{}", value.0));
            draw(id, "box", format!("{:?}{}", node.op, settings(node)), &node.inputs);
        }
        draw("result".into(), "ellipse", "return".into(), &self.outputs);
        dot + "}\n"
    }

    /// How errors name a node.
    pub(crate) fn name_of(&self, node: &Node) -> String {
        format!("the node {:?}({}), at {}", node.op, self.typed(node.inputs.iter().copied()), node.line)
    }

    fn typed(&self, values: impl IntoIterator<Item = Value>) -> String {
        list(values.into_iter().map(|value| format!("{value}: {}", inference::show(self.spec_of(value)))))
    }
}

fn list(items: impl IntoIterator<Item: fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn describe_constant(tensor: &Tensor) -> String {
    match Variable::from_handle(tensor) {
        Some(variable) => variable.name().map_or("variable".into(), |name| format!("variable {name:?}")),
        None if tensor.rank() == 0 => format!("constant {tensor}"),
        None => "constant".into(),
    }
}

fn settings(node: &Node) -> String {
    let shown = node.attrs.iter().filter(|(_, attr)| !matches!(attr, Attr::Object(_))).map(|(name, attr)| {
        // The debug form is `Type(value)`.
        let text = format!("{attr:?}");
        format!(" {name}={}", text.split_once('(').map_or("", |(_, rest)| &rest[..rest.len() - 1]))
    });
    shown.chain(node.hidden.then(|| " no_grad".into())).collect()
}
