"""What the frameworks need to shard a model with no GPU. Each imports only its own framework."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel


def allow_fsdp_on_cpu():
    """accelerate would drop the plugin without a word, and train with DDP."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    stock = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            changes = {"distributed_type": DistributedType.FSDP, "device": torch.device("cpu")}
            PartialState._shared_state.update(changes)
            vars(self).update(changes, fsdp_plugin=fsdp_plugin)

    AcceleratorState.__init__ = init


def fsdp_on_cpu(package):
    """Lightning refuses FSDPStrategy itself on CPU, and would give it a device index."""
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    class OnCpu(package.strategies.FSDPStrategy):
        def _setup_model(self, model):
            return super()._setup_model(self.wrapped(model))

        def setup_module(self, module):
            return super().setup_module(self.wrapped(module))

        def wrapped(self, model):
            return FullyShardedDataParallel(
                model, device_id=torch.device("cpu"), use_orig_params=True
            )

    return OnCpu(state_dict_type="sharded", cluster_environment=TorchElasticEnvironment())
