"""Lists the public API from rustdoc's JSON, as one line for each promise, or checks that earlier promises are kept.

    api.py gradtape.json > promises.txt
    api.py gradtape.json promises.txt widened.txt

A line holds a whole signature, so any change to one counts. Additions do not, except those that break other people's
code: a field or variant of a type that could be matched whole, and a method that an implementer would have to write.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Json = Any

# The compiler implements these by itself, and a program cannot name them.
UNSTABLE_TRAITS = {"Freeze", "UnsafeUnpin", "StructuralPartialEq", "TrivialClone"}
REQUIRES = " requires only "


def tagged(value: Json) -> tuple[str, Json]:
    """The variant of a Rust enum, and what it holds."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def listed(parts: Iterable[str], before: str = "", after: str = "", between: str = ", ") -> str:
    text = between.join(parts)
    return before + text + after if text else ""


def has_default(member: Json) -> bool:
    kind, it = tagged(member["inner"])
    return bool(it[{"function": "has_body", "assoc_type": "type", "assoc_const": "value"}[kind]])


def parents_of(trait: Json) -> list[Json]:
    return [bound["trait_bound"]["trait"] for bound in trait["bounds"] if "trait_bound" in bound]


class Crate:
    def __init__(self, document: Json) -> None:
        self.document = document
        self.exported = set(self.exports_of(self.item(document["root"])))

    def exports_of(self, item: Json) -> Iterator[int]:
        yield item["id"]
        match tagged(item["inner"]):
            case "module", it:
                for child in it["items"]:
                    yield from self.exports_of(self.item(child))
            case "use", it if str(it["id"]) in self.document["index"]:
                yield from self.exports_of(self.item(it["id"]))

    def item(self, identifier: int) -> Json:
        return self.document["index"][str(identifier)]

    def path(self, path: Json) -> str:
        """By its last part alone, so that moving a private module changes nothing."""
        known = self.document["paths"].get(str(path["id"]))
        name = known["path"][-1] if known else path["path"].split("::")[-1]
        return name + self.arguments(path["args"])

    def arguments(self, arguments: Json) -> str:
        match tagged(arguments or "none"):
            case "angle_bracketed", it:
                plain = [self.term(argument) for argument in it["args"]]
                bound = [f"{each['name']} {self.term(each['binding'])}" for each in it["constraints"]]
                return listed(plain + bound, "<", ">")
            case "parenthesized", it:
                return self.call(it["inputs"], it["output"])
        return ""

    def term(self, term: Json) -> str:
        match tagged(term):
            case "lifetime" | "outlives", it:
                return it
            case "type", it:
                return self.type(it)
            case "const" | "constant", it:
                return it["expr"]
            case "equality", it:
                return f"= {self.term(it)}"
            case "constraint", it:
                return f": {self.bounds(it)}"
            case "trait_bound", it:
                return "?" * (it["modifier"] == "maybe") + self.path(it["trait"])
            case "use", it:
                return f"use<{', '.join(tagged(name)[1] for name in it)}>"
        raise ValueError(f"unknown term: {term}")

    def bounds(self, bounds: Json) -> str:
        return " + ".join(sorted(map(self.term, bounds)))

    def call(self, inputs: Json, output: Json) -> str:
        return f"({', '.join(map(self.type, inputs))})" + (f" -> {self.type(output)}" if output else "")

    def type(self, described: Json) -> str:
        match tagged(described):
            case "resolved_path", it:
                return self.path(it)
            case "generic" | "primitive", it:
                return it
            case "tuple", it:
                return self.call(it, None)
            case "slice", it:
                return f"[{self.type(it)}]"
            case "array", it:
                return f"[{self.type(it['type'])}; {it['len']}]"
            case "borrowed_ref", it:
                lifetime = f"{it['lifetime']} " if it["lifetime"] else ""
                return f"&{lifetime}{'mut ' * it['is_mutable']}{self.type(it['type'])}"
            case "raw_pointer", it:
                return f"*{'mut' if it['is_mutable'] else 'const'} {self.type(it['type'])}"
            case "impl_trait", it:
                return f"impl {self.bounds(it)}"
            case "dyn_trait", it:
                traits = sorted(self.path(each["trait"]) for each in it["traits"])
                return "dyn " + " + ".join(filter(None, [*traits, it["lifetime"]]))
            case "function_pointer", it:
                return "unsafe " * it["header"]["is_unsafe"] + "fn" + self.signature(it["sig"])
            case "qualified_path", it:
                return f"{self.type(it['self_type'])}::{it['name']}{self.arguments(it['args'])}"
        raise ValueError(f"unknown type: {described}")

    def signature(self, signature: Json) -> str:
        takes_self = any(name == "self" for name, _ in signature["inputs"])
        return "[self]" * takes_self + self.call([it for _, it in signature["inputs"]], signature["output"])

    def generics(self, generics: Json) -> str:
        parts = []
        for parameter in generics["params"]:
            match tagged(parameter["kind"]):
                case "type", it if not it["is_synthetic"]:
                    parts.append(parameter["name"] + listed(sorted(map(self.term, it["bounds"])), ": ", "", " + "))
                case "const", it:
                    parts.append(f"const {parameter['name']}: {self.type(it['type'])}")
                case "lifetime", it:
                    parts.append(parameter["name"] + listed(it["outlives"], ": ", "", " + "))
        for kind, it in map(tagged, generics["where_predicates"]):
            is_bound = kind == "bound_predicate"
            parts.append(f"{self.type(it['type'])}: {self.bounds(it['bounds'])}" if is_bound else json.dumps(it))
        return listed(parts, "<", ">")

    def promises(self) -> set[str]:
        found = set(self.promises_of(self.item(self.document["root"]), "gradtape"))
        for item in self.document["index"].values():
            if item["crate_id"] == 0 and "impl" in item["inner"]:
                found.update(self.promises_of_impl(item["inner"]["impl"]))
        return found

    def promises_of(self, item: Json, name: str) -> Iterator[str]:
        is_open = "non_exhaustive" in json.dumps(item["attrs"])
        match tagged(item["inner"]):
            case "module", it:
                for child in map(self.item, it["items"]):
                    yield from self.promises_of_member(child, name)
            case "function", it:
                unsafe = "unsafe " * it["header"]["is_unsafe"]
                yield f"{name}: {unsafe}fn{self.generics(it['generics'])}{self.signature(it['sig'])}"
                if it["header"]["is_const"]:
                    yield f"{name} is const"
            case "struct" | "variant" as kind, it:
                yield f"{name}: {kind}{self.generics(it['generics']) if kind == 'struct' else ''}"
                yield from self.promises_of_fields(it["kind"], name, is_open)
            case "enum", it:
                yield f"{name}: enum{self.generics(it['generics'])}"
                variants = list(map(self.item, it["variants"]))
                for number, variant in enumerate(variants):
                    yield from self.promises_of(variant, f"{name}::{variant['name']}")
                    if all(each["inner"]["variant"]["kind"] == "plain" for each in variants):
                        given = variant["inner"]["variant"]["discriminant"]
                        yield f"{name}::{variant['name']} = {given['value'] if given else number}"
                if not is_open:
                    yield f"{name} is only {', '.join(variant['name'] for variant in variants)}"
            case "trait", it:
                yield from self.promises_of_trait(it, name)
            case "type_alias", it:
                yield f"{name}: type{self.generics(it['generics'])} = {self.type(it['type'])}"
            case "assoc_type", it:
                value = f" = {self.type(it['type'])}" if it["type"] else ""
                yield f"{name}: type{listed(sorted(map(self.term, it['bounds'])), ': ', '', ' + ')}{value}"
            case "constant" | "assoc_const" | "static" as kind, it:
                yield f"{name}: {kind} {self.type(it['type'])}"
            case "macro", _:
                yield f"{name}: macro"
            case kind, _:
                raise ValueError(f"{name} is of an unknown kind: {kind}")

    def promises_of_member(self, item: Json, module: str) -> Iterator[str]:
        if "use" not in item["inner"]:
            yield from self.promises_of(item, f"{module}::{item['name']}")
            return
        use = item["inner"]["use"]
        target = self.document["index"].get(str(use["id"]))
        if target is None or target["crate_id"] != 0:
            yield f"{module}::{use['name']}: use {use['source']}"
        else:
            yield from self.promises_of(target, module if use["is_glob"] else f"{module}::{use['name']}")

    def promises_of_fields(self, kind: Json, name: str, is_open: bool) -> Iterator[str]:
        match tagged(kind):
            case "tuple", fields:
                is_open = is_open or None in fields
            case "plain" | "struct", dict(it):
                fields, is_open = it["fields"], is_open or it["has_stripped_fields"]
            case "plain", None:
                return
            case _:
                fields = []
        fields = [self.item(field) for field in fields if field is not None]
        for field in fields:
            yield f"{name}.{field['name']}: {self.type(field['inner']['struct_field'])}"
        if not is_open:
            yield f"{name} has only {{{', '.join(sorted(field['name'] for field in fields))}}}"

    def promises_of_trait(self, trait: Json, name: str) -> Iterator[str]:
        yield f"{name}: {'unsafe ' * trait['is_unsafe']}trait{self.generics(trait['generics'])}"
        if trait["is_dyn_compatible"]:
            yield f"{name} can be dyn"
        members = list(map(self.item, trait["items"]))
        for member in members:
            yield from self.promises_of(member, f"{name}::{member['name']}")
        yield from (f"{name} implies {self.path(it)}" for it in self.ancestors_of(trait) if not self.is_private(it))
        if not self.is_sealed(trait):
            required = sorted(member["name"] for member in members if not has_default(member))
            yield name + REQUIRES + (listed(required + sorted(map(self.term, trait["bounds"]))) or "nothing")

    def is_private(self, path: Json) -> bool:
        """Whether it is a type or trait of ours that users cannot name."""
        is_ours = self.document["paths"].get(str(path["id"]), {"crate_id": 0})["crate_id"] == 0
        return is_ours and path["id"] not in self.exported

    def ancestors_of(self, trait: Json) -> Iterator[Json]:
        for parent in parents_of(trait):
            yield parent
            if known := self.document["index"].get(str(parent["id"])):
                yield from self.ancestors_of(known["inner"]["trait"])

    def is_sealed(self, trait: Json) -> bool:
        return any(map(self.is_private, self.ancestors_of(trait)))

    def promises_of_impl(self, impl: Json) -> Iterator[str]:
        named = filter(None, [impl["trait"], impl["for"].get("resolved_path")])
        if impl["blanket_impl"] or impl["is_negative"] or any(map(self.is_private, named)):
            return
        subject = self.generics(impl["generics"]) + self.type(impl["for"])
        if impl["trait"] is None:
            for member in map(self.item, impl["items"]):
                yield from self.promises_of(member, f"{subject}::{member['name']}")
        elif (trait := self.path(impl["trait"])) in UNSTABLE_TRAITS:
            return
        elif impl["is_synthetic"]:
            # The bounds that rustdoc infers for these differ from one version of it to the next.
            yield f"{self.type(impl['for'])} is {trait}"
        else:
            yield f"{subject} is {trait}"
            for member in map(self.item, impl["items"]):
                if "assoc_type" in member["inner"]:
                    yield from self.promises_of(member, f"{subject} as {trait}::{member['name']}")


def lines(path: str) -> set[str]:
    return {line for line in Path(path).read_text().splitlines() if line and not line.startswith("#")}


def is_eased(promise: str, promises: set[str]) -> bool:
    """Whether it lists what a trait requires, and the trait now requires less."""
    trait, _, before = promise.partition(REQUIRES)
    after = [line.partition(REQUIRES)[2] for line in promises if line.startswith(trait + REQUIRES)]
    return bool(after) and set(after[0].split(", ")) <= {"nothing", *before.split(", ")}


def main(document: str, released: str | None = None, widened: str | None = None) -> int:
    promises = Crate(json.loads(Path(document).read_text())).promises()
    if released is None or widened is None:
        print("\n".join(sorted(promises)))
        return 0
    # A line `OLD => NEW` lets a signature become one that takes every call that the old one took.
    successors = dict(line.split(" => ") for line in lines(widened))
    wanted = {successors.get(line, line) for line in lines(released)}
    broken = sorted(line for line in wanted - promises if not is_eased(line, promises))
    for line in broken:
        print(f"broken: {line}")
    print(f"{len(wanted) - len(broken)} of {len(wanted)} promises are kept")
    return int(bool(broken))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
