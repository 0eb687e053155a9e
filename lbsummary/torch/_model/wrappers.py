"""Finds the wrappers that run a model, also where the watched module is inside them and holds no trace of them."""

import enum
import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..._base import dynamo
from .. import _compat
from .parameters import Claim

Claims = list[tuple[Tensor, Claim]]


class Kind(enum.Enum):
    """The table of wrappers: the name of each class, so that its package need not be imported, and of its child."""

    DDP = "DistributedDataParallel", "module"
    THREADS = "DataParallel", "module"
    COMPILED = "OptimizedModule", "_orig_mod"
    CHECKPOINT = "ActivationWrapper", "_checkpoint_wrapped_module"
    FSDP1 = "FullyShardedDataParallel", "_fsdp_wrapped_module"
    DEEPSPEED = "DeepSpeedEngine", "module"
    FABRIC = "_FabricModule", "_forward_module"

    def __init__(self, class_name: str, child: str) -> None:
        self.class_name, self.child = class_name, child


_KINDS = {kind.class_name: kind for kind in Kind}


def kind_of(module: object) -> Kind | None:
    return _kind_of_class(type(module))  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _kind_of_class(cls: type) -> Kind | None:
    return next((_KINDS[base.__name__] for base in cls.__mro__ if base.__name__ in _KINDS), None)


def peeled(module: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    """The module as its author wrote it, and its wrappers, the outermost first."""
    wrappers = []
    # A class of the user's may have a wrapper's name, and no such child.
    while (kind := kind_of(module)) and (inner := dict(module.named_children()).get(kind.child)) is not None:
        wrappers.append(module)
        module = inner
    return module, wrappers


def class_of(module: nn.Module) -> type:
    """The class that a module's author wrote. `fully_shard` and `replicate` make a new one of theirs and that."""
    cls: type = type(module)
    while len(cls.__bases__) == 2:
        theirs, own = cls.__bases__
        if not (theirs.__module__.startswith("torch.distributed") and cls.__name__.endswith(own.__name__)):
            break
        cls = own
    return cls


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def subclasses_of(cls: type) -> list[type]:
    """The class and all that are derived from it."""
    children: list[type] = type.__subclasses__(cls)
    return [cls, *(found for child in children for found in subclasses_of(child))]


def instances_of(classes: Iterable[type]) -> list[Any]:
    """The living objects of exactly these classes.

    Not from `gc.get_objects()`, whose list holds the half-built tuples of other threads, which then raise SystemError.
    """
    wanted = set(classes)
    return [found for found in gc.get_referrers(*wanted) if type(found) in wanted] if wanted else []


class Wrappers:
    """The wrappers in this process. Those that exist are searched for once; torch reports the later ones."""

    def __init__(self) -> None:
        self.claims = WeakIdKeyDictionary()  # By parameter. Copies are still copies once their wrapper is gone.
        self.count = 0  # Of those that have been noted.
        self._known: weakref.WeakKeyDictionary[nn.Module, Kind] = weakref.WeakKeyDictionary()
        self._unread: list[weakref.ref[nn.Module]] = []
        self._hook = register_module_module_registration_hook(self._on_new_child)
        if is_distributed() or _compat.may_compile():
            for found in instances_of(filter(_kind_of_class, subclasses_of(nn.Module))):
                self.note(found)

    def remove(self) -> None:
        self._hook.remove()
        self.claims.clear()  # torch.utils.swap_tensors refuses a tensor that has a weak reference.

    def note(self, module: Any) -> None:
        if (kind := kind_of(module)) is not None and module not in self._known:
            self._known[module] = kind
            self.count += 1
            if kind in _CLAIMS:
                self._unread.append(weakref.ref(module))

    def of_kind(self, kind: Kind) -> list[Any]:
        return [wrapper for wrapper, found in list(self._known.items()) if found is kind]

    def read_claims(self) -> None:
        unread, self._unread = self._unread, []
        for wrapper in [found for reference in unread if (found := reference()) is not None]:
            for parameter, claim in _CLAIMS[self._known[wrapper]](wrapper):
                self.claims[parameter] = claim.joined(self.claims.get(parameter))

    def _on_new_child(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # A forward pass may build a module, as by slicing a ModuleList.
            self.note(module)


@_compat.private("DDP is not known to keep copies, so the parameters' values must show it", list)
def _claims_of_ddp(ddp: Any) -> Claims:
    """A parameter that DDP ignores is each rank's own, such as an expert. If it is frozen, it may be either."""
    if not (hasattr(ddp, "reducer") or hasattr(ddp, "_delay_all_reduce_all_params")):
        return []  # Its constructor has failed, or it is another library's class of that name.
    reduced = {id(parameter) for parameter in getattr(ddp, "_delay_all_reduce_params", ())}
    for path, module in ddp.module.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if f"{path}.{name}" not in ddp.parameters_to_ignore:  # As DDP spells it, with a dot even at the root.
                reduced.add(id(parameter))
    group = ddp.process_group
    copy = Claim(True, group=dist.get_global_rank(group, 0), ranks=dist.get_world_size(group))
    return [
        (parameter, copy if id(parameter) in reduced else Claim(not parameter.requires_grad, is_ignored=True))
        for parameter in ddp.module.parameters()
    ]


def _claims_of_deepspeed(engine: Any) -> Claims:
    if not hasattr(engine, "module"):
        return []  # Its constructor has failed.
    return [(parameter, Claim(True, ranks=dist.get_world_size())) for parameter in engine.module.parameters()]


_CLAIMS: dict[Kind, Callable[[Any], Claims]] = {Kind.DDP: _claims_of_ddp, Kind.DEEPSPEED: _claims_of_deepspeed}
dynamo.never_compile(Wrappers._on_new_child)
