"""Makes tests/fixtures/interop with NumPy, PyTorch, safetensors and TensorFlow.

Usage: make_fixtures.py NEW_FOLDER

Outside the model, element i of a tensor, in row-major order, is (i + 1) % 251, or i % 3 == 0 for booleans.
"""

import argparse
import os
import sys
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import safetensors.torch
import tensorflow as tf
import torch

DTYPES = {
    "f32": "float32",
    "f64": "float64",
    "f16": "float16",
    "bf16": "bfloat16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "bool": "bool",
}


def ramp(shape, dtype="float32"):
    index = np.arange(int(np.prod(shape))).reshape(shape)
    return np.asarray(index % 3 == 0 if dtype == "bool" else (index + 1) % 251).astype(dtype)


def samples():
    """One array of each dtype, a scalar and an empty one. Importing TensorFlow teaches NumPy bfloat16."""
    return {name: ramp((2, 3), dtype) for name, dtype in DTYPES.items()} | {"scalar": ramp(()), "empty": ramp((0, 3))}


def make_numpy():
    arrays = {name: array for name, array in samples().items() if name != "bf16"}
    lacking = {"int16": ramp((2,), "int16"), "text": np.array(["a", "bc"]), "records": np.zeros(2, "i4,(2,)f4")}
    np.savez("stored.npz", **arrays, **lacking, objects=np.array([{}, None]))
    np.savez_compressed("compressed.npz", **arrays, **lacking)
    swapped = {name: array.astype(array.dtype.newbyteorder(">"), order="F") for name, array in arrays.items()}
    np.savez_compressed("big_endian_fortran.npz", **swapped)
    np.save("plain.npy", ramp((2, 3, 4)))
    np.save("big_endian_fortran.npy", np.asfortranarray(ramp((2, 3, 4), ">f8")))
    for major in (2, 3):
        with open(f"version{major}.npy", "wb") as file:
            np.lib.format.write_array(file, ramp((5,), "int64"), version=(major, 0))


def make_safetensors():
    tensors = {name: torch.tensor(array.astype("float64")) for name, array in samples().items()}
    tensors = {name: t.to(getattr(torch, DTYPES.get(name, "float32"))) for name, t in tensors.items()}
    lacking = {"int16": torch.zeros(2, dtype=torch.int16)}
    safetensors.torch.save_file(tensors | lacking, "torch.safetensors", metadata={"note": 'a "quoted" é'})
    os.mkdir("sharded")
    huggingface_hub.save_torch_state_dict(tensors, "sharded", max_shard_size=80)


def make_torch() -> None:
    os.makedirs("torch/sharded")
    plain = {name: torch.tensor(array.astype("float64")) for name, array in samples().items()}
    plain = {name: t.to(getattr(torch, DTYPES.get(name, "float32"))) for name, t in plain.items()}
    cube = torch.tensor(ramp((2, 3, 4)))
    views = {"whole": torch.nn.Parameter(cube), "turned": cube.permute(2, 0, 1), "cut": cube[1, ::2, 1:]}
    checkpoint = {
        "model": plain,
        "views": views | {"repeated": cube[0, 0].expand(2, 4)},
        "epoch": 3,
        "groups": [{"lr": 0.5, "betas": (0.25, -(2**40)), "amsgrad": True, "foreach": None}],
        "best": np.float32(1.5),
        "counts": np.asfortranarray(ramp((2, 3), "uint32")),
        "name": "modèle",
        "narrow": torch.tensor([-3, 300], dtype=torch.int16),
    }
    torch.save(checkpoint, "torch/checkpoint.pt")
    torch.save(checkpoint, "torch/protocol4.pt", pickle_protocol=4)
    torch.save(checkpoint, "torch/stream.pt", _use_new_zipfile_serialization=False)
    torch.save(cube, "torch/alone.pt")
    torch.save({"arguments": argparse.Namespace(rate=1)}, "torch/class.pt")
    huggingface_hub.save_torch_state_dict(plain, "torch/sharded", max_shard_size=100, safe_serialization=False)


def save_slices(prefix, name, whole, boxes):
    """Saves parts of one variable. A box has a (start, length) for each axis, or None for all of it."""
    shape = " ".join(map(str, whole.shape))
    specs = [shape + " " + ":".join("-" if e is None else f"{e[0]},{e[1]}" for e in box) for box in boxes]
    parts = [whole[tuple(slice(None) if e is None else slice(e[0], e[0] + e[1]) for e in box)] for box in boxes]
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=[name] * len(boxes), shape_and_slices=specs, tensors=parts)
    return prefix


def make_tensorflow():
    variables = {name: tf.Variable(array) for name, array in samples().items()}
    checkpoint = tf.train.Checkpoint(**variables, int16=tf.Variable(ramp((2,), "int16")))
    manager = tf.train.CheckpointManager(checkpoint, "checkpoints", max_to_keep=2, checkpoint_name="modèle.v1")
    manager.save()
    manager.save()

    # TensorFlow cuts the variable up by itself, to keep each shard small.
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=400)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(wide=tf.Variable(ramp((10, 30)))).write("max_shard_size/ckpt", options=options)

    # Offsets from 64 and from 8192 take more bytes in a slice's key.
    grid = [[(0, 1), None, None], [(1, 2), (0, 3), None], [(1, 2), (3, 1), (0, 2)], [(1, 2), (3, 1), (2, 3)]]
    parts = [
        save_slices("parts/a", "grid", ramp((3, 4, 5)), grid[:2]),
        save_slices("parts/b", "grid", ramp((3, 4, 5)), grid[2:]),
        save_slices("parts/c", "long", ramp((8200,), "uint8"), [[(0, 63)], [(63, 1)], [(64, 8128)], [(8192, 8)]]),
    ]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix="sliced/ckpt", delete_old_dirs=True)
    save_slices("incomplete/ckpt", "grid", ramp((3, 4, 5)), grid[:3])


def make_keras():
    keras.utils.set_random_seed(0)
    bias = {"bias_initializer": "random_normal"}
    model = keras.Sequential(
        [
            keras.Input((8, 8, 2)),
            keras.layers.Conv2D(4, (3, 2), activation="relu", **bias),
            keras.layers.MaxPooling2D(2),
            keras.layers.Flatten(),
            keras.layers.Dense(8, activation="tanh", **bias),
            keras.layers.Dense(3, **bias),
        ]
    )
    images = np.random.default_rng(0).normal(size=(5, 8, 8, 2)).astype("float32")
    tf.train.Checkpoint(model=model).write("keras/checkpoint/ckpt")
    model.export("keras/saved_model", verbose=False)
    np.savez("keras/expected.npz", images=images, logits=model(images).numpy())
    # The graph is large, records the paths of this machine, and is never read.
    for unread in Path("keras/saved_model").glob("*.pb"):
        unread.unlink()


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    make_numpy()
    make_safetensors()
    make_torch()
    make_tensorflow()
    make_keras()
