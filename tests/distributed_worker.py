"""Run by torchrun: two processes must train as one process does on both their batches."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from timm_cat.models.cat import Block
from timm_cat.models.vit import ClassicBlock

from .support import close, mini

SIZES = [(64, 64), (9, 9), (45, 70)]  # The second has one window in every stage.


def spread(model, engine):
    if engine == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    for module in model.modules():
        if isinstance(module, Block | ClassicBlock):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(tensors):
    return [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]


class Run:
    def __init__(self, model, engine=None):
        self.model = copy.deepcopy(model).train()
        ema = copy.deepcopy(self.model)
        self.wrapped = spread(self.model, engine) if engine else self.model
        self.ema = ModelEmaV3(ema, decay=0.5)
        if engine == "fsdp":
            spread(self.ema.module, engine)
        self.optimizer = create_optimizer_v2(self.model, "sgd", 0.05, weight_decay=0.05, layer_decay=0.8)
        self.ranks = [dist.get_rank()] if engine else [0, 1]

    def step(self, index):
        """Accumulates two batches of each rank. Seeds give both runs the same images and drop-path masks."""
        self.optimizer.zero_grad()
        for rank in self.ranks:
            for part in range(2):
                torch.manual_seed(100 * index + 10 * rank + part)
                images = torch.randn(2, 3, *SIZES[index % len(SIZES)])
                (self.wrapped(images).square().mean() / len(self.ranks)).backward()
        self.optimizer.step()
        self.ema.update(self.model)
        return whole(parameter.grad for parameter in self.model.parameters())

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.wrapped, self.optimizer), strict=True))


def check(engine, kind, checkpointing, folder):
    torch.manual_seed(0)
    model = mini(kind, drop_path_rate=0.6)
    model.set_grad_checkpointing(checkpointing)
    single, shared, resumed = Run(model), Run(model, engine), Run(model, engine)
    for index in range(3):
        close(shared.step(index), single.step(index))
    close(whole(shared.ema.parameters()), list(single.ema.parameters()))

    dcp.save(shared.state(), checkpoint_id=folder)
    state = resumed.state()
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        resumed.wrapped, resumed.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    for index in range(3, 5):
        close(resumed.step(index), single.step(index))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for kind in ("cat", "vit"):
        for checkpointing in (False, True):
            check(sys.argv[1], kind, checkpointing, f"{sys.argv[2]}/{kind}-{checkpointing}")
    dist.barrier()
    print("all equal")
    dist.destroy_process_group()
