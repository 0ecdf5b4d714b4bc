import json
import pickle
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, RefusedError
from tests.containers.support import DTYPES, SAMPLES, random_bits, raw_bytes, read_raw_zarr, save_distributed
from tests.support import assert_same_bits, computed, read_files, read_tensors, weights

FC1 = "model.decoder.layers.mlp.linear_fc1.weight"


def save_boxes(folder, tensor, boxes):
    """Saves one tensor through torch's own writer, cut as ranks would have cut it."""
    from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan, save
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    pieces = {torch.Size(part.start for part in box): tensor[box].clone() for box in boxes}

    class Planner(DefaultSavePlanner):
        def create_local_plan(self):
            properties = TensorProperties(tensor.dtype)
            described = (
                TensorWriteData(ChunkStorageMetadata(at, piece.shape), properties, tensor.shape)
                for at, piece in pieces.items()
            )
            items = [
                WriteItem(MetadataIndex("w", data.chunk.offsets), WriteItemType.SHARD, tensor_data=data)
                for data in described
            ]
            return SavePlan(items, planner_data={})

        def resolve_data(self, write_item):
            return pieces[write_item.index.offset]

    save({}, storage_writer=FileSystemWriter(folder), planner=Planner(), no_dist=True)
    return folder


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.fixture
def sample(tmp_path):
    return lambda backend: shutil.copytree(SAMPLES / f"megatron-{backend}", tmp_path / backend)


def test_what_torch_saved_converts(tmp_path):
    tensors = {str(dtype): random_bits((3, 4), dtype) for dtype in DTYPES}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "transposed": weights(5, 7).T}
    folder = save_distributed({"model": tensors, "step": 5}, tmp_path / "dcp", thread_count=2)
    report = Checkpoint.open(folder).save(tmp_path / "out")
    assert raw_bytes(read_tensors(tmp_path / "out")) == raw_bytes({f"model.{k}": v for k, v in tensors.items()})
    assert "step" in str(report)
    assert read_files(tmp_path / "out").keys() == {"model.safetensors", "lazyckpt.json"}


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=25)
@given(st.data())
def test_any_cutting_into_boxes_reads_whole_and_in_slices(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))
    tensor, boxes = random_bits(shape, torch.int32), [tuple(slice(0, extent) for extent in shape)]
    for _ in range(data.draw(st.integers(0, 6))):
        box, axis = data.draw(st.sampled_from(boxes)), data.draw(st.integers(0, len(shape) - 1))
        if box[axis].stop - box[axis].start > 1:
            cut = data.draw(st.integers(box[axis].start + 1, box[axis].stop - 1))
            boxes.remove(box)
            halves = slice(box[axis].start, cut), slice(cut, box[axis].stop)
            boxes += [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
    lazy = Checkpoint.open(save_boxes(tmp_path_factory.mktemp("boxes"), tensor, boxes))["w"]
    index = tuple(slice(data.draw(st.integers(0, extent - 1)), None, data.draw(st.integers(1, 2))) for extent in shape)
    assert torch.equal(lazy.torch(), tensor)
    assert torch.equal(lazy[index].torch(), tensor[index])


@pytest.mark.filterwarnings("ignore")
def test_a_large_tensor_split_by_columns(tmp_path):
    tensor = weights(1300, 2100)
    folder = save_boxes(tmp_path / "dcp", tensor, [(slice(0, 1300), slice(at, at + 700)) for at in (0, 700, 1400)])
    Checkpoint.open(folder).save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), {"w": tensor})


@pytest.mark.parametrize("backend", ["torch-dist", "zarr"])
def test_megatrons_samples_convert_to_what_megatron_loads(megatron_load, tmp_path, backend):
    """The two samples hold the same model. Today's Megatron has no zarr backend."""
    expected = megatron_load(SAMPLES / "megatron-torch-dist")
    assert_same_bits(read_raw_zarr(SAMPLES / "megatron-zarr"), expected)
    report = Checkpoint.open(SAMPLES / f"megatron-{backend}").save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), expected)
    assert "common.pt" in report.plan.left_behind  # It is a pickle of the run's arguments, paths among them.
    assert_same_bits(computed(Checkpoint.open(tmp_path / "out")), expected)


@pytest.mark.parametrize(("order", "separator"), [("C", "."), ("F", "/")])
def test_zarr_2_arrays_with_ragged_edges(sample, order, separator):
    import zarr

    folder, tensor = sample("zarr"), weights(5, 7, dtype=torch.float16)
    zarr.create_array(
        folder / "ragged",
        data=tensor.numpy(),
        chunks=(2, 3),
        zarr_format=2,
        compressors=None,
        order=order,
        chunk_key_encoding={"name": "v2", "separator": separator},
    )
    assert_same_bits(Checkpoint.open(folder)["ragged"].torch(), tensor)


def first_place(metadata):
    return next(place for index, place in metadata.storage_data.items() if index.fqn == FC1)


def chunks(metadata):
    return metadata.state_dict_metadata[FC1].chunks


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda metadata: chunks(metadata).pop(), "chunks missing"),
        (lambda metadata: chunks(metadata).append(chunks(metadata)[0]), "listed twice"),
        (lambda metadata: setattr(chunks(metadata)[0], "sizes", torch.Size([1, 65, 32])), "chunks that overlap"),
        (lambda metadata: setattr(chunks(metadata)[0], "sizes", torch.Size([1, 64, 33])), "beyond its shape"),
        (lambda metadata: setattr(first_place(metadata), "relative_path", "../x.distcp"), "outside its folder"),
        (lambda metadata: setattr(first_place(metadata), "offset", 1 << 40), "truncated"),
        (lambda metadata: setattr(first_place(metadata), "offset", 5), "chunks overlap in"),
        (lambda metadata: setattr(first_place(metadata), "transform_descriptors", ["stream.zstd/1"]), "dcp_to_torch"),
        (
            lambda metadata: setattr(metadata.state_dict_metadata[FC1].properties, "dtype", torch.half),
            "different saves",
        ),
    ],
)
def test_metadata_that_does_not_add_up_is_refused(sample, tmp_path, edit, message):
    edit_metadata(folder := sample("torch-dist"), edit)
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(folder).save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_flattened_optimizer_state_is_not_passed_off_as_a_tensor(sample):
    details = {FC1: {"nd_reformulated_orig_global_shape": (2, 128, 32)}}
    edit_metadata(folder := sample("torch-dist"), lambda metadata: setattr(metadata, "mcore_data", details))
    assert FC1 not in Checkpoint.open(folder)
    assert FC1 in str(Checkpoint.open(folder).explain())


def with_setting(**settings):
    return lambda data: json.dumps(json.loads(data) | settings).encode()


@pytest.mark.parametrize(
    ("backend", "path", "change", "message"),
    [
        ("torch-dist", ".metadata", None, "did not finish"),
        ("torch-dist", "__0_1.distcp", None, r"__0_1\.distcp, which is missing"),
        ("torch-dist", "__0_1.distcp", lambda data: data[:-1], "truncated"),
        ("torch-dist", "metadata.json", with_setting(sharded_backend_version=2), "version 2"),
        ("zarr", f"{FC1}/1.0.0", None, r"lacks the chunk .*1\.0\.0"),
        ("zarr", f"{FC1}/1.0.0", lambda data: data[:-2], "4094 bytes"),
        ("zarr", f"{FC1}/.zarray", None, r"has chunks, but no \.zarray"),
        ("zarr", f"{FC1}/.zarray", with_setting(compressor={"id": "zlib"}), "not an uncompressed"),
        ("zarr", f"{FC1}/.zarray", with_setting(dtype=">f2"), "has dtype '>f2'"),
    ],
)
def test_a_partial_or_foreign_checkpoint_is_refused(sample, backend, path, change, message):
    file = (folder := sample(backend)) / path
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(folder)
