"""Our ONNX files against onnx.checker and onnxruntime. The Rust tests leave them in ONNX_MODELS."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from safetensors.numpy import load_file

MODELS = Path(os.environ["ONNX_MODELS"])
TOLERANCE = 1e-4
REFUSALS = (Fail, InvalidArgument, RuntimeException)


def session_of(path: Path) -> onnxruntime.InferenceSession:
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def assert_agree(theirs: np.ndarray, ours: np.ndarray) -> None:
    """By the rule of the conformance cases."""
    if ours.dtype.kind != "f":
        np.testing.assert_array_equal(theirs, ours, strict=True)
        return
    finite = np.abs(ours[np.isfinite(ours)])
    median = np.median(finite) if finite.size else 0
    np.testing.assert_allclose(theirs, ours, rtol=TOLERANCE, atol=TOLERANCE * (1 + median), strict=True)


def test_the_rust_tests_have_left_their_models() -> None:
    names = {path.stem for path in MODELS.glob("*.onnx")}
    assert {"cnn", "lstm", "char_gpt"} < names and len(names) > 1000


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.onnx")), ids=lambda path: path.stem)
def test_onnxruntime_gives_our_outputs(path: Path) -> None:
    session = session_of(path)
    number = 0
    while number == 0 or path.with_suffix(f".{number}.safetensors").exists():
        tensors = load_file(path.with_suffix(f".{number}.safetensors"))
        inputs = {it.name: tensors.pop(f"input_{at}") for at, it in enumerate(session.get_inputs())}
        if tensors:
            for at, theirs in enumerate(session.run(None, inputs)):
                assert_agree(theirs, tensors.pop(f"output_{at}"))
            assert not tensors
        else:
            with pytest.raises(REFUSALS):
                session.run(None, inputs)
        number += 1


def test_sizes_are_named_and_checked() -> None:
    session = session_of(MODELS / "char_gpt.onnx")
    assert [session.get_inputs()[0].shape, session.get_outputs()[0].shape] == [["batch", "time"], ["batch", "time", 30]]
    with pytest.raises(REFUSALS, match=r"batch in 1\.\.=6"):
        session.run(None, {"input_0": np.zeros((7, 2), np.int64)})


def test_classify_exports_its_cnn(tmp_path: Path) -> None:
    path = tmp_path / "digits.onnx"
    example = Path(os.environ["GRADTAPE_EXAMPLES"]) / "classify"
    subprocess.run([example, "--model", "cnn", "--epochs", "2", "--export", path], check=True, capture_output=True)
    table = np.loadtxt(Path(__file__).parents[2] / "examples/data/digits.csv", delimiter=",", dtype=np.float32)
    images, labels = table[:, :64].reshape(-1, 1, 8, 8) / 16, table[:, 64]
    session = session_of(path)
    assert [(it.name, it.shape) for it in session.get_inputs()] == [("images", ["batch", 1, 8, 8])]
    [logits] = session.run(["logits"], {"images": images})
    assert (logits.argmax(1) == labels).mean() > 0.8
    assert_agree(session.run(None, {"images": images[:1]})[0], logits[:1])
