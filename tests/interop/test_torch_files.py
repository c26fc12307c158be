"""Files that `torch.save` wrote."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import bridge
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import tensorflow as tf
import timm
import torch

both_formats = pytest.mark.parametrize("zipped", [True, False])


def leaves(value: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{name}.{key}".lstrip("."))
    elif isinstance(value, torch.Tensor):
        yield name, value.detach()
    elif isinstance(value, int | float):
        yield name, torch.from_numpy(np.array(value))


def assert_holds(path: Path, saved: object) -> None:
    for name, expected in leaves(saved):
        torch.testing.assert_close(torch.from_dlpack(bridge.read(path, name)), expected, rtol=0, atol=0, msg=name)


@both_formats
@pytest.mark.parametrize("options", [{}, {"memory_format": torch.channels_last, "dtype": torch.bfloat16}])
def test_a_resnet18(tmp_path: Path, options: dict, zipped: bool) -> None:
    state = timm.create_model("resnet18").to(**options).state_dict()
    torch.save(state, tmp_path / "model.pth", _use_new_zipfile_serialization=zipped)
    assert_holds(tmp_path, state)


@both_formats
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_checkpoint_with_tied_weights_and_its_optimizer(tmp_path: Path, protocol: int, zipped: bool) -> None:
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    tagged = torch.ones(2)
    tagged.note = "an attribute"
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    saved = {name: part.state_dict() for name, part in parts.items()}
    saved |= {"epoch": 7, "best": np.float64(0.5), "rng": torch.get_rng_state(), "size": tagged.shape, "tagged": tagged}
    saved |= {"parameters": list(model.parameters()), "device": tagged.device, "dtype": tagged.dtype, "bytes": b"\xff"}
    unchecked = {"numpy": np.random.RandomState(0).get_state(), "seen": {1, 2}, "huge": 2**100}
    torch.save(saved | unchecked, tmp_path / "x.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_holds(tmp_path / "x.pt", saved)
    assert list(np.from_dlpack(bridge.read(tmp_path / "x.pt", "numpy.1"))) == list(unchecked["numpy"][1])


def test_shards_and_archives_without_checksums_or_with_compression(tmp_path: Path) -> None:
    whole = torch.randn(4, 6)
    state = {"a": whole[1:, ::2], "b": torch.randn(9), "c": torch.randn(9)}
    huggingface_hub.save_torch_state_dict(state, tmp_path, max_shard_size=40, safe_serialization=False)
    torch.save({"lr": 1}, tmp_path / "optimizer.pt")
    torch.serialization.set_crc32_options(False)
    torch.save(state, tmp_path / "unchecked.pt")
    torch.serialization.set_crc32_options(True)
    torch.save(state, tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as plain, zipfile.ZipFile(tmp_path / "small.pt", "w") as small:
        for name in plain.namelist():
            small.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    for name in ["", "pytorch_model.bin", "unchecked.pt", "small.pt"]:
        assert_holds(tmp_path / name, state)


def test_what_is_not_plain_data_is_refused_with_the_cure(tmp_path: Path) -> None:
    cases = {
        r"torch.nn.modules.linear.Linear.*state_dict": torch.nn.Linear(1, 1),
        "to_dense": torch.eye(2).to_sparse(),
        "resolve_neg": torch.tensor([1j]).conj().imag,
    }
    for cure, value in cases.items():
        torch.save({"x": value}, tmp_path / "x.pt")
        with pytest.raises(bridge.GradtapeError, match=f"Unimplemented.*{cure}"):
            bridge.read(tmp_path / "x.pt", "x")


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "uint32", "uint64"])
def test_integers_are_widened_exactly_in_every_format(tmp_path: Path, dtype: str) -> None:
    limits = np.iinfo(dtype)
    x = np.array([[limits.min, 1], [min(limits.max, 2**63 - 1), 0]], dtype)
    np.save(tmp_path / "x.npy", np.asfortranarray(x.astype(x.dtype.newbyteorder(">"))))
    np.savez_compressed(tmp_path / "x.npz", x=x)
    torch.save({"x": torch.from_numpy(x.T.copy()).T}, tmp_path / "x.pt")
    safetensors.torch.save_file({"x": torch.from_numpy(x)}, tmp_path / "x.safetensors")
    tf.raw_ops.SaveV2(prefix=f"{tmp_path}/x.tf", tensor_names=["x"], shape_and_slices=[""], tensors=[x])
    for suffix in ["npy", "npz", "pt", "safetensors", "tf"]:
        assert np.from_dlpack(bridge.read(tmp_path / f"x.{suffix}", "x")).tolist() == x.tolist()
