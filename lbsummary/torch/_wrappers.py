"""Finds the wrappers that run a model, also where the watched module is inside them and holds no trace of them."""

import enum
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary


class Kind(enum.Enum):
    """Each value is the name of a class, so that none of their packages has to be imported."""

    DDP = "DistributedDataParallel"
    THREADS = "DataParallel"
    COMPILED = "OptimizedModule"
    CHECKPOINT = "ActivationWrapper"
    FSDP1 = "FullyShardedDataParallel"
    DEEPSPEED = "DeepSpeedEngine"


_INNER = {Kind.COMPILED: "_orig_mod", Kind.CHECKPOINT: "_checkpoint_wrapped_module", Kind.FSDP1: "_fsdp_wrapped_module"}
_KINDS = {kind.value: kind for kind in Kind}


class Claim(NamedTuple):
    """What a data-parallel wrapper does with a plain parameter."""

    is_copy: bool
    hides_gradient: str = ""  # Why the parameter's `grad` is not its gradient, if it is not.
    group: int = 0  # The lowest of the ranks whose copies it keeps alike.
    is_ignored: bool = False  # Then each such group, or else each rank, has a parameter of its own.

    def joined(self, other: "Claim | None") -> "Claim":
        """Experts that the model's DDP ignores may have a DDP of their own, over fewer ranks."""
        if other is None or other.is_ignored == self.is_ignored:
            return self
        return (other if self.is_ignored else self)._replace(is_ignored=True)


def kind_of(module: object) -> Kind | None:
    return _kind_of_class(type(module))  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _kind_of_class(cls: type) -> Kind | None:
    return next((_KINDS[base.__name__] for base in cls.__mro__ if base.__name__ in _KINDS), None)


def peeled(module: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    """The module as its author wrote it, and its wrappers, the outermost first."""
    wrappers = []
    # A class of the user's may have a wrapper's name, and no such child.
    while (kind := kind_of(module)) is not None and (
        inner := module._modules.get(_INNER.get(kind, "module"))
    ) is not None:
        wrappers.append(module)
        module = inner
    return module, wrappers


def class_of(module: nn.Module) -> type:
    """Its author's. `fully_shard` and `replicate` give a module a new class, made of theirs and that one."""
    cls: type = type(module)
    while len(bases := cls.__bases__) == 2 and bases[0].__module__.startswith("torch.distributed"):
        if not cls.__name__.endswith(bases[1].__name__):
            break
        cls = bases[1]
    return cls


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Wrappers:
    """The wrappers in this process. Those that exist are searched for once; torch reports the later ones."""

    def __init__(self) -> None:
        self.claims = WeakIdKeyDictionary()  # By parameter. Copies are still copies once their wrapper is gone.
        self._known: weakref.WeakKeyDictionary[nn.Module, Kind] = weakref.WeakKeyDictionary()
        self._unread: list[weakref.ref[nn.Module]] = []
        self._searched = False
        self._hook = register_module_module_registration_hook(lambda module, *_: self.note(module))

    def remove(self) -> None:
        self._hook.remove()
        self.claims.clear()  # torch.utils.swap_tensors refuses a tensor that has a weak reference.

    def note(self, module: Any) -> None:
        if (kind := kind_of(module)) is not None and module not in self._known:
            self._known[module] = kind
            if kind in (Kind.DDP, Kind.DEEPSPEED):
                self._unread.append(weakref.ref(module))

    def of_kind(self, kind: Kind) -> list[Any]:
        return [wrapper for wrapper, found in list(self._known.items()) if found is kind]

    def search(self, again: bool = False) -> None:
        if again or not self._searched:
            self._searched = True
            for found in gc.get_objects():
                if issubclass(type(found), nn.Module):
                    self.note(found)

    def note_running(self) -> None:
        """From inside a forward pass. After gc.freeze(), no search finds the wrapper."""
        if (running := nn.parallel.DistributedDataParallel._active_ddp_module) is not None:
            self.note(running)

    def read_claims(self, is_claimed: Callable[[], bool]) -> None:
        """`is_claimed` tells whether the watched model has a wrapper by now."""
        self._read_new_claims()
        if "deepspeed" in sys.modules and is_distributed() and not is_claimed():
            self.search(again=True)  # Its engine takes a model without telling torch.
            self._read_new_claims()

    def _read_new_claims(self) -> None:
        unread, self._unread = self._unread, []
        for wrapper in filter(lambda found: found is not None, (reference() for reference in unread)):
            # One whose constructor has failed has no claims.
            if hasattr(wrapper, "reducer") or hasattr(wrapper, "_delay_all_reduce_all_params"):
                for parameter, claim in _claims_of_ddp(wrapper):
                    self.claims[parameter] = claim.joined(self.claims.get(parameter))
            elif hasattr(wrapper, "zero_optimization_stage") and hasattr(wrapper, "module"):
                self.claims.update(dict(_claims_of_deepspeed(wrapper)))


def _claims_of_ddp(ddp: Any) -> Iterator[tuple[Tensor, Claim]]:
    """A parameter that DDP ignores is each rank's own, such as an expert. If it is frozen, it may be either."""
    reduced = {id(parameter) for parameter in ddp._delay_all_reduce_params}
    for path, module in ddp.module.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if f"{path}.{name}" not in ddp.parameters_to_ignore:  # As DDP spells it, with a dot even at the root.
                reduced.add(id(parameter))
    copy = Claim(True, group=dist.get_global_rank(ddp.process_group, 0))
    for parameter in ddp.module.parameters():
        yield parameter, copy if id(parameter) in reduced else Claim(not parameter.requires_grad, is_ignored=True)


def _claims_of_deepspeed(engine: Any) -> Iterator[tuple[Tensor, Claim]]:
    holder = ""
    if stage := int(engine.zero_optimization_stage()):
        holder = f"ZeRO stage {stage}"
    elif type(engine.optimizer).__name__ == "BF16_Optimizer":
        holder = "bfloat16 optimizer"
    claim = Claim(True, holder and f"DeepSpeed's {holder} keeps the gradients in buffers of its own")
    return ((parameter, claim) for parameter in engine.module.parameters())
