"""What people do between gradtape and pandas, Pillow, transformers, TensorFlow and TensorBoard."""

import os
import subprocess
import sys
from pathlib import Path

import bridge
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

FRAME = pd.DataFrame({"a": [1.5, np.nan, 1234.0], "b": [np.nan, np.nan, -2.0]})


def run_python(script: str, *arguments: Path, packages: str = "") -> None:
    """In a process of its own, which may abort, and may need other versions of packages."""
    path = os.pathsep.join(filter(None, [packages, str(Path(__file__).parent)]))
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=False, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.parametrize("name", ["x.csv", "x.csv.gz"])
@pytest.mark.parametrize("na_rep", ["", "N/A", "NULL", "#N/A", "?"])
def test_what_pandas_writes_is_read_as_pandas_had_it(tmp_path: Path, name: str, na_rep: str) -> None:
    labelled = FRAME.set_index([["x", "x", "y"], [0, 1, 0]])
    for frame, index in [(FRAME, True), (labelled, True), (FRAME[["a"]], False), (FRAME[["b"]], False)]:
        frame.to_csv(tmp_path / name, index=index, na_rep=na_rep)
        np.testing.assert_array_equal(np.from_dlpack(bridge.read_csv(tmp_path / name)), frame.to_numpy(), strict=True)


def test_a_row_that_pandas_leaves_empty_is_not_dropped(tmp_path: Path) -> None:
    FRAME.to_csv(tmp_path / "x.csv", index=False)
    with pytest.raises(bridge.GradtapeError, match=r"line 3.*keep_empty_rows"):
        bridge.read_csv(tmp_path / "x.csv")


@pytest.mark.parametrize(("header", "fmt"), [("", "%.18e"), ("a b", "%9.3f")])
def test_savetxt_gets_its_options_named(tmp_path: Path, header: str, fmt: str) -> None:
    np.savetxt(tmp_path / "x.txt", np.arange(6).reshape(3, 2), fmt=fmt, header=header)
    with pytest.raises(bridge.GradtapeError, match=r"delimiter\(b' '\)") as refusal:
        bridge.read_csv(tmp_path / "x.txt")
    assert ("comment(b'#')" in str(refusal.value)) == bool(header)


def test_pillows_masks(tmp_path: Path) -> None:
    expected = np.eye(3, dtype=bool)
    mask = np.array(Image.fromarray(expected))
    assert mask.view("uint8").max() == 255
    np.save(tmp_path / "mask.npy", mask)
    np.savez(tmp_path / "mask.npz", mask=mask)
    safetensors.numpy.save_file({"mask": mask}, tmp_path / "mask.safetensors")
    for ours in [bridge.from_dlpack(mask), *(bridge.read(path, "mask") for path in tmp_path.iterdir())]:
        assert ours.sum() == 3
        np.testing.assert_array_equal(np.from_dlpack(ours), expected)


def test_an_npz_with_a_float8(tmp_path: Path) -> None:
    np.savez(tmp_path / "x.npz", small=np.ones(2, ml_dtypes.float8_e5m2), w=np.ones(2))
    assert bridge.read(tmp_path / "x.npz", "w").sum() == 2


def test_transformers_loads_our_checkpoint(tmp_path: Path) -> None:
    script = """
import sys, torch, bridge
from pathlib import Path
from transformers import GPT2Config, GPT2Model

folder, saved = Path(sys.argv[1]), GPT2Model(GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1))
saved.config.save_pretrained(folder)
bridge.write("checkpoint", folder / "model.safetensors", saved.state_dict())
torch.testing.assert_close(GPT2Model.from_pretrained(folder).state_dict(), saved.state_dict(), rtol=0, atol=0)
"""
    run_python(script, tmp_path, packages=os.environ["TRANSFORMERS_4"])


def test_batch_norm_weights_with_no_count_load_as_in_pytorch(tmp_path: Path) -> None:
    layer = torch.nn.BatchNorm1d(2).eval()
    weights = {name: torch.rand(2) + 1 for name in ["weight", "bias", "running_mean", "running_var"]}
    layer.load_state_dict(weights)
    safetensors.torch.save_file(weights, tmp_path / "norm.safetensors")
    x = torch.randn(3, 2)
    torch.testing.assert_close(torch.from_dlpack(bridge.batch_norm(tmp_path / "norm.safetensors", x)), layer(x))


def test_tensorflow_computes_on_what_we_lend(tmp_path: Path) -> None:
    np.savez(tmp_path / "x.npz", scalar=np.float32(3), single=np.ones((1, 1)), matrix=np.ones((2, 3), "int32"))
    script = """
import sys, bridge, numpy as np, tensorflow as tf
from pathlib import Path

cube = np.arange(24.0).reshape(2, 3, 4)
views = [cube.ravel()[1:], cube.T, cube[:, ::2], cube[::-1], cube[1, 2, 3, ...], np.broadcast_to(cube, (2, 2, 3, 4))]
tensors = [bridge.read(Path(sys.argv[1]), name) for name in ["scalar", "single", "matrix"]]
for ours in tensors + [bridge.from_dlpack(view).portable() for view in views]:
    theirs = tf.experimental.dlpack.from_dlpack(ours.__dlpack__())
    np.testing.assert_array_equal((theirs + theirs).numpy(), 2 * np.from_dlpack(ours))
"""
    run_python(script, tmp_path / "x.npz")


def test_tensorboard_shows_each_step_of_a_resumed_run_once(tmp_path: Path) -> None:
    for fails_at in [3, 7, 10]:
        with pytest.raises(bridge.GradtapeError, match="Aborted"):
            bridge.train(tmp_path, fails_at)
    bridge.train(tmp_path, 0)
    # The reader behind `tensorboard --load_fast=false`.
    events = EventAccumulator(str(tmp_path / "log")).Reload()
    assert [event.step for event in events.Tensors("train/loss")] == list(range(1, 13))
    assert [event.step for event in events.Tensors("train_epoch/loss")] == [4, 8, 12]
