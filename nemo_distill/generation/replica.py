"""One copy of a model, as its tensor and pipeline ranks hold it, run forward outside Megatron's schedules.

Shapes: t tokens, h the hidden size.
"""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from nemo_distill.arithmetic import round_up
from nemo_distill.generation.sampler import Sampler
from nemo_distill.losses.shards import Shard
from nemo_distill.models.packed_batch import output_weight, run_trunk
from nemo_distill.portable.documents import Documents
from nemo_distill.portable.kv_cache import Decoding, KVCache


class Replica:
    """Context ranks hold the same weights, and one token cannot be split: so each of them is a replica of its own."""

    def __init__(self, chunks: list[GPTModel], vocab_size: int, device: torch.device) -> None:
        self._chunks, self._vocab_size, self.device, self.config = chunks, vocab_size, device, chunks[0].config
        self.peers = parallel_state.get_data_parallel_group(with_context_parallel=True)
        """The ranks that hold this rank's part of the model in the other replicas."""
        self.in_step = self.config.expert_model_parallel_size > 1
        """Replicas that share experts must make the same passes, with equally many tokens."""
        self._tensor = parallel_state.get_tensor_model_parallel_group()
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        self._parts: int = self._tensor.size() if self.config.sequence_parallel else 1

    def padded(self, tokens: int) -> int:
        return round_up(tokens, self._parts)

    def empty_cache(self, slots: int, columns: int) -> KVCache:
        layers = [layer.layer_number - 1 for chunk in self._chunks for layer in chunk.decoder.layers]
        return KVCache(self.config, layers, slots, columns, self.device)

    def _neighbour(self, offset: int) -> int:
        return dist.get_global_rank(self._pipeline, (self._pipeline.rank() + offset) % self._pipeline.size())

    def forward(self, tokens_t: Tensor, positions_t: Tensor, lengths_t: Tensor, how: Documents | Decoding) -> Tensor:
        """What this rank's last chunk gives: on the last stage, the final hidden states. Collective."""
        shape = (len(tokens_t) // self._parts, 1, self.config.hidden_size)
        for chunk in self._chunks:
            if not chunk.pre_process:
                received = torch.empty(shape, dtype=self.config.params_dtype, device=self.device)
                dist.recv(received, self._neighbour(-1), self._pipeline)
                chunk.decoder.set_input_tensor(received)
            hidden = run_trunk(chunk, tokens_t[None], positions_t[None], lengths_t, how)
            chunk.decoder.set_input_tensor(None)
            if not chunk.post_process:
                dist.send(hidden.contiguous(), self._neighbour(1), self._pipeline)
        return hidden

    def draw(self, hidden: Tensor, sampler: Sampler, keys_t: Tensor, positions_t: Tensor) -> Tensor:
        """The token after each of those that `forward` gave `hidden` for, on all ranks. Collective."""
        if (last := self._chunks[-1]).post_process:
            if self._parts > 1:
                hidden = gather_from_sequence_parallel_region(hidden, group=self._tensor)
            weight_vh = output_weight(last)
            shard = Shard.of(len(weight_vh), self._vocab_size, self._tensor)
            tokens_t = sampler(shard.logits(hidden[:, 0], weight_vh), shard, keys_t, positions_t).contiguous()
        else:
            tokens_t = torch.empty_like(keys_t)
        if (stages := self._pipeline.size()) > 1:
            dist.broadcast(tokens_t, group=self._pipeline, group_src=stages - 1)
        return tokens_t
