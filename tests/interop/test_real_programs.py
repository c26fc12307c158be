"""gradtape against NumPy, PyTorch, safetensors, TensorFlow, TensorBoard and timm. `.ci/interop` runs this."""

import io
import json
import subprocess
import sys
import zipfile

import bridge
import huggingface_hub
import keras
import numpy as np
import pytest
import safetensors.torch
import tensorflow as tf
import timm
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

NUMPY_DTYPES = ["float32", "float64", "float16", "int32", "int64", "uint8", "bool"]
TORCH_DTYPES = [getattr(torch, name) for name in [*NUMPY_DTYPES, "bfloat16"]]
both_versions = pytest.mark.parametrize("versioned", [True, False])


def layouts(cube):
    """Views of a [2, 3, 4] array or tensor: whole, permuted, strided and offset, a scalar, and an empty one."""
    return [cube, cube.swapaxes(0, 2), cube[1:, ::2, 1:], cube[1, 2, 3, ...], cube[:, :0]]


def numpy_views(dtype):
    cube = np.arange(24).reshape(2, 3, 4).astype(dtype)
    return [*layouts(cube), cube[::-1, :, ::-2]]


def torch_views(dtype):
    cube = torch.arange(24).reshape(2, 3, 4).to(dtype)
    return [*layouts(cube), cube[0, :, :1].expand(2, 3, 5)]


def assert_same_arrays(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def run(example, *arguments):
    return subprocess.run([bridge.EXAMPLES / example, *arguments], check=False, capture_output=True, text=True)


@both_versions
@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_pytorch_shares_memory_with_us(dtype, versioned):
    for theirs in torch_views(dtype):
        ours = bridge.from_dlpack(theirs, versioned)
        back = torch.from_dlpack(ours)
        assert ours.sum() == theirs.double().sum()
        torch.testing.assert_close(back, theirs, rtol=0, atol=0)
        assert theirs.numel() == 0 or theirs.data_ptr() == ours.address() == back.data_ptr()


@both_versions
@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_numpy_shares_memory_with_us(dtype, versioned):
    for theirs in numpy_views(dtype):
        ours = bridge.from_dlpack(theirs, versioned)
        back = np.from_dlpack(ours)
        assert ours.sum() == theirs.sum(dtype="float64")
        assert_same_arrays(back, theirs)
        assert theirs.size == 0 or theirs.ctypes.data == ours.address() == back.ctypes.data


def test_the_read_only_flag_travels_both_ways():
    frozen = np.broadcast_to(np.arange(3.0), (2, 3))
    assert bridge.from_dlpack(frozen).sum() == 6
    assert not np.from_dlpack(bridge.from_dlpack(np.ones(3))).flags.writeable


@both_versions
def test_the_lender_is_released_once_by_the_last_borrower(versioned):
    array, unsupported = np.ones(3), np.ones(3, "int16")
    idle = sys.getrefcount(array)
    last = torch.from_dlpack(bridge.from_dlpack(array, versioned))
    assert sys.getrefcount(array) == idle + 1
    del last
    assert sys.getrefcount(array) == idle
    with pytest.raises(bridge.GradtapeError, match="Unimplemented.*int16"):
        bridge.from_dlpack(unsupported, versioned)
    assert sys.getrefcount(unsupported) == idle


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_our_gradient_on_a_pytorch_tensor_is_pytorchs(dtype):
    torch.manual_seed(0)
    x, w = torch.randn(5, 7, dtype=dtype).T.requires_grad_(), torch.randn(5, 3, dtype=dtype)
    (2 * (x @ w).tanh() + 1).pow(2).mean().backward()
    ours = bridge.gradient(x.detach(), w)
    gradient = torch.from_dlpack(ours)
    assert gradient.data_ptr() == ours.address()
    torch.testing.assert_close(gradient, x.grad, rtol=0, atol=20 * torch.finfo(dtype).eps)


def test_numpy_reads_our_files(tmp_path):
    arrays = {f"{dtype}/é{i}": view for dtype in NUMPY_DTYPES for i, view in enumerate(numpy_views(dtype))}
    arrays |= {name: np.arange(3) for name in ["", "/rooted", "a//b", "../up", "dense/kernel:0"]}
    for array in arrays.values():
        bridge.write("npy", tmp_path / "x.npy", {"x": array})
        assert_same_arrays(np.load(tmp_path / "x.npy"), array)
    for kind in ["npz", "npz_compressed"]:
        bridge.write(kind, tmp_path / kind, arrays)
        assert zipfile.ZipFile(tmp_path / kind).testzip() is None
        loaded = np.load(tmp_path / kind)
        assert loaded.files == list(arrays)
        for name, array in arrays.items():
            assert_same_arrays(loaded[name], array)


def test_safetensors_reads_our_files(tmp_path):
    tensors = {f"{dtype}.{i}": view for dtype in TORCH_DTYPES for i, view in enumerate(torch_views(dtype))}
    bridge.write("safetensors", tmp_path / "x.safetensors", tensors)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "x.safetensors"), tensors, rtol=0, atol=0)
    assert safetensors.safe_open(tmp_path / "x.safetensors", "pt").metadata() == {"format": "pt"}


def test_hugging_face_loads_our_shards(tmp_path):
    saved, loaded = (torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)) for _ in range(2))
    bridge.write("sharded", tmp_path / "model.safetensors", saved.state_dict())
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    huggingface_hub.load_torch_model(loaded, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_one_tensor_over_2_gib_in_both_directions(tmp_path):
    size = 2**31 + 4096
    sparse = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "uint8", (size,))
    sparse[[0, -1]] = 3, 4
    sparse.flush()
    bridge.write("npz", tmp_path / "x.npz", {"x": np.from_dlpack(bridge.read(tmp_path / "x.npy", "x"))})
    x = np.load(tmp_path / "x.npz")["x"]
    for file in tmp_path.iterdir():
        file.unlink()
    assert (x.size, x[0], x[-1], np.count_nonzero(x)) == (size, 3, 4, 2)


def test_a_checkpoint_whose_index_has_many_blocks(tmp_path):
    names = [f"{i:04}/{'layer' * 20}" for i in range(4000)]
    values = [tf.constant([i, -i]) for i in range(len(names))]
    tf.raw_ops.SaveV2(prefix=f"{tmp_path}/ckpt", tensor_names=names, shape_and_slices=[""] * len(names), tensors=values)
    assert (tmp_path / "ckpt.index").stat().st_size > 2**18  # TensorFlow's block size
    assert run("inspect", tmp_path).stdout.splitlines() == [f"{name} i32 [2] sum=0 nonfinite=0" for name in names]
    assert list(np.from_dlpack(bridge.read(tmp_path, names[-1]))) == [3999, -3999]


def test_inspect(tmp_path):
    kernel = np.zeros((3, 4), "float32")
    kernel[1, 1:3] = 1, 0.25
    arrays = {"dense/kernel": kernel, "broken": np.array([1, np.nan, -np.inf]), "text": np.array("a")}
    np.savez(tmp_path / "x.npz", **arrays)
    result = run("inspect", tmp_path / "x.npz")
    assert result.returncode == 0
    assert result.stdout.splitlines() == [
        "broken f64 [3] sum=NaN nonfinite=2",
        "dense/kernel f32 [3, 4] sum=1.25 nonfinite=0",
        "text string [] (not read)",
    ]


def test_inspect_explains_files_that_it_cannot_read(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save(tmp_path / "model.keras")
    np.save(tmp_path / "cut.npy", np.ones(9))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-1])
    advice = {"whole.pt": "state_dict", "model.keras": "Checkpoint", "cut.npy": "truncated"}
    for name, reason in advice.items():
        result = run("inspect", tmp_path / name)
        assert result.returncode == 1 and name in result.stderr and reason in result.stderr


def read_events(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0, "images": 0}).Reload()


def test_tensorboard_reads_our_scalars(tmp_path):
    points = [(0, 0.0), (1, -2.5), (2, np.inf), (2**40, 0.125)]
    for step, value in points:
        bridge.log(tmp_path, "train/perte é", np.array(value), step)
    assert [(event.step, event.value) for event in read_events(tmp_path).Scalars("train/perte é")] == points


@pytest.mark.filterwarnings("ignore:overflow")  # in TensorBoard, on the extreme values
def test_tensorboard_reads_our_histograms(tmp_path):
    values = np.random.default_rng(0).normal(size=1000)
    for step, array in enumerate([values, np.full(5, 2), np.zeros(0), np.array([-1.7e308, 1, 1.7e308])]):
        bridge.log(tmp_path, "w", array, step)
    normal, constant, empty, extreme = (event.histogram_value for event in read_events(tmp_path).Histograms("w"))
    counts, edges = np.histogram(values, bins=30)
    assert (normal.min, normal.max, normal.num, normal.bucket) == (values.min(), values.max(), 1000, list(counts))
    np.testing.assert_allclose([normal.sum, normal.sum_squares], [values.sum(), values @ values])
    np.testing.assert_allclose(normal.bucket_limit, edges[1:])
    assert (constant.bucket_limit, constant.bucket, empty.num) == ([2], [5], 0)
    assert np.isfinite(extreme.bucket_limit).all() and (extreme.bucket[0], extreme.bucket[-1]) == (1, 1)


@pytest.mark.parametrize("shape", [(5, 7), (1, 5, 7), (3, 5, 7), (4, 5, 7)])
def test_tensorboard_reads_our_images(tmp_path, shape):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype="uint8")
    for step, image in enumerate([pixels, pixels.astype("float32") / 255]):
        bridge.log(tmp_path, "x", image, step)
    events = read_events(tmp_path).Images("x")
    assert [(event.height, event.width) for event in events] == [(5, 7)] * 2
    for event in events:
        decoded = np.atleast_3d(Image.open(io.BytesIO(event.encoded_image_string)))
        assert_same_arrays(decoded.transpose(2, 0, 1).reshape(shape), pixels)


def test_resnet18_gives_pytorchs_logits_and_input_gradient(tmp_path):
    weights = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    fractals = [Image.effect_mandelbrot((400, 300), (-2, -1.2, 1, 1.2), quality) for quality in (10, 30, 100)]
    # Flat areas tie in the pooling, where rounding alone would decide the gradient's way.
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)).resize((400, 300))
    picture = Image.blend(Image.merge("RGB", fractals), grain, 0.3)
    picture.save(tmp_path / "in.png")
    options = ["--model", weights, "--out", tmp_path / "out.png", "--tensors", tmp_path / "out.npz"]
    result = run("saliency", tmp_path / "in.png", *options)
    assert result.returncode == 0, result.stderr
    ours = {name: torch.from_numpy(array) for name, array in np.load(tmp_path / "out.npz").items()}

    # Pillow resamples a little differently.
    prepared = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture)
    assert (ours["input"][0] - prepared).abs().mean() < 0.01
    x = ours["input"].requires_grad_()
    logits = model(x)
    logits.max().backward()
    logit_error, gradient_error = (
        (ours["logits"] - logits).abs().max(),
        (ours["gradient"] - x.grad).norm() / x.grad.norm(),
    )
    print(f"logits differ by at most {logit_error:.1e}, and the gradient by {gradient_error:.1e} of its norm")
    assert logit_error < 1e-3
    # Rounding can move a unit across its kink.
    assert gradient_error < 1e-2
    assert Image.open(tmp_path / "out.png").size == (2 * 224, 224)
