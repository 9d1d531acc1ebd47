"""What the tests of streaming have ranks run."""

import os
import re
from pathlib import Path

import torch
from megatron.core import parallel_state

from nemo_distill.conversion import exporting, nemo_files, starting_points
from nemo_distill.hf import lazy
from nemo_distill.launch.rank import open_store
from nemo_distill.models.checkpoint_files import pieces_of
from nemo_distill.models.gpt import build_gpt, rank_config, whole_gpt
from nemo_distill.models.weights import load_weights, sharded_tensors
from nemo_distill.specs.layout import Layout
from nemo_distill.training.checkpoints import Checkpointer
from nemo_distill.training.provider import ModelProvider
from nemo_distill.training.train import train


def _figure(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def differing_random_tensors(archs, folder):
    """Between a start that is drawn a tensor at a time, and the model that Megatron builds whole."""
    differing = []
    for number, arch in enumerate(archs):
        starting_points.initialise(arch, 7, place := folder / str(number))
        torch.manual_seed(7)
        whole = build_gpt(rank_config(arch, torch.float32, Layout("cpu"), arch.vocab_size, initialise=True))
        drawn = nemo_files.read_tensors(place, arch, "student")
        differing += [(number, name) for name, own in whole.named_parameters() if not torch.equal(own, drawn[name])]
    return differing


def write_checkpoints(weights, folder):
    """As we write one, and with whole tensors, as NeMo's importer and the first release did."""
    nemo_files.write_weights(folder / "blocks", weights.arch, nemo_files.read_tensors(weights, weights.arch, ""), "")
    nemo_files._BLOCK_BYTES = 1 << 40
    nemo_files.write_weights(folder / "whole", weights.arch, nemo_files.read_tensors(weights, weights.arch, ""), "")


def shares_read(sources, layout):
    """For each source, the most bytes that any rank reads over those that it holds; and a sum of what it has got."""
    torch.distributed.init_process_group(
        "gloo", store=open_store(), rank=int(os.environ["RANK"]), world_size=layout.ranks
    )
    parallel_state.initialize_model_parallel(layout.tensor, layout.pipeline)
    own = []
    for arch, source in sources:
        gpt = build_gpt(rank_config(arch, torch.float32, layout, layout.padded_vocabulary(arch.vocab_size)))
        before = _figure("io", "rchar")
        load_weights([gpt], source, "weights", arch.vocab_size)
        share = (_figure("io", "rchar") - before) / sum(weight.nbytes for weight in gpt.parameters())
        pieces = [piece for entry in sharded_tensors([gpt]).values() for piece in pieces_of(entry)]
        own.append((share, [(piece.key, piece.global_offset, piece.data.detach().numpy()) for piece in pieces]))
    found = [None] * layout.ranks
    torch.distributed.all_gather_object(found, own)
    return list(zip(*found, strict=True))


def train_counting_reads(job, *arguments):
    """Leaves in the run folder the bytes that this rank read to start."""

    def counted(function):
        def call(*values):
            before = _figure("io", "rchar")
            function(*values)
            with (Path(job.recipe.output_dir) / f"read-{os.environ['RANK']}").open("a") as file:
                print(_figure("io", "rchar") - before, file=file)

        return call

    ModelProvider.load, Checkpointer.restore = counted(ModelProvider.load), counted(Checkpointer.restore)
    return train(job, *arguments)


def export_in_blocks(exports, folder):
    """Each with whole tensors at once, and again a few rows at a time."""
    starting_points.initialise(exports[0].arch, 0, exports[0].checkpoint)
    for name, size in (("whole", 1 << 30), ("rows", 1000)):
        lazy.BLOCK_BYTES = size
        for number, export in enumerate(exports):
            exporting.export_student(export, folder / name / str(number))


def growth_of_memory(arch, steps):
    """The peak of each of (function's name, arguments), beyond what the process had before."""
    whole_gpt(arch, torch.float32)
    found = []
    for name, arguments in steps:
        Path("/proc/self/clear_refs").write_text("5")
        before = _figure("status", "VmRSS")
        getattr(exporting if name == "export_student" else starting_points, name)(*arguments)
        found.append(1024 * (_figure("status", "VmHWM") - before))
    return found
